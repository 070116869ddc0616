"""`magicache rm`: remove variants by name."""

import click

from magicache.cli import display, removing, selection


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="TAG or ID...")
@selection.dry_run_option
@display.json_option
def rm(names: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Remove variants from the local store, by tag or ID.

    A TAG may be a pattern, such as 'Llama*'. If any name matches nothing, nothing is removed.
    """
    view = selection.open_view(changing=not dry_run)
    removing.remove(view, view.named(names), dry_run=dry_run, as_json=as_json)
