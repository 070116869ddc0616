"""Text and objects that a variant needs and must not hold. It holds a hash, by which a later process finds them.

Note [Hidden text]

    token = os.environ["TOKEN"]    # the premise has a hash of the value, and checking it calls `remember`
    print("a graph break")         # the bytecode has that hash in place of the constant, and loads with `recall`
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from magicache.keys.values import digest

_texts: dict[str, str | bytes] = {}
_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_containers: dict[str, Any] = {}  # as `_objects`, for those that take no weak reference


def remember(text: str | bytes) -> None:
    _texts.update({digest(form): form for form in (os.fsdecode(text), os.fsencode(text))})


def recall(hashed: str) -> str | bytes:
    return _texts[hashed]


def key_of(mapping: Iterable[object], hashed: str) -> str | bytes:
    """The key of `mapping` that has this hash. Raises KeyError."""
    if hashed not in _texts:
        for key in mapping:
            if isinstance(key, str | bytes) and digest(key) == hashed:
                remember(key)
    return _texts[hashed]


def has_key(mapping: Collection[object], hashed: str) -> bool:
    try:
        return key_of(mapping, hashed) in mapping
    except KeyError:
        return False


def remember_object(name: str, value: object) -> None:
    """A tensor or another object that a graph keeps. It sees writes to that very one, so a loaded graph must too."""
    (_objects if type(value).__weakrefoffset__ else _containers)[name] = value


def recall_object(name: str) -> Any:
    return _objects[name] if name in _objects else _containers[name]
