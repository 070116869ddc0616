"""`magicache push`: copy local variants to the remote."""

from functools import partial

import click

from magicache.cli import copying, display, failures, selection
from magicache.store.records import Variant
from magicache.store.remote.direct import DirectRemote


@click.command()
@selection.names_argument
@selection.torch_option
@selection.dry_run_option
@display.json_option
def push(names: tuple[str, ...], torch: str | None, dry_run: bool, as_json: bool) -> None:
    """Copy to MAGICACHE_REMOTE the local variants it lacks."""
    view = selection.open_view(changing=not dry_run)
    remote = DirectRemote(view.settings)
    if view.settings.remote_mode == "readonly" and not dry_run:
        raise failures.Failure("nothing is pushed while MAGICACHE_REMOTE_MODE is readonly", failures.USAGE)
    entries = copying.chosen(view, names, torch)
    sent: set[str] = set()

    def write(variant: Variant) -> None:
        # Blobs go even if the remote has them: they may be damaged, or signed with a key that is not ours.
        remote.write(variant, {sha: partial(view.local.blob, sha) for sha in variant.blobs.values() if sha not in sent})
        sent.update(variant.blobs.values())

    target = remote.inventory(display.progress)
    copying.copy("push", f"to {remote.name}", view.inventory, entries, target, write, dry_run=dry_run, as_json=as_json)
