"""`magicache ls`: list what is cached."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import click

from magicache.cli import display, selection
from magicache.explain.spelling import split_layout
from magicache.store import journal
from magicache.store.entries import Entry
from magicache.store.inventory import Inventory


@dataclass(frozen=True)
class _Row:
    """One row of the table: all variants of a tag, or with --variants a single one."""

    tag: str
    variants: int
    mode: str
    placements: list[str]
    size: int
    compile_seconds: float
    last_used: float


_ORDERS: dict[str, Callable[[_Row], float | str]] = {
    "used": lambda row: -row.last_used,
    "size": lambda row: -row.size,
    "time": lambda row: -row.compile_seconds,
    "variants": lambda row: -row.variants,
    "tag": lambda row: row.tag.lower(),
}


@click.command()
@selection.names_argument
@click.option("--variants", "-v", is_flag=True, help="A row for each variant: its ID, hits, inputs and cause.")
@click.option("--mode", type=click.Choice(["aot", "jit"], case_sensitive=False), help="Only variants of this mode.")
@selection.torch_option
@selection.library_option
@selection.older_than_option
@click.option("--sort", type=click.Choice(list(_ORDERS)), default="used", help="By last use, unless given.")
@click.option("--remote", is_flag=True, help="List MAGICACHE_REMOTE in place of the local store.")
@display.json_option
def ls(
    names: tuple[str, ...],
    variants: bool,
    mode: str | None,
    torch: str | None,
    library: selection.Library | None,
    older_than: float | None,
    sort: str,
    remote: bool,
    as_json: bool,
) -> None:
    """List what is cached, a row for each entry point.

    A TAG may be a pattern, such as 'Llama*'.
    """
    view = selection.open_view(remote=remote)
    chosen = selection.filtered(view.named(names), torch=torch, library=library, older_than=older_than)
    chosen = [entry for entry in chosen if mode in (None, entry.kind)]
    groups = defaultdict(list)
    for entry in chosen:
        if entry.is_frame or not variants:
            groups[entry.public_id if variants else entry.tag].append(entry)
    rows = [(_summarize(entries, view.inventory), entries[0]) for entries in groups.values()]
    rows.sort(key=lambda pair: (_ORDERS[sort](pair[0]), pair[0].tag))

    when = "CREATED" if remote else "LAST USED"
    hits = journal.summary_of(view.local).hits if variants else {}
    if as_json:
        display.print_json([_variant_data(row, entry, hits) if variants else vars(row) for row, entry in rows])
    elif not rows:
        display.line("Nothing that is cached matches." if view.entries else view.empty_message())
    elif variants:
        headings = ("ID", "TAG", "MODE", "SIZE", "HITS", when, "INPUTS", "COMPILED BECAUSE")
        of_variants = [_variant_cells(row, entry, hits) for row, entry in rows]
        display.table(headings, of_variants, right=["SIZE", "HITS"], fold=["TAG", *headings[-2:]])
    else:
        cells = [_cells(row, when) for row, _ in rows]
        columns = [name for name in cells[0] if name != "PLACEMENTS" or any(row.placements for row, _ in rows)]
        table = [[row[name] for name in columns] for row in cells]
        display.table(columns, table, right=("VARIANTS", "SIZE", "COMPILE"), fold=("TAG", "PLACEMENTS"))


def _summarize(entries: list[Entry], inventory: Inventory) -> _Row:
    frames = [entry for entry in entries if entry.is_frame]
    graphs = [entry for entry in entries if entry.kind == "graph"]
    modes = {frame.kind.upper() for frame in frames}
    layouts = {layout for frame in frames if frame.layouts for layout in frame.layouts.split("\n")}
    return _Row(
        tag=entries[0].tag,
        variants=len(frames),
        mode="+".join(sorted(modes)) or ("JIT" if any(graph.has_graph for graph in graphs) else "-"),
        placements=sorted({split_layout(layout)[0] for layout in layouts}),
        size=inventory.size(entries),
        # A frame's time includes that of its graphs.
        compile_seconds=sum(entry.compile_seconds for entry in frames or graphs),
        last_used=max(entry.last_used for entry in entries),
    )


def _cells(row: _Row, when: str) -> dict[str, str]:
    return {
        "TAG": row.tag,
        "VARIANTS": str(row.variants),
        "MODE": row.mode,
        "PLACEMENTS": " ".join(map(_abbreviated, row.placements)) or "-",
        "SIZE": display.size(row.size),
        "COMPILE": display.duration(row.compile_seconds),
        when: display.age(row.last_used),
    }


def _abbreviated(placements: str) -> str:
    """Shorten placements, so that `Replicate(), Shard(0)` becomes `R,S(0)`."""
    return re.sub(r"(?<=[RSP])(eplicate\(\)|hard|artial)|(?<=,) ", "", placements)


def _variant_cells(row: _Row, entry: Entry, hits: dict[str, int]) -> tuple[str, ...]:
    rank = re.sub(r"^(\d+) of ", r"\1/", entry.rank)
    tag = f"{row.tag}, rank {rank}" if rank else row.tag
    use = (f"{hits.get(entry.public_id, 0):,}", display.age(row.last_used))
    return selection.short_id(entry), tag, row.mode, display.size(row.size), *use, entry.inputs or "-", entry.reason


def _variant_data(row: _Row, entry: Entry, hits: dict[str, int]) -> dict[str, object]:
    return {
        "id": entry.public_id,
        **{name: value for name, value in vars(row).items() if name != "variants"},
        "created": entry.created,
        "frame": entry.frame,
        "rank": entry.rank or None,
        "torch": entry.torch,
        "libraries": dict(line.split(" ", 1) for line in entry.libraries.splitlines()),
        "inputs": entry.inputs,
        "hits": hits.get(entry.public_id, 0),
        "reason": entry.reason,
        "fallback": entry.fallback,
    }
