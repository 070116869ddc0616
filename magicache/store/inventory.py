"""Everything in a store, for the command line. Writes nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from magicache.errors import Damaged
from magicache.store import format
from magicache.store.local import Local
from magicache.store.records import Variant

# Given the items of a long job and its name, yields the items, and may show a progress bar meanwhile.
Watch = Callable[[Collection[Any], str], Iterable[Any]]


def unwatched(items: Collection[Any], what: str) -> Iterable[Any]:
    return items


@dataclass(frozen=True)
class Entry:
    variant: Variant
    record_bytes: int
    last_used: float

    @property
    def name(self) -> str:
        return format.record_name(self.variant.key, self.variant.id)

    @property
    def is_frame(self) -> bool:
        return self.variant.kind in ("aot", "jit")


@dataclass(frozen=True)
class Inventory:
    entries: list[Entry]
    blob_bytes: dict[str, int]  # SHA-256 -> size as stored
    unreadable: dict[str, Damaged | OSError]  # the records that are left out, by name

    def size(self, entries: Collection[Entry]) -> int:
        """The bytes that `entries` need, with each blob counted once."""
        blobs = {sha256 for entry in entries for sha256 in entry.variant.blobs.values()}
        return sum(entry.record_bytes for entry in entries) + sum(self.blob_bytes.get(blob, 0) for blob in blobs)

    def with_graphs(self, chosen: Collection[Entry]) -> list[Entry]:
        """`chosen`, and the graph records of its frames: a process that traces finds a graph by those."""
        graphs, known = _graphs_of(chosen), set(map(id, chosen))
        return [entry for entry in self.entries if id(entry) in known or _graph_in(entry, graphs)]

    def removable(self, chosen: Collection[Entry]) -> list[Entry]:
        """What goes with `chosen`: the graph records of its frames too, but none that another frame needs."""
        known = set(map(id, chosen))
        needed = _graphs_of([entry for entry in self.entries if id(entry) not in known])
        return [entry for entry in self.with_graphs(chosen) if not _graph_in(entry, needed)]


def _graphs_of(entries: Iterable[Entry]) -> set[str]:
    return {entry.variant.blobs["graph"] for entry in entries if entry.is_frame and "graph" in entry.variant.blobs}


def _graph_in(entry: Entry, graphs: set[str]) -> bool:
    return entry.variant.kind == "graph" and entry.variant.blobs.get("graph") in graphs


def take_inventory(local: Local, watch: Watch = unwatched) -> Inventory:
    local.check_trust()
    entries, unreadable = [], dict[str, Damaged | OSError]()
    for name, status in watch(list(local.folder.records()), "Reading"):
        _, key, variant_id = name.split("/")
        try:
            if variant := local.record(key, variant_id):
                entries.append(Entry(variant, status.st_size, status.st_mtime))
        except (Damaged, OSError) as error:
            unreadable[name] = error
    blob_bytes = {name.rpartition("/")[2]: status.st_size for name, status in local.folder.blobs()}
    return Inventory(entries, blob_bytes, unreadable)
