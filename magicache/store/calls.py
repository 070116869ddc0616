"""Keep the signatures of each entry point's calls with their counts, so that a later build knows what to compile.

Note [Recorded calls]
The key of such a record follows from the entry point's tag alone, so it outlives edits and upgrades. Each store on each
host has one record under that key, to which its processes add. No two stores write the same record, so a copy in a
remote or a bundle can only replace an older one of itself, and a reader adds up all that it finds:

    variants/<key of "Encoder">/3f9a...    # this host:  [2, 128] 9,100 times, [1, 64] 12 times
    variants/<key of "Encoder">/b07c...    # pulled from another host
"""

from __future__ import annotations

import collections
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

import xxhash

from magicache.errors import Damaged
from magicache.store.local import Local
from magicache.store.records import CALLS, Details, Variant

MAX_SIGNATURES = 256  # in one record
MAX_BYTES = 1 << 20  # of the signatures in one record
MAX_RECORDS = 256  # of one entry point, in the local store and in the remote
KEPT_SECONDS = 30 * 86400.0  # before the entry point's latest call
_LOCK_SECONDS = 1.0


class Calls(NamedTuple):
    """The calls that had one signature."""

    signature: str  # as JSON
    family: str  # equal for signatures that differ only in sizes and numbers
    times: int
    last: float  # when the latest was made
    needed: bool  # one of them found no variant in its process, and so was loaded, compiled or run uncompiled


def key_of(tag: str) -> str:
    return _hashed(f"calls of {tag}")


def of_record(record: Variant) -> list[Calls]:
    return [Calls(*row[: len(Calls._fields)]) for row in record.details.calls]


def added_up(parts: Iterable[Calls]) -> list[Calls]:
    """Return one item for each signature that is still in use, with the most used first."""
    found: dict[str, Calls] = {}
    for part in parts:
        if known := found.get(part.signature):
            times, last = known.times + part.times, max(known.last, part.last)
            part = part._replace(times=times, last=last, needed=known.needed or part.needed)
        found[part.signature] = part
    latest = min(time.time(), max((calls.last for calls in found.values()), default=0.0))
    in_use = (calls for calls in found.values() if calls.last > latest - KEPT_SECONDS)
    return sorted(in_use, key=lambda calls: -calls.times)


def within_limits(all_calls: list[Calls]) -> list[Calls]:
    """Keep as many as a record may have, given the most used first.

    The families take turns, so a number that differs at each call does not push out a rare kind of call.
    """
    places: collections.Counter[str] = collections.Counter()
    ranked = []
    for calls in sorted(all_calls, key=lambda calls: not calls.needed):
        places[calls.family] += 1
        ranked.append((places[calls.family], calls))
    kept, size = [], 0
    for _, calls in sorted(ranked, key=lambda pair: pair[0])[:MAX_SIGNATURES]:
        size += len(calls.signature)
        if size <= MAX_BYTES:
            kept.append(calls)
    return sorted(kept, key=lambda calls: -calls.times)


class OwnRecord:
    """The record of one entry point's calls to which this process adds."""

    def __init__(self, local: Local, tag: str) -> None:
        self._local, self._key = local, key_of(tag)
        self._id_start = _hashed(f"{os.uname().nodename} {local.folder.root}")[:16]
        # The record has this id if the store has none of its own, or cannot be written.
        self.in_memory = Variant(self._key, self._id_start + os.urandom(8).hex(), "graph", tag, CALLS, 0.0)

    def stored_signatures(self) -> set[str]:
        """Return the signatures in the store's own record, or else in one that came with the store."""
        ids = self._local.ids(self._key)
        record = self._read(self._own(ids) or ids)
        return {calls.signature for calls in of_record(record)} if record else set()

    def add_in_store(self, more: list[Calls]) -> Variant:
        """Add calls to the record in the store, and return it. Raise OSError if it cannot be written."""
        folder = self._local.folder
        self._local.check_trust()
        folder.make("locks")
        with folder.locked("locks/calls", _LOCK_SECONDS):  # past that time, another process may lose some counts
            record = self._read(self._own(self._local.ids(self._key))) or self.in_memory
            record = _with_calls(record, more)
            self._local.write_record(record, MAX_RECORDS)
        self.in_memory = self.in_memory.replace(details=Details())
        return record

    def add_in_memory(self, more: list[Calls]) -> Variant:
        """Add calls to a record that only the remote gets, and return it."""
        self.in_memory = _with_calls(self.in_memory, more)
        return self.in_memory

    def _own(self, ids: list[str]) -> list[str]:
        return [name for name in ids if name.startswith(self._id_start)]

    def _read(self, ids: list[str]) -> Variant | None:
        try:
            return self._local.record(self._key, min(ids)) if ids else None
        except Damaged:  # or signed with a key that is gone. The next write replaces it
            if self._own(ids):
                self.in_memory = self.in_memory.replace(id=min(ids))
            return None


def _with_calls(record: Variant, more: list[Calls]) -> Variant:
    kept = within_limits(added_up([*of_record(record), *more]))
    return record.replace(created=max(time.time(), record.created + 1e-3), details=Details(calls=[*map(list, kept)]))


def _hashed(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="backslashreplace"))
