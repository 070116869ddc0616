"""Summarize each record of a folder as an entry, reading only the records that an index does not know.

Note [The index may be out of date]
Writers never update the index, and older releases do not know of it. Instead each entry holds the version of the file
that it was made from, and is used only while the file still has that version. A version is made of the inode and its
change time, which every write, replacement and use moves, and which no program can set back.

A file can change twice within one tick of the clock. So a file that changed just now has no version yet, and is read
again the next time.
"""

from __future__ import annotations

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from stat import S_ISDIR
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from magicache.store import format
from magicache.store.folder import Folder
from magicache.store.records import CALLS, Variant, public_id_of, spelt_tensor

if TYPE_CHECKING:
    from magicache.store.index import Index

# Given the items of a long job and its name, yields the items, and may show a progress bar meanwhile.
ShowProgress = Callable[[Collection[Any], str], Iterable[Any]]
# How much of the folder a scan looks at, where the index has an answer:
#   folders    only each key's folder, so it misses uses of a record, and damage to one
#   records    also each record
#   listings   also the list of each key's records, since NFS may give an outdated status for a folder
Depth = Literal["folders", "records", "listings"]

NO_VERSION = 0
_INPUTS_SHOWN = 3
SHARDS = [f"{number:02x}" for number in range(256)]  # the index groups records by the first digits of their key
_SETTLING_NANOSECONDS = 2 * 10**9


def without_progress(items: Collection[object], what: str) -> Iterable[Any]:
    return items


class Entry(NamedTuple):
    """The parts of one record that lists, filters and sweeps need. It takes far less memory than a Variant."""

    key: str
    id: str
    kind: str
    tag: str = ""
    frame: str = ""
    torch: str = ""  # its version
    libraries: str = ""  # the name and version of each, one a line
    rank: str = ""
    layouts: str = ""  # the distinct placements of its tensors with their meshes, one a line
    inputs: str = ""  # the dtypes and sizes of its first tensors
    reason: str = ""
    fallback: str = ""
    created: float = 0.0
    compile_seconds: float = 0.0
    joined_blobs: str = ""  # the SHA-256 of each blob, with that of the graph first
    has_graph: bool = False
    record_bytes: int = 0
    last_used: float = 0.0
    version: int = NO_VERSION  # see Note [The index may be out of date]
    source: Any = None  # the Variant, or a function that reads it given the key and the id

    @classmethod
    def of(cls, variant: Variant, record_bytes: int, last_used: float, version: int, source: Any = None) -> Entry:
        graph = variant.blobs.get("graph", "")
        layouts = {text for name, text in variant.factors.items() if name.endswith(": placements")}
        inputs = libraries = ""
        with suppress(TypeError, AttributeError):  # details that are not as we write them
            inputs = _spelt_inputs(variant.details.inputs)
            libraries = "\n".join(f"{name} {version}" for name, version in variant.details.libraries.items())
        return cls(
            key=variant.key,
            id=variant.id,
            kind=variant.kind,
            tag=variant.tag,
            frame=variant.frame,
            torch=variant.factors.get("torch", "").partition(" ")[0],
            libraries=sys.intern(libraries),
            rank=variant.rank,
            layouts="\n".join(sorted(layouts)),
            inputs=sys.intern(inputs),
            reason=variant.reason,
            fallback=variant.fallback,
            created=variant.created,
            compile_seconds=variant.compile_seconds,
            joined_blobs=graph + "".join(sorted(set(variant.blobs.values()) - {graph})),
            has_graph=bool(graph),
            record_bytes=record_bytes,
            last_used=last_used,
            version=version,
            source=source,
        )

    @property
    def variant(self) -> Variant:
        """The whole record. If it has to be read, that raises Damaged once it is gone."""
        return self.source if isinstance(self.source, Variant) else self.source(self.key, self.id)

    @property
    def name(self) -> str:
        return f"variants/{self.key}/{self.id}"

    @property
    def public_id(self) -> str:
        return public_id_of(self.key, self.id)

    @property
    def is_frame(self) -> bool:
        return self.kind in ("aot", "jit")

    @property
    def is_calls(self) -> bool:
        return self.frame == CALLS

    @property
    def blobs(self) -> list[str]:
        joined = self.joined_blobs
        return [joined[start : start + 64] for start in range(0, len(joined), 64)]


