"""`magicache diff`: show what separates two variants."""

from typing import Any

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
    a, b = view.single(first).variant, view.single(second).variant
    with contents.understood(a, b):
        found = differences.between(view.local, a, b)
        compiled = _differences_in_compiled_code(view, a, b)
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
        display.heading(
            "They are the same variant." if a.public_id == b.public_id else "Nothing that is recorded differs."
        )


def _differences_in_compiled_code(view: selection.View, a: Variant, b: Variant) -> list[str]:
    lines = [f"mode: {contents.mode_of(a)} → {contents.mode_of(b)}"] if a.kind != b.kind else []
    graphs = [contents.graphs_of(view.local, variant) for variant in (a, b)]
    for direction in ("forward", "backward"):
        old, new = (graph.get(direction, {"nodes": [], "collectives": []}) for graph in graphs)
        if len(old["nodes"]) != len(new["nodes"]):
            lines.append(f"{direction}: {len(old['nodes'])} → {len(new['nodes'])} nodes")
        elif old["nodes"] != new["nodes"]:
            changed = sum(x != y for x, y in zip(old["nodes"], new["nodes"], strict=True))
            lines.append(f"{direction}: other code or annotations in {changed} of {len(new['nodes'])} nodes")
        before, now = _collectives_of(old), _collectives_of(new)
        if before != now:
            lines.append(f"collectives in {direction}: {_count_each(before)} → {_count_each(now)}")
    of_a, of_b = _kernels_of(a), _kernels_of(b)
    if of_a != of_b:
        lines.append(f"kernels: {len(of_a)} → {len(of_b)}, {len(of_a & of_b)} in common")
    return lines


def _collectives_of(graph: dict[str, Any]) -> list[str]:
    return [f"{collective['op'].split('.')[1]} over {collective['ranks']}" for collective in graph["collectives"]]


def _kernels_of(variant: Variant) -> set[str]:
    return {sha256 for role, sha256 in variant.blobs.items() if role.startswith("kernel-")}


def _count_each(collectives: list[str]) -> str:
    return ", ".join(f"{collectives.count(name)} {name}" for name in dict.fromkeys(collectives)) or "none"
