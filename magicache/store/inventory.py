"""List everything in a store, for the command line and for bundles. Nothing here changes the store."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import repeat

from magicache.errors import Damaged
from magicache.store import format
from magicache.store.entries import (
    Depth,
    Entry,
    ShowProgress,
    last_uses_through_frames,
    scan,
    version_of,
    without_progress,
)
from magicache.store.local import Local
from magicache.store.records import Variant


@dataclass(frozen=True)
class Inventory:
    """The records and blobs of a store or a remote."""

    entries: list[Entry]
    blob_bytes: dict[str, int]  # SHA-256 -> size as stored
    unreadable: dict[str, Damaged | OSError]  # the records that are left out, by name

    def size(self, entries: Collection[Entry]) -> int:
        """Return the bytes that `entries` need, with each blob counted once."""
        blobs: set[str] = set()
        for entry in entries:
            blobs.update(entry.blobs)
        return sum(entry.record_bytes for entry in entries) + sum(map(self.blob_bytes.get, blobs, repeat(0)))

    def with_graphs(self, chosen: Collection[Entry]) -> list[Entry]:
        """Add to `chosen` the records of its frames' graphs and kernels, by which a process that traces finds them."""
        names = {entry.name for entry in chosen} | self._graphs_and_kernels_of(chosen)
        return [entry for entry in self.entries if entry.name in names]

    def removable(self, chosen: Collection[Entry]) -> list[Entry]:
        """Return `chosen` with its graphs and kernels, but without those that a frame which stays still needs."""
        names = {entry.name for entry in chosen}
        needed = self._graphs_and_kernels_of(entry for entry in self.entries if entry.name not in names)
        return [entry for entry in self.with_graphs(chosen) if entry.name not in needed]

    def _graphs_and_kernels_of(self, entries: Iterable[Entry]) -> set[str]:
        frames = (entry for entry in entries if entry.is_frame)
        return set(last_uses_through_frames(frames, self.entries))


def take_inventory(local: Local, progress: ShowProgress = without_progress) -> Inventory:
    """Read and verify every record, and keep each in its entry."""
    local.check_trust()
    reader = _Reader(local, keeps_variants=True)
    entries = list(scan(local.folder, reader.entry, progress=progress))
    return Inventory(entries, _blob_bytes(local), reader.unreadable)


def indexed_inventory(local: Local, progress: ShowProgress = without_progress, *, quick: bool = False) -> Inventory:
    """Read only the records that have changed since they were indexed. An entry reads its variant when asked for it.

    A `quick` inventory has every record too, but no sizes of blobs, and its times of last use may be old.
    """
    from magicache.store import mounts
    from magicache.store.index import Index

    local.check_trust()
    reader = _Reader(local, keeps_variants=False)
    depth: Depth = "folders" if quick else "records"
    if mounts.is_network(local.folder.root):
        depth = "listings"
    with Index(local.folder.root, local.trust_settings, reader.read_variant) as index:
        entries = list(scan(local.folder, reader.entry, index, depth, progress))
    return Inventory(entries, {} if quick else _blob_bytes(local), reader.unreadable)


class _Reader:
    """Makes entries of the records that this process may use, and notes why it may not use the others."""

    def __init__(self, local: Local, *, keeps_variants: bool) -> None:
        self._local = local
        self._keeps_variants = keeps_variants
        self.unreadable: dict[str, Damaged | OSError] = {}

    def entry(self, key: str, variant_id: str, status: os.stat_result) -> Entry | None:
        version = version_of(status)
        try:
            variant = self._local.record(key, variant_id)
        except (Damaged, OSError) as error:
            self.unreadable[format.record_name(key, variant_id)] = error.with_traceback(None)
            return None
        if variant is None:
            return None
        source = variant if self._keeps_variants else self.read_variant
        return Entry.of(variant, status.st_size, status.st_mtime, version, source)

    def read_variant(self, key: str, variant_id: str) -> Variant:
        variant = self._local.record(key, variant_id)
        if variant is None:
            raise Damaged(f"{format.record_name(key, variant_id)} has just been removed")
        return variant


def _blob_bytes(local: Local) -> dict[str, int]:
    return {name[-64:]: status.st_size for name, status in local.folder.blobs()}