def _spelt_inputs(inputs: list[dict[str, Any]]) -> str:
    """Spell the first tensors that a frame reads, as in `int64[dynamic, 8], bool[8]`."""
    shown = [spelt_tensor(tensor) for tensor in inputs[:_INPUTS_SHOWN]]
    return ", ".join([*shown, "…"] if len(inputs) > _INPUTS_SHOWN else shown)


class Shard(NamedTuple):
    """The entries of the keys that start with the same two digits."""

    folders: dict[str, int]  # the version of each key's folder, if the entries cover all of its records
    entries: list[Entry]


ReadEntry = Callable[[str, str, os.stat_result], Entry | None]  # from a record's key, id and status


def version_of(status: os.stat_result) -> int:
    """Return a number that changes whenever the file or folder does. See Note [The index may be out of date]."""
    changed = status.st_ctime_ns
    return changed + status.st_ino if abs(time.time_ns() - changed) > _SETTLING_NANOSECONDS else NO_VERSION


def scan(
    folder: Folder,
    read: ReadEntry,
    index: Index | None = None,
    depth: Depth = "listings",
    progress: ShowProgress = without_progress,
) -> Iterator[Entry]:
    """Yield an entry for each record, and bring the index up to date. Only what the index lacks is `read`."""
    keys = defaultdict(list)
    for key in folder.list("variants", 32):
        keys[key[:2]].append(key)
    shards = progress(SHARDS, "Indexing the store") if index else progress(sorted(keys), "Reading the store")
    for name in shards:
        known = index.load(name) if index else Shard({}, [])
        current = _scan_shard(folder, keys[name], known, read, depth)
        if index and current != known:
            index.save(name, current)
        yield from current.entries


def _scan_shard(folder: Folder, keys: list[str], known: Shard, read: ReadEntry, depth: Depth) -> Shard:
    # Each status is taken before the read that it vouches for, so that a change in between shows the next time.
    versions = {key: version_of(status) for key, status in folder.statuses_of("variants", keys)}
    if depth == "folders" and versions == known.folders:
        return known
    known_by_key: dict[str, dict[str, Entry]] = defaultdict(dict)
    for known_entry in known.entries:
        known_by_key[known_entry.key][known_entry.id] = known_entry
    current = Shard({}, [])
    for key, version in sorted(versions.items()):
        of_key = known_by_key[key]
        ids: Iterable[str] = of_key
        if depth == "listings" or known.folders.get(key) != version:
            ids = sorted(folder.list(format.key_folder(key), 32))
        elif depth == "folders":
            current.folders[key] = version
            current.entries.extend(of_key.values())
            continue
        is_covered = version != NO_VERSION
        for variant_id, status in folder.statuses_of(f"variants/{key}", ids):
            if S_ISDIR(status.st_mode):
                continue
            entry = of_key.get(variant_id)
            if entry is None or entry.version == NO_VERSION or entry.version != version_of(status):
                entry = read(key, variant_id, status)
                is_covered = is_covered and entry is not None and entry.version != NO_VERSION
            if entry is not None:
                current.entries.append(entry)
        if is_covered:
            current.folders[key] = version
    return current


def last_uses_through_frames(frames: Iterable[Entry], entries: Iterable[Entry]) -> dict[str, float]:
    """Find the graph, tuning and kernel records among `entries` that belong to any of `frames`.

    Returns, by the name of each, when the latest of its frames was used. A graph's record and its tuning share their
    `graph` blob with the frame, and a kernel's record shares a blob with the frame or with one of those.
    """
    parts = [entry for entry in entries if entry.kind == "graph"]
    blob_uses: dict[str, float | None] = {blob: None for part in parts for blob in part.blobs}

    def pass_use_to_blobs(entry: Entry, when: float) -> None:
        for blob in entry.blobs:
            if blob in blob_uses:
                blob_uses[blob] = max(when, blob_uses[blob] or when)

    for frame in frames:
        pass_use_to_blobs(frame, frame.last_used)
    uses = {}
    for graph in parts:
        if graph.has_graph and (when := blob_uses[graph.blobs[0]]) is not None:
            uses[graph.name] = when
            pass_use_to_blobs(graph, when)
    for kernel in parts:
        times = [when for blob in kernel.blobs if (when := blob_uses[blob]) is not None]
        if times and not kernel.has_graph:
            uses[kernel.name] = max(times)
    return uses
