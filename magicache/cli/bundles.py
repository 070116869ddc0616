"""`magicache export` and `import` carry variants from one store to another in a file."""

import os
import sys
from contextlib import suppress
from typing import BinaryIO

import click

from magicache.cli import display, failures, selection
from magicache.errors import Damaged
from magicache.store import bundle
from magicache.store.records import Variant


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
@selection.names_argument
@selection.torch_option
@display.json_option
def export(file: str, names: tuple[str, ...], torch: str | None, as_json: bool) -> None:
    """Write the store, or part of it, to one bundle file.

    FILE may be - for standard output. An existing file is replaced only if it is a bundle.
    """
    if file == "-" and (as_json or sys.stdout.isatty()):
        raise click.UsageError("a bundle on standard output needs a pipe or a file, and no --json")
    view = selection.open_view()
    view.require_entries()
    chosen = view.with_graphs(names, torch).entries
    if not chosen:
        raise failures.Failure(f"nothing to export was compiled by torch {torch}", failures.NOT_FOUND)
    variants = [entry.variant for entry in chosen]
    if file == "-":
        return bundle.write_bundle(view.settings, variants, sys.stdout.buffer, display.progress)
    _write_atomically(view, variants, file)
    count, size = sum(entry.is_frame for entry in chosen), os.path.getsize(file)
    if as_json:
        display.print_json({"file": file, "variants": count, "size": size})
    else:
        display.line(f"Exported {display.count(count, 'variant')} to {file} ({display.size(size)}).")


def _write_atomically(view: selection.View, variants: list[Variant], path: str) -> None:
    """Write the bundle under another name and rename it, so that a failure leaves an earlier one intact."""
    if os.path.exists(path) and not _is_replaceable(path):
        raise failures.Failure(f"{path} exists and is not a bundle; choose another name", failures.USAGE)
    target = os.path.realpath(path)
    temporary = f"{target}.{os.urandom(4).hex()}.part"
    try:
        with open(temporary, "xb") as file:
            bundle.write_bundle(view.settings, variants, file, display.progress)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise failures.Failure(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def _is_replaceable(path: str) -> bool:
    """Say whether the path is an empty file or a bundle."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return not os.path.getsize(path) or bundle.is_bundle(file)


@click.command("import")
@click.argument("file", type=click.File("rb"))
@display.json_option
def import_(file: BinaryIO, as_json: bool) -> None:
    """Verify a bundle, then add all of it to the local store.

    FILE may be - for standard input. A bundle holds code that your processes will run: import only
    what you trust, or what one of your keys has signed.
    """
    settings, _ = selection.open_local(changing=True)
    try:
        variants = bundle.import_bundle(settings, file, display.progress)
    except Damaged as error:
        raise failures.Failure(f"nothing was imported: {error}", failures.DAMAGED) from None
    frames = [variant for variant in variants if variant.is_frame]
    if as_json:
        display.print_json({"variants": [{"id": variant.public_id, "tag": variant.tag} for variant in frames]})
    else:
        display.line(f"Imported {display.count(len(frames), 'variant')} into {settings.dir}.")
