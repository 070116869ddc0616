"""`magicache clear`: empty the local store."""

import sys

import click

from magicache.cli import display, failures, removing, selection
from magicache.store import journal, removal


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
        removing.require_gone(stayed)
    if as_json:
        display.print_json({"dry_run": dry_run, "files": len(plan.files), "size": plan.size})
    elif plan.files:
        display.line(f"{'Would remove' if dry_run else 'Removed'} {what}.")
    else:
        display.line(f"Nothing is cached in {settings.dir}.")
