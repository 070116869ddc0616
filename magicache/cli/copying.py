"""`magicache push` and `pull`: copy the variants that the other side lacks."""

import sys
from collections.abc import Callable
from contextlib import suppress

import click

from magicache.cli import display, failures, selection
from magicache.errors import Damaged
from magicache.policy import Policy
from magicache.store.inventory import Entry, Inventory, take_inventory
from magicache.store.records import Variant
from magicache.store.remote.direct import DirectRemote


def _verb(function: Callable[..., None]) -> click.Command:
    options = selection.torch_option(selection.dry_run_option(display.json_option(function)))
    return click.command()(selection.names_argument(options))


@_verb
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

    _copy("push", f"to {remote.name}", chosen, remote.inventory(display.progress), None if dry_run else write, as_json)


@_verb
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

    target = take_inventory(view.local, display.progress)
    _copy("pull", f"from {remote.name}", chosen, target, None if dry_run else write, as_json)


def _lacking(entries: list[Entry], target: Inventory) -> list[Entry]:
    """Those of which `target` has no whole copy that is at least as new. Oldest first, as eviction goes."""
    theirs = (entry.variant for entry in target.entries)
    whole = {v.public_id: v.created for v in theirs if target.blob_bytes.keys() >= set(v.blobs.values())}
    missing = [entry for entry in entries if whole.get(entry.variant.public_id, -1) < entry.variant.created]
    return sorted(missing, key=lambda entry: entry.last_used)


def _copy(
    verb: str, where: str, source: Inventory, target: Inventory, write: Callable[[Variant], None] | None, as_json: bool
) -> None:
    """With no `write`, this is a dry run. One damaged variant does not stop the others."""
    entries, missing, dry_run = source.entries, _lacking(source.entries, target), write is None
    copied, skipped = [], []
    for entry in display.progress(missing, f"{verb.capitalize()}ing"):
        try:
            if write:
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
