"""`magicache ls`: what is cached."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass

import click

from magicache.cli import display
from magicache.config import Settings
from magicache.store.inventory import Entry, Inventory, take_inventory
from magicache.store.local import Local


@dataclass(frozen=True)
class _Row:
    tag: str
    variants: int
    mode: str
    size: int
    compile_seconds: float
    last_used: float


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print an array, with sizes in bytes and times in seconds.")
def ls(as_json: bool) -> None:
    """List what is cached, most recently used first."""
    settings = Settings.from_environment()
    inventory = take_inventory(Local(settings))
    by_tag = defaultdict(list)
    for entry in inventory.entries:
        by_tag[entry.variant.tag].append(entry)
    rows = [_summarize(tag, entries, inventory) for tag, entries in by_tag.items()]
    rows.sort(key=lambda row: (-row.last_used, row.tag))

    if as_json:
        click.echo(json.dumps([asdict(row) for row in rows], indent=2))
    elif rows:
        display.table(
            ("TAG", "VARIANTS", "MODE", "SIZE", "COMPILE TIME", "LAST USED"),
            [_cells(row) for row in rows],
            right=("VARIANTS", "SIZE", "COMPILE TIME"),
            fold=("TAG",),
        )
    elif not inventory.unreadable:
        click.echo(f"Nothing is cached in {settings.dir} yet. Set MAGICACHE_DIR to look elsewhere.")
    if inventory.unreadable:
        click.echo(f"Left out {len(inventory.unreadable)} unusable record(s): {inventory.unreadable[0]}", err=True)


def _summarize(tag: str, entries: list[Entry], inventory: Inventory) -> _Row:
    frames = [entry.variant for entry in entries if entry.variant.kind in ("aot", "jit")]
    graphs = [entry.variant for entry in entries if entry.variant.kind == "graph"]
    return _Row(
        tag=tag,
        variants=len(frames),
        mode="+".join(sorted({frame.kind.upper() for frame in frames})) or ("JIT" if graphs else "-"),
        size=inventory.size(entries),
        # A frame's time includes that of its graphs.
        compile_seconds=sum(variant.compile_seconds for variant in frames or graphs),
        last_used=max(entry.last_used for entry in entries),
    )


def _cells(row: _Row) -> tuple[str, ...]:
    return (
        row.tag,
        str(row.variants),
        row.mode,
        display.size(row.size),
        display.duration(row.compile_seconds),
        display.age(row.last_used),
    )
