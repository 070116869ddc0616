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
ShowProgress = Callable[[Collection[Any], str], Iterable[Any]]


def without_progress(items: Collection[object], what: str) -> Iterable[Any]:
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
        return self.variant.is_frame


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
        """`chosen`, and the records of its frames' graphs and kernels: a process that traces finds them by those."""
        known = set(map(id, chosen)) | self._parts_of(chosen)
        return [entry for entry in self.entries if id(entry) in known]

    def removable(self, chosen: Collection[Entry]) -> list[Entry]:
        """What goes with `chosen`: the records of its frames' graphs and kernels too, but none that another needs."""
        known = set(map(id, chosen))
        needed = self._parts_of([entry for entry in self.entries if id(entry) not in known])
        return [entry for entry in self.with_graphs(chosen) if id(entry) not in needed]

    def _parts_of(self, entries: Collection[Entry]) -> set[int]:
        """A graph's record and its tuning share a blob with the frame, and a kernel's record with either of those."""
        frames = [entry.variant for entry in entries if entry.is_frame]
        blobs = {blob for frame in frames for blob in frame.blobs.values()}
        parts = {id(entry): entry.variant.blobs for entry in self.entries if entry.variant.kind == "graph"}
        graphs = {part for part, roles in parts.items() if roles.get("graph") in blobs}
        blobs.update(blob for part in graphs for blob in parts[part].values())
        return graphs | {part for part, roles in parts.items() if "graph" not in roles and blobs & {*roles.values()}}


def take_inventory(local: Local, progress: ShowProgress = without_progress) -> Inventory:
    local.check_trust()
    entries, unreadable = [], dict[str, Damaged | OSError]()
    for name, status in progress(list(local.folder.records()), "Reading"):
        _, key, variant_id = name.split("/")
        try:
            if variant := local.record(key, variant_id):
                entries.append(Entry(variant, status.st_size, status.st_mtime))
        except (Damaged, OSError) as error:
            unreadable[name] = error
    blob_bytes = {name.rpartition("/")[2]: status.st_size for name, status in local.folder.blobs()}
    return Inventory(entries, blob_bytes, unreadable)
