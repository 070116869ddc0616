"""`magicache export`: write variants to one bundle file."""

import os
import sys
from contextlib import suppress

import click

from magicache.cli import display, failures, selection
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
    _write(view, variants, file)
    count, size = sum(entry.is_frame for entry in chosen), os.path.getsize(file)
    if as_json:
        display.print_json({"file": file, "variants": count, "size": size})
    else:
        display.line(f"Exported {display.count(count, 'variant')} to {file} ({display.size(size)}).")


def _write(view: selection.View, variants: list[Variant], path: str) -> None:
    """All at once, so that a failed export leaves an earlier bundle as it was."""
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
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return not os.path.getsize(path) or bundle.is_bundle(file)
