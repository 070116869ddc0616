"""`magicache import`: add a bundle to the local store."""

from typing import BinaryIO

import click

from magicache.cli import display, failures, selection
from magicache.errors import Damaged
from magicache.store.bundle import import_bundle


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
        variants = import_bundle(settings, file, display.progress)
    except Damaged as error:
        raise failures.Failure(f"nothing was imported: {error}", failures.DAMAGED) from None
    frames = [variant for variant in variants if variant.is_frame]
    if as_json:
        display.print_json({"variants": [{"id": variant.public_id, "tag": variant.tag} for variant in frames]})
    else:
        display.line(f"Imported {display.count(len(frames), 'variant')} into {settings.dir}.")
