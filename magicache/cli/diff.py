"""`magicache diff`: what separates two variants."""

import click

from magicache.cli import display, selection
from magicache.explain import contents, differences
from magicache.explain.spelling import with_short_digests
from magicache.store.records import Variant

_MAX_LINES = 10


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option("--all", "everything", is_flag=True, help=f"Print more than {_MAX_LINES} lines of each part.")
@display.json_option
def diff(first: str, second: str, everything: bool, as_json: bool) -> None:
    """Show what separates two variants, as A → B.

    Each is an ID, or a tag, which stands for its latest variant.
    """
    view = selection.open_view()
    a, b = view.one(first).variant, view.one(second).variant
    with contents.understood(a, b):
        found, compiled = differences.between(view.local, a, b), _compiled(view, a, b)
    parts = {
        "factors": ("Key", [reason.text for reason in found.factors]),
        "premises": ("Premises", [reason.text for reason in found.premises]),
        "only_a": ("Only A relies on", found.only_before),
        "only_b": ("Only B relies on", found.only_now),
        "compiled": ("Compiled code", compiled),
    }
    if as_json:
        return display.print_json({"a": a.public_id, "b": b.public_id} | {name: parts[name][1] for name in parts})
    for letter, variant in (("A", a), ("B", b)):
        about = f"{variant.tag}, {contents.mode_of(variant)}, compiled {display.age(variant.created)}"
        display.line(f"{letter}  {selection.short_id(variant)}  {about}", hang=13)
    for title, lines in parts.values():
        if lines:
            display.heading(title)
            display.listing(list(map(with_short_digests, lines)), None if everything else _MAX_LINES, "; see --all")
    if not any(lines for _, lines in parts.values()):
        display.heading("They are the same variant." if a is b else "Nothing that is recorded differs.")


def _compiled(view: selection.View, a: Variant, b: Variant) -> list[str]:
    lines = [f"mode: {contents.mode_of(a)} → {contents.mode_of(b)}"] if a.kind != b.kind else []
    graphs = [contents.graphs_of(view.local, variant) for variant in (a, b)]
    for direction in ("forward", "backward"):
        old, new = (graph.get(direction, {"nodes": [], "collectives": []}) for graph in graphs)
        if len(old["nodes"]) != len(new["nodes"]):
            lines.append(f"{direction}: {len(old['nodes'])} → {len(new['nodes'])} nodes")
        elif old["nodes"] != new["nodes"]:
            changed = sum(x != y for x, y in zip(old["nodes"], new["nodes"], strict=True))
            lines.append(f"{direction}: other code or annotations in {changed} of {len(new['nodes'])} nodes")
        before, now = ([f"{c['op'].split('.')[1]} over {c['ranks']}" for c in g["collectives"]] for g in (old, new))
        if before != now:
            lines.append(f"collectives in {direction}: {_tally(before)} → {_tally(now)}")
    kernels = [{sha256 for role, sha256 in v.blobs.items() if role.startswith("kernel-")} for v in (a, b)]
    if kernels[0] != kernels[1]:
        lines.append(f"kernels: {len(kernels[0])} → {len(kernels[1])}, {len(kernels[0] & kernels[1])} in common")
    return lines


def _tally(collectives: list[str]) -> str:
    return ", ".join(f"{collectives.count(name)} {name}" for name in dict.fromkeys(collectives)) or "none"
