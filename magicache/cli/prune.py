"""`magicache prune`: remove variants by size, age, tag or torch version."""

from bisect import bisect_left
from fnmatch import fnmatchcase

import click

from magicache.cli import display, removing, selection
from magicache.store.inventory import Entry, Inventory


@click.command()
@selection.max_size_option
@selection.older_than_option
@click.option("--tag", metavar="PATTERN", help="Only what has this tag, such as 'Llama*'.")
@selection.torch_option
@selection.dry_run_option
@display.json_option
def prune(
    max_size: int | None, older_than: float | None, tag: str | None, torch: str | None, dry_run: bool, as_json: bool
) -> None:
    """Remove variants by size, age, tag or torch version.

    What matches all the filters is removed; with --max-size, only as much of it as it takes, least
    recently used first. With no option, the store is cut to MAGICACHE_MAX_SIZE.
    """
    view = selection.open_view(changing=not dry_run)
    chosen = selection.filtered(view.entries, torch=torch, older_than=older_than)
    if tag is not None:
        chosen = [entry for entry in chosen if entry.variant.tag == tag or fnmatchcase(entry.variant.tag, tag)]
    if max_size is not None or (older_than, tag, torch) == (None, None, None):
        chosen = _least_used(view.inventory, chosen, max_size or view.settings.max_size)
    removing.remove(view, chosen, dry_run=dry_run, as_json=as_json, leftovers=True)


def _least_used(inventory: Inventory, candidates: list[Entry], max_size: int) -> list[Entry]:
    """The fewest that leave no more than `max_size`. Blobs are shared, so sizes do not simply add up."""
    candidates = sorted(candidates, key=lambda entry: entry.last_used)

    def fits(count: int) -> bool:
        going = set(map(id, inventory.removable(candidates[:count])))
        return inventory.size([entry for entry in inventory.entries if id(entry) not in going]) <= max_size

    return candidates[: bisect_left(range(len(candidates)), True, key=fits)]
