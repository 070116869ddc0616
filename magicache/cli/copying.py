"""What `push` and `pull` share: which variants the other side lacks, and how the copying went."""

import sys
from collections.abc import Callable, Sequence

import click

from magicache.cli import display, failures, selection
from magicache.errors import Damaged
from magicache.store.inventory import Entry, Inventory
from magicache.store.records import Variant


def chosen(source: selection.View, names: Sequence[str], torch: str | None) -> list[Entry]:
    return source.inventory.with_graphs(selection.narrowed(source.named(names), torch=torch))


def lacking(entries: list[Entry], target: Inventory) -> list[Entry]:
    """Those of which `target` has no whole copy that is at least as new. Oldest first, as eviction goes."""
    whole = {
        (variant.key, variant.id): variant.created
        for variant in (entry.variant for entry in target.entries)
        if all(sha256 in target.blob_bytes for sha256 in variant.blobs.values())
    }
    missing = [
        entry for entry in entries if whole.get((entry.variant.key, entry.variant.id), -1) < entry.variant.created
    ]
    return sorted(missing, key=lambda entry: entry.last_used)


def copy(
    verb: str,
    where: str,
    source: Inventory,
    entries: list[Entry],
    target: Inventory,
    write: Callable[[Variant], None],
    *,
    dry_run: bool,
    as_json: bool,
) -> None:
    """One damaged variant does not stop the others."""
    missing = lacking(entries, target)
    copied, skipped = [], []
    for entry in display.progress(missing, f"{verb.capitalize()}ing"):
        try:
            if not dry_run:
                write(entry.variant)
            copied.append(entry)
        except Damaged as error:
            skipped.append(f"{selection.short_id(entry.variant)} ({entry.variant.tag}): {error}")
    frames = [entry.variant for entry in copied if entry.is_frame]
    present = sum(entry.is_frame for entry in entries) - sum(entry.is_frame for entry in missing)
    if as_json:
        variants = [{"id": variant.public_id, "tag": variant.tag} for variant in frames]
        sizes = {"size": source.size(copied), "already_there": present}
        display.print_json({"dry_run": dry_run, "variants": variants, **sizes, "skipped": skipped})
    else:
        done = f"Would {verb}" if dry_run else f"{verb.capitalize()}ed"
        rest = f"; {present:,} {'was' if present == 1 else 'were'} there already" if present else ""
        display.line(
            f"{done} {display.count(len(frames), 'variant')} ({display.size(source.size(copied))}) {where}{rest}."
        )
        for text in skipped:
            click.echo(display.plain(f"Skipped {text}"), err=True)
    sys.exit(failures.DAMAGED if skipped else 0)
