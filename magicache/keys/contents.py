"""Fingerprints of what an object holds. What its functions read when they run is in Note [Untraced code]."""

from __future__ import annotations

from typing import Any, NamedTuple

from magicache.keys.values import digest


class Definition(NamedTuple):
    """A value as far as the program's own objects in it: those stand in it by their names and code alone."""

    digest: str
    parts: list[Any]  # those objects, with its tensors and custom ops


def definition(value: object) -> Definition:
    """Of a class, this has its methods; of an op, its schema and rules; of any other value, its state."""
    from magicache.keys.walk import Walk  # most hits need none

    walk = Walk(value, stops=True)
    return Definition(digest(walk.text), walk.parts)


def contents(value: object) -> str:
    """Of all that can be reached from `value`, but for the globals of its functions."""
    from magicache.keys.walk import Walk

    return digest(Walk(value, stops=False).text)


def reached_from(value: object) -> set[int]:
    """The ids of all objects that `contents` covers."""
    from magicache.keys.walk import Walk

    return set(Walk(value, stops=False).seen)
