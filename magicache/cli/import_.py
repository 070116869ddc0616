"""`magicache import`: add a bundle to the local store."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import BinaryIO

import click

from magicache.cli import display, failures, selection
from magicache.config import Settings
from magicache.errors import Damaged
from magicache.store.bundle import import_bundle

_LONG_WORK_BYTES = 50 * 10**6


@click.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@display.json_option
def import_(file: str, as_json: bool) -> None:
    """Verify a bundle, then add all of it to the local store.

    FILE may be - for standard input. A bundle holds code that your processes will run: import only
    what you trust, or what one of your keys has signed.
    """
    settings = Settings.from_environment()
    selection.require_writable(settings)
    try:
        with _opened(file) as stream:
            variants = import_bundle(settings, stream)
    except Damaged as error:
        raise failures.Failure(f"{file}: {error}; nothing was imported", failures.DAMAGED) from None
    frames = [variant for variant in variants if variant.kind in ("aot", "jit")]
    if as_json:
        display.print_json({"variants": [{"id": variant.public_id, "tag": variant.tag} for variant in frames]})
    else:
        display.line(f"Imported {display.count(len(frames), 'variant')} into {settings.dir}.")


def _opened(path: str) -> AbstractContextManager[BinaryIO]:
    if path == "-":
        return nullcontext(sys.stdin.buffer)
    if not sys.stderr.isatty() or os.path.getsize(path) < _LONG_WORK_BYTES:
        return open(path, "rb")
    from rich import console, progress

    return progress.open(path, "rb", description="Importing", console=console.Console(stderr=True), transient=True)
