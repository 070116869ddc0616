"""Keep the text and objects that a variant needs and must not hold.

It holds a hash, by which a later process finds them.

Note [Hidden text]
Any string that a program reads may be a password. So a fingerprint has only the hash of a string, and a check keeps
the strings that it has hashed, for the bytecode and the graph that need them:

    token = config.token     # the premise has `text #9f3a...`, and checking it notes the string
    print("a graph break")   # the bytecode has that hash in place of the constant, and recalls it when it loads

Only what source code spells out is stored as text: see `public.py`.
"""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Collection, Iterable
from typing import Any, Self

import xxhash

Text = str | bytes
_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_containers: dict[str, Any] = {}  # as `_objects`, for those that take no weak reference


def hash_of(text: Text) -> str:
    return xxhash.xxh3_128_hexdigest(repr(text).encode(errors="surrogatepass"))


class Texts:
    """The strings that one check or one compile has seen. In a `with` block, fingerprints add theirs to it."""

    def __init__(self, known: Iterable[Text] = ()) -> None:
        self.seen: set[Text] = set(known)
        self.by_hash: dict[str, Text] = {}  # those that had been seen when `get` last had to look
        self._hashed: set[Text] = set()
        self._tokens: list[contextvars.Token[Texts | None]] = []

    def __enter__(self) -> Self:
        self._tokens.append(_current.set(self))
        return self

    def __exit__(self, *unused: object) -> None:
        _current.reset(self._tokens.pop())

    def get(self, hashed: str) -> Text | None:
        """Return the string that has this hash, or None."""
        if hashed not in self.by_hash and len(self._hashed) < len(self.seen):
            self.by_hash |= {hash_of(text): text for text in self.seen - self._hashed}
            self._hashed |= self.seen
        return self.by_hash.get(hashed)

    def recall(self, hashed: str) -> Text:
        """Return the string that has this hash, or raise KeyError."""
        if (text := self.get(hashed)) is None:
            raise KeyError(hashed)
        return text

    def key_of(self, mapping: Iterable[object], hashed: str) -> Text:
        """Return the key of `mapping` that has this hash, or raise KeyError."""
        if self.get(hashed) is None:
            self.seen.update(key for key in mapping if isinstance(key, str | bytes))
        return self.recall(hashed)

    def has_key(self, mapping: Collection[object], hashed: str) -> bool:
        """Say whether `mapping` has a key with this hash."""
        if (text := self.get(hashed)) is not None:
            return text in mapping
        return any(isinstance(key, str | bytes) and hash_of(key) == hashed for key in mapping)


_current: contextvars.ContextVar[Texts | None] = contextvars.ContextVar("texts", default=None)


def note(text: Text) -> None:
    """Add a string to the `Texts` whose block is running, if one is."""
    if (texts := _current.get()) is not None:
        texts.seen.add(text)


def recall(hashed: str) -> Text:
    """Return the string that has this hash among the `Texts` whose block is running, or raise KeyError."""
    return (_current.get() or Texts()).recall(hashed)


def remember_object(name: str, value: object) -> None:
    """Keep an object that a graph holds, such as a tensor. A loaded graph must see writes to that very one."""
    (_objects if type(value).__weakrefoffset__ else _containers)[name] = value


def recall_object(name: str) -> Any:
    """Return the object that `remember_object` kept under this name, or raise KeyError."""
    return _objects[name] if name in _objects else _containers[name]
