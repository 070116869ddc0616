"""What `rm` and `prune` share: remove the chosen variants, and say what went."""

from collections import Counter
from collections.abc import Collection

from magicache.cli import display, failures
from magicache.cli.selection import View
from magicache.store import removal
from magicache.store.inventory import Entry

_MAX_LINES = 10


def remove(view: View, chosen: Collection[Entry], *, dry_run: bool, as_json: bool, leftovers: bool = False) -> None:
    going = {entry.name: entry for entry in view.inventory.removable(chosen)}
    plan = removal.of_records(view.local.folder, going, leftovers=leftovers)
    stayed = set() if dry_run else set(plan.carry_out())
    gone = [entry.variant for name, entry in going.items() if name not in stayed and entry.is_frame]
    freed = plan.size - sum(plan.files[name].st_size for name in stayed)
    if as_json:
        variants = [{"id": variant.public_id, "tag": variant.tag} for variant in gone]
        display.print_json({"dry_run": dry_run, "variants": variants, "size": freed})
    elif not plan.files:
        display.line("Nothing to remove.")
    else:
        verb = "Would remove" if dry_run else "Removed"
        display.line(f"{verb} {display.count(len(gone), 'variant')} ({display.size(freed)}){':' if gone else '.'}")
        tags = Counter(variant.tag for variant in gone).most_common()
        display.listing([f"{tag}: {count:,}" for tag, count in tags], None if dry_run else _MAX_LINES)
    require_gone(stayed)


def require_gone(stayed: Collection[str]) -> None:
    if stayed:
        raise failures.Failure(
            f"{display.count(len(stayed), 'file')} stayed, such as {min(stayed)}: "
            "a process has just used it, or you may not write there"
        )
