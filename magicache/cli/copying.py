"""`magicache push` and `pull`: copy the variants that the other side lacks."""

import sys
from collections.abc import Callable
from contextlib import suppress

import click

from magicache.cli import display, failures, selection
from magicache.errors import Damaged
from magicache.policy import Policy
from magicache.store.entries import Entry
from magicache.store.inventory import Inventory, indexed_inventory
from magicache.store.records import Variant
from magicache.store.remote.direct import DirectRemote


def _copying_command(function: Callable[..., None]) -> click.Command:
    options = selection.torch_option(selection.dry_run_option(display.json_option(function)))
    return click.command()(selection.names_argument(options))


@_copying_command
def push(names: tuple[str, ...], torch: str | None, dry_run: bool, as_json: bool) -> None:
    """Copy to MAGICACHE_REMOTE the local variants it lacks."""
    view = selection.open_view(changing=not dry_run)
    remote = DirectRemote(view.settings)
    if not (dry_run or Policy.of(view.settings).may_upload):
        raise failures.Failure("nothing is pushed while MAGICACHE_REMOTE_MODE is readonly", failures.USAGE)
    chosen, sent = view.with_graphs(names, torch), set[str]()

    def write(variant: Variant) -> None:
        # Blobs go even if the remote has them: they may be damaged, or signed with a key that is not ours.
        for sha256 in set(variant.blobs.values()) - sent:
            remote.put_blob(sha256, view.local.blob(sha256))
            sent.add(sha256)
        remote.put_record(variant)

    target = remote.inventory(display.progress)
    _copy("push", f"to {remote.name}", chosen, target, None if dry_run else write, as_json)


@_copying_command
def pull(names: tuple[str, ...], torch: str | None, dry_run: bool, as_json: bool) -> None:
    """Copy from MAGICACHE_REMOTE what the local store lacks."""
    view = selection.open_view(remote=True, changing=not dry_run)
    remote, chosen = DirectRemote(view.settings), view.with_graphs(names, torch)
    if (size := chosen.size(chosen.entries)) > view.settings.max_size:
        limit = display.size(view.settings.max_size)
        raise failures.Failure(f"that is {display.size(size)}, and MAGICACHE_MAX_SIZE is {limit}; pull fewer tags")

    def content(sha256: str) -> bytes:
        with suppress(Damaged):
            return view.local.blob(sha256)
        return remote.blob(sha256)

    def write(variant: Variant) -> None:
        view.local.write(variant, {sha256: content(sha256) for sha256 in variant.blobs.values()})

    target = indexed_inventory(view.local, display.progress)
    _copy("pull", f"from {remote.name}", chosen, target, None if dry_run else write, as_json)


def _missing_from(entries: list[Entry], target: Inventory) -> list[Entry]:
    """Return the entries of which `target` has no whole copy that is as new, least recently used first."""
    whole = {entry.public_id: entry.created for entry in target.entries if target.blob_bytes.keys() >= {*entry.blobs}}
    missing = [entry for entry in entries if whole.get(entry.public_id, -1) < entry.created]
    return sorted(missing, key=lambda entry: entry.last_used)


def _copy(
    verb: str, where: str, source: Inventory, target: Inventory, write: Callable[[Variant], None] | None, as_json: bool
) -> None:
    """Copy what `target` lacks and print the result. A damaged variant is skipped. Without `write`, it is a dry run."""
    entries, dry_run = source.entries, write is None
    missing = _missing_from(entries, target)
    copied, skipped = [], []
    for entry in display.progress(missing, f"{verb.capitalize()}ing"):
        try:
            if write:
                write(entry.variant)
            copied.append(entry)
        except Damaged as error:
            skipped.append(f"{selection.short_id(entry)} ({entry.tag}): {error}")
    frames = [entry for entry in copied if entry.is_frame]
    present = sum(entry.is_frame for entry in entries) - sum(entry.is_frame for entry in missing)
    if as_json:
        variants = [{"id": entry.public_id, "tag": entry.tag} for entry in frames]
        sizes = {"size": source.size(copied), "already_there": present}
        display.print_json({"dry_run": dry_run, "variants": variants, **sizes, "skipped": skipped})
    else:
        done = f"Would {verb}" if dry_run else f"{verb.capitalize()}ed"
        rest = f"; {present:,} {'was' if present == 1 else 'were'} there already" if present else ""
        amount = f"{display.count(len(frames), 'variant')} ({display.size(source.size(copied))})"
        display.line(f"{done} {amount} {where}{rest}.")
        for text in skipped:
            click.echo(display.plain(f"Skipped {text}"), err=True)
    sys.exit(failures.DAMAGED if skipped else 0)
