"""`magicache show`: show what one variant is made of."""

from collections import defaultdict
from typing import Any

import click

from magicache.cli import display, selection
from magicache.explain import changes, contents, spelling
from magicache.store.entries import Entry
from magicache.store.records import Table

_HOW_IT_LOADS = {
    "direct": "directly, with no compiler imported",
    "torch": "through torch's own loader",
    "fx": "as an FX graph",
    "backend": "as the backend put its compiled pieces together",
    "buckets": "in pieces, one for each DDP bucket",
}
_NAMES_SHOWN = 4


@click.command()
@click.argument("name", metavar="ID or TAG")
@click.option("--premises", is_flag=True, help="List all that must hold for it to be loaded.")
@click.option("--filter", "word", metavar="TEXT", help="List only the premises that contain this text, in any case.")
@click.option("--graph", is_flag=True, help="Print forward and backward, with collectives and annotations.")
@display.json_option
def show(name: str, premises: bool, word: str | None, graph: bool, as_json: bool) -> None:
    """Show a variant: inputs, placements, key and kernels.

    A TAG stands for its latest variant.
    """
    view = selection.open_view()
    entry = view.single(name)
    entry = entry._replace(source=entry.variant)  # so that the record is read once
    with contents.understood(entry.variant):
        _show(view, entry, premises or word is not None, word or "", graph, as_json)


def _show(view: selection.View, entry: Entry, premises: bool, word: str, graph: bool, as_json: bool) -> None:
    data = _overview(view, entry)
    if premises:
        rows = _premise_rows(contents.premises_of(view.local, entry.variant))
        data["premises"] = [row for row in rows if word.casefold() in f"{row['name']}: {row['value']}".casefold()]
    if graph:
        data["graphs"] = contents.graphs_of(view.local, entry.variant)
    if as_json:
        return display.print_json(data)
    _print_head(data)
    if premises:
        display.heading(f"Premises ({len(data['premises']):,})")
        for premise in data["premises"]:
            display.line(spelling.with_short_digests(f"{premise['name']}: {premise['value']}"), indent=2, hang=4)
    if graph:
        _print_graphs(data["graphs"])
    if not (premises or graph):
        _print_parts(data)


def _overview(view: selection.View, entry: Entry) -> dict[str, Any]:
    variant = entry.variant
    kernels = {role: sha256 for role, sha256 in variant.blobs.items() if role.startswith("kernel-")}
    layouts = contents.layouts_of(variant)
    return {
        "id": variant.public_id,
        "key": variant.key,
        "tag": variant.tag,
        "frame": variant.frame,
        "mode": contents.mode_of(variant),
        "created": variant.created,
        "last_used": entry.last_used,
        "compile_seconds": variant.compile_seconds,
        "size": view.inventory.size([entry]),
        "reason": variant.reason,
        "fallback": variant.fallback,
        "loads": variant.details.paths,
        "loads_because": variant.details.indirect,
        "libraries": variant.details.libraries,
        "host": variant.details.host,
        "inputs": variant.details.inputs,
        "placements": {name: {"placements": layout[0], "mesh": layout[1]} for name, layout in layouts.items()},
        "sources": variant.details.places,
        "kernels": [{"sha256": sha, "size": view.inventory.blob_bytes.get(sha)} for sha in kernels.values()],
        "factors": contents.plain_factors(variant) | variant.details.host,
    }


def _premise_rows(table: Table) -> list[dict[str, str]]:
    return [{"name": name, "kind": kind, "value": value} for kind, name, value in changes.statements(table)]


def _print_head(data: dict[str, Any]) -> None:
    display.line(f"{data['id'][:8]}  {data['tag']}  {data['mode']}", bold=True)
    facts = [
        ("frame", spelling.short_name(data["frame"])),
        ("compiled", f"{display.age(data['created'])}, in {display.duration(data['compile_seconds'])}"),
        ("because", data["reason"]),
        ("JIT because", data["fallback"]),
        ("libraries", ", ".join(f"{name} {version}" for name, version in data["libraries"].items())),
        ("last used", display.age(data["last_used"])),
        ("size", display.size(data["size"])),
        ("graph loads", "; ".join(_HOW_IT_LOADS.get(path, path) for path in data["loads"])),
        ("not directly as", "; ".join(data["loads_because"])),
    ]
    display.fields(facts)


def _print_parts(data: dict[str, Any]) -> None:
    if inputs := [tensor for tensor in data["inputs"] if not tensor["name"].endswith("._local_tensor")]:
        display.heading("Inputs")
        display.fields((tensor["name"], spelling.signature(tensor)) for tensor in inputs)
    meshes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, layout in data["placements"].items():
        meshes[layout["mesh"]][layout["placements"]].append(name)
    for mesh, groups in meshes.items():
        display.heading(f"Placements on {mesh}" if mesh else "Placements")
        display.fields((placements, display.first_few(names, _NAMES_SHOWN)) for placements, names in groups.items())
    if data["sources"]:
        display.heading("Sources")
        display.fields((place, spelling.short_name(function)) for function, place in data["sources"].items())
    if data["kernels"]:
        display.heading(f"Kernels ({len(data['kernels'])})")
        sizes = ((kernel["sha256"][:12], kernel["size"]) for kernel in data["kernels"])
        display.fields((name, "missing" if size is None else display.size(size)) for name, size in sizes)
    of_key = {name: text for name, text in data["factors"].items() if name not in data["host"]}
    for heading, factors in (("Host", data["host"]), (f"Key {data['key'][:8]}", of_key)):
        if factors:
            display.heading(heading)
            display.fields((name, spelling.with_short_digests(text)) for name, text in factors.items())


def _print_graphs(graphs: dict[str, Any]) -> None:
    if not graphs:
        display.heading("No graph is stored with this variant.")
    for direction, graph in graphs.items():
        display.heading(f"{direction.capitalize()} ({display.count(len(graph['nodes']), 'node')})")
        labels: dict[str, str] = {}
        for node in graph["nodes"]:
            if node.get("annotations", {}) != labels:
                labels = node.get("annotations", {})
                display.line(f"# {_format_annotations(labels) or 'no annotation'}", indent=2, bold=True)
            display.line(node["code"], indent=2, hang=4)
        if graph["collectives"]:
            display.heading(f"Collectives in {direction} ({len(graph['collectives'])})")
            headings = ("NODE", "OP", "GROUP", "RANKS", "ANNOTATIONS")
            display.table(headings, list(map(_collective_cells, graph["collectives"])), fold=headings)


def _collective_cells(row: dict[str, Any]) -> tuple[str, ...]:
    operator = row["op"].removesuffix(".default").rpartition(".")[2]
    return (
        row["node"],
        operator,
        str(row["group"]),
        str(row["ranks"] or "-"),
        _format_annotations(row["annotations"]) or "-",
    )


def _format_annotations(labels: dict[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in labels.items())
