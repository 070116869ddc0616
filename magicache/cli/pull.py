"""`magicache pull`: copy the remote's variants to the local store."""

import click

from magicache.cli import copying, display, failures, selection
from magicache.errors import Damaged
from magicache.store.inventory import take_inventory
from magicache.store.records import Variant
from magicache.store.remote.direct import DirectRemote


@click.command()
@selection.names_argument
@selection.torch_option
@selection.dry_run_option
@display.json_option
def pull(names: tuple[str, ...], torch: str | None, dry_run: bool, as_json: bool) -> None:
    """Copy from MAGICACHE_REMOTE what the local store lacks."""
    view = selection.open_view(remote=True, changing=not dry_run)
    remote = DirectRemote(view.settings)
    entries = copying.chosen(view, names, torch)
    if (size := view.inventory.size(entries)) > view.settings.max_size:
        limit = display.size(view.settings.max_size)
        raise failures.Failure(f"that is {display.size(size)}, and MAGICACHE_MAX_SIZE is {limit}; pull fewer tags")

    def content(sha256: str) -> bytes:
        try:
            return view.local.blob(sha256)
        except Damaged:
            return remote.blob(sha256)

    def write(variant: Variant) -> None:
        view.local.write(variant, {sha256: content(sha256) for sha256 in variant.blobs.values()})

    target = take_inventory(view.local, display.progress)
    copying.copy(
        "pull", f"from {remote.name}", view.inventory, entries, target, write, dry_run=dry_run, as_json=as_json
    )
