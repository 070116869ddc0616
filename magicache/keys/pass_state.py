"""Keep the fingerprint of a pass that counts or logs its calls.

A warm process never calls the pass, so its log stays as it began. For the keys of both processes to
agree, state that a compile itself changed is read as it was before, until something else changes it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

Items = list[object]
Slot = tuple[int, str]


class _Change(NamedTuple):
    fetch: Callable[[], Items]  # also keeps the owner alive, and so its id
    before: Items
    after: Items


_changes: dict[Slot, _Change] = {}
_watched: list[dict[Slot, _Change]] = []


def read(owner: object, name: str, fetch: Callable[[], Items]) -> Items:
    """The contents of one mutable place, as far as anyone but a compile has changed them."""
    slot, items = (id(owner), name), fetch()
    change = _changes.get(slot)
    effective = change.before if change and _same(change.after, items) else items
    for reads in _watched:
        reads.setdefault(slot, _Change(fetch, effective, items))
    return effective


@contextlib.contextmanager
def changes_discounted(fingerprint: Callable[[], object]) -> Iterator[None]:
    """Discount what the block changes of the state that `fingerprint` reads."""
    reads: dict[Slot, _Change] = {}
    _watched.append(reads)
    try:
        fingerprint()
    finally:
        _watched.pop()
    try:
        yield
    finally:
        for slot, (fetch, before, at_start) in reads.items():
            if not _same(at_start, now := fetch()):
                _changes[slot] = _Change(fetch, before, now)


def _same(first: Items, second: Items) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))
