"""`magicache rm`, `prune` and `clear` remove variants from the local store, and say what went."""

import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from fnmatch import fnmatchcase

import click

from magicache.cli import display, failures, selection
from magicache.store import index, journal, removal
from magicache.store.entries import Entry
from magicache.store.inventory import Inventory

_MAX_LINES = 10


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="TAG or ID...")
@selection.dry_run_option
@display.json_option
def rm(names: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Remove variants from the local store, by tag or ID.

    A TAG may be a pattern, such as 'Llama*'. If any name matches nothing, nothing is removed.
    """
    view = selection.open_view(changing=not dry_run)
    _remove(view, view.named(names), dry_run=dry_run, as_json=as_json)


@click.command()
@selection.max_size_option
@selection.older_than_option
@click.option("--tag", metavar="PATTERN", help="Only what has this tag, such as 'Llama*'.")
@selection.torch_option
@selection.library_option
@selection.dry_run_option
@display.json_option
def prune(
    max_size: int | None,
    older_than: float | None,
    tag: str | None,
    torch: str | None,
    library: selection.Library | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Remove variants by size, age, tag or version.

    What matches all the filters is removed; with --max-size, only as much of it as it takes, least
    recently used first. With no option, the store is cut to MAGICACHE_MAX_SIZE.
    """
    view = selection.open_view(changing=not dry_run)
    chosen = selection.filtered(view.entries, torch=torch, library=library, older_than=older_than)
    if tag is not None:
        chosen = [entry for entry in chosen if entry.tag == tag or fnmatchcase(entry.tag, tag)]
    if max_size is not None or (older_than, tag, torch, library) == (None, None, None, None):
        chosen = _least_recently_used(view.inventory, chosen, max_size or view.settings.max_size)
    _remove(view, chosen, dry_run=dry_run, as_json=as_json, leftovers=True)


def _least_recently_used(inventory: Inventory, candidates: list[Entry], max_size: int) -> list[Entry]:
    """Return the fewest candidates whose removal leaves at most `max_size`, least recently used first.

    Blobs are shared, so the sizes of variants do not simply add up.
    """
    candidates = sorted(candidates, key=lambda entry: entry.last_used)

    def fits(count: int) -> bool:
        going = set(map(id, inventory.removable(candidates[:count])))
        return inventory.size([entry for entry in inventory.entries if id(entry) not in going]) <= max_size

    return candidates[: bisect_left(range(len(candidates)), True, key=fits)]


@click.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@selection.dry_run_option
@display.json_option
def clear(yes: bool, dry_run: bool, as_json: bool) -> None:
    """Empty the local store, after asking.

    Files that magicache did not write stay, and so does the remote.
    """
    settings, local = selection.open_local(changing=not dry_run)
    plan = removal.of_everything(local.folder)
    what = f"everything that is cached in {settings.dir} ({display.size(plan.size)})"
    if plan.files and not dry_run:
        if not (yes or sys.stdin.isatty()):
            raise failures.Failure(f"this would remove {what}; add --yes to do so", failures.USAGE)
        if not yes:
            click.confirm(display.plain(f"Remove {what}?"), abort=True, err=True)
        plan = removal.of_everything(local.folder)  # the answer may have taken a while
        stayed = plan.carry_out()
        for log in journal.logs_of(local):
            log.clear()
        index.delete_indexes(local.folder.root)
        _fail_if_any_stayed(stayed)
    if as_json:
        display.print_json({"dry_run": dry_run, "files": len(plan.files), "size": plan.size})
    elif plan.files:
        display.line(f"{'Would remove' if dry_run else 'Removed'} {what}.")
    else:
        display.line(f"Nothing is cached in {settings.dir}.")


def _remove(
    view: selection.View, chosen: Collection[Entry], *, dry_run: bool, as_json: bool, leftovers: bool = False
) -> None:
    """Remove the chosen variants with the graphs and blobs that only they need, and print what went."""
    going = {entry.name: entry for entry in view.inventory.removable(chosen)}
    plan = removal.of_records(view.local.folder, going, leftovers=leftovers, progress=display.progress)
    stayed = set() if dry_run else set(plan.carry_out())
    gone = [entry for name, entry in going.items() if name not in stayed and entry.is_frame]
    freed = plan.size - sum(plan.files[name].size for name in stayed)
    if as_json:
        variants = [{"id": entry.public_id, "tag": entry.tag} for entry in gone]
        display.print_json({"dry_run": dry_run, "variants": variants, "size": freed})
    elif not plan.files:
        display.line("Nothing to remove.")
    else:
        verb = "Would remove" if dry_run else "Removed"
        display.line(f"{verb} {display.count(len(gone), 'variant')} ({display.size(freed)}){':' if gone else '.'}")
        tags = Counter(entry.tag for entry in gone).most_common()
        display.listing([f"{tag}: {count:,}" for tag, count in tags], None if dry_run else _MAX_LINES)
    _fail_if_any_stayed(stayed)


def _fail_if_any_stayed(stayed: Collection[str]) -> None:
    if stayed:
        raise failures.Failure(
            f"{display.count(len(stayed), 'file')} stayed, such as {min(stayed)}: "
            "a process has just used it, or you may not write there"
        )
