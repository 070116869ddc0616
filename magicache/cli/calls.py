"""`magicache calls`: list the recorded calls, from which `warm_up` builds."""

import json
from fnmatch import fnmatchcase

import click

from magicache.cli import display, failures, selection
from magicache.explain.calls import spelt
from magicache.store import open_store


@click.command()
@click.argument("tags", nargs=-1, metavar="[TAG]...")
@click.option("--remote", is_flag=True, help="Look for tags in MAGICACHE_REMOTE, in place of the local store.")
@click.option("--forget", is_flag=True, help="Remove the calls of these tags, from the remote too.")
@display.json_option
def calls(tags: tuple[str, ...], remote: bool, forget: bool, as_json: bool) -> None:
    """List the recorded calls, which a warm-up builds.

    The counts are those of the local store and the remote together. A TAG may be a pattern, such as 'Llama*'.
    """
    if forget and not tags:
        raise click.UsageError("--forget needs a TAG, or '*' for all")
    view = selection.open_view(remote=remote, changing=forget, quick=True)
    known = sorted({entry.tag for entry in view.inventory.entries if entry.is_calls})
    for pattern in tags:
        if not any(_matches(tag, pattern) for tag in known):
            raise failures.Failure(f"no calls of {pattern!r} are recorded in {view.where}", failures.NOT_FOUND)
    chosen = [tag for tag in known if not tags or any(_matches(tag, pattern) for pattern in tags)]
    store = open_store(view.settings)
    rows = [(tag, each) for tag in chosen for each in store.recorded_calls(tag)]
    for tag in chosen if forget else ():
        store.forget_calls(tag)
    if as_json:
        display.print_json([_as_data(tag, each.signature, each.times, each.last) for tag, each in rows])
    elif forget:
        display.line(f"Forgot {display.count(len(rows), 'signature')} of {', '.join(chosen)}.")
    elif not rows:
        display.line(f"No calls are recorded in {view.where} yet.")
    else:
        cells = [(tag, f"{each.times:,}", display.age(each.last), spelt(each.signature)) for tag, each in rows]
        display.table(("TAG", "CALLS", "LAST", "ARGUMENTS"), cells, right=["CALLS"], fold=["TAG", "ARGUMENTS"])


def _matches(tag: str, pattern: str) -> bool:
    return tag == pattern or fnmatchcase(tag, pattern)


def _as_data(tag: str, signature: str, times: int, last: float) -> dict[str, object]:
    return {"tag": tag, "calls": times, "last": last, "arguments": spelt(signature), "signature": json.loads(signature)}
