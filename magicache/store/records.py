"""What the store keeps, as plain data."""

from __future__ import annotations

import json
from dataclasses import field
from typing import Any, Literal, NamedTuple

import xxhash

from magicache.record import Record

Kind = Literal["aot", "jit", "skip", "graph"]
EventKind = Literal["hit", "miss", "graph_hit", "graph_miss", "fallback", "error", "timeout"]


class Variant(Record):
    """One result under a key.

    `aot` is a whole frame, `jit` a frame that is traced at each start, `skip` a frame that Dynamo
    leaves to Python, and `graph` one compiled graph, which frames of both modes share.
    """

    key: str
    id: str
    kind: Kind
    tag: str
    frame: str
    created: float
    factors: dict[str, str] = field(default_factory=dict)
    blobs: dict[str, str] = field(default_factory=dict)  # role -> SHA-256
    reason: str = ""  # why it was compiled
    fallback: str = ""  # why a `jit` frame could not be stored whole
    compile_seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)  # JSON that the store does not interpret

    @property
    def rank(self) -> str:
        """As in `0 of 8`, if it serves only that one."""
        return self.factors.get("rank") or str(self.details.get("rank") or "")

    @property
    def public_id(self) -> str:
        """What people call it, by any unique prefix. `id` is unique only under its key."""
        return xxhash.xxh3_128_hexdigest(f"{self.key}{self.id}".encode())


class Event(Record):
    """One thing that happened to one call."""

    kind: EventKind
    tag: str = ""
    message: str = ""
    cause: str = ""  # a short class of reasons to count by, such as `code` or `shape`
    key: str = ""
    variant: str = ""
    tier: str = ""  # of a hit: `local` or `remote`
    seconds: float = 0.0  # compile time spent, or saved by a hit
    process: str = field(default="", compare=False)  # set by the journal: the same for all events of one process
    code: str = ""  # with `cause` and `fields`, the reason that `message` puts into words
    fields: dict[str, Any] = field(default_factory=dict)
    outcome: str = ""  # of a miss that compiled nothing: `refused` or `uncompiled`


ROOT = -1  # the parent of a source that has none
Source = tuple[str, int]  # where to look: a Python expression in which `{0}` is the value of a parent source, and that


def escaped(text: str) -> str:
    """Text as part of a source's template."""
    return text.replace("{", "{{").replace("}", "}}")


class Premise(NamedTuple):
    source: int
    kind: str
    argument: Any
    observed: Any


class Table(Record):
    """The blob `premises`: all that must hold for a variant to be loaded."""

    state: dict[str, Any]  # empty where the state does not matter
    sources: list[Source]  # parents first
    premises: list[tuple[int, str, Any, Any]]  # each as `Premise` has it, in the order of their sources
    objects: list[int]  # sources of which it matters which are one object,
    firsts: list[int]  # and for each, the first of them that was the same object
    names: dict[str, list[str]]  # by kind, the argument that all its premises have, which is too long to repeat

    def to_json(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()

    def expression(self, index: int) -> str:
        template, parent = self.sources[index]
        return template.format("" if parent == ROOT else self.expression(parent))


class Missing(Record):
    """Stands for the observation of something that could not be reached."""

    error: Exception
