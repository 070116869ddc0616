"""What the store keeps, as plain data."""

from __future__ import annotations

import json
from dataclasses import field
from typing import Any, Literal, NamedTuple

import xxhash

from magicache.record import Record

VariantKind = Literal["aot", "jit", "skip", "graph"]
EventKind = Literal["hit", "miss", "graph_hit", "graph_miss", "fallback", "error", "timeout", "uncompiled", "trace"]
CALLS = "<calls>"  # in place of the frame, in a record of calls. See Note [Recorded calls]
Identity = tuple[str, str, float]  # key, id and time: a variant that replaces another has a later `created`


class Unavailable(OSError):
    """The remote gave no answer, which says nothing about what it holds. This has been reported already."""


class Details(Record):
    """What the runtime knows of a variant before it reads a blob. Each kind of variant sets its own fields."""

    # A frame
    places: dict[str, str] = field(default_factory=dict)  # the file and line of each traced function
    inputs: list[dict[str, Any]] = field(default_factory=list)  # the name, dtype, size and place of its tensors
    host: dict[str, str] = field(default_factory=dict)  # the traits of the machine that its kernels rely on
    rank: str = ""  # which it serves, if not all: "0 of 8", or a place in a group
    dynamic: bool = True  # it may serve other sizes than those of its first call
    refusal: str = ""  # why its graph could not be stored, if that showed only after a compile
    skip: list[int] = field(default_factory=list)  # of a frame that is left to Python: what Dynamo answered
    graph_break: str = ""  # the function and the instruction at which its graph ends, if that is not the frame's end
    process: str = ""  # that stored it, as its events have it
    work: dict[str, list[int]] = field(default_factory=dict)  # how many graphs and kernels were reused, and rebuilt
    repeated_blocks: int = 0  # that were compiled one by one, as parts of one graph
    libraries: dict[str, str] = field(default_factory=dict)  # the version of each package whose code it ran
    # A graph, and a frame that has one
    graphs: list[str] = field(default_factory=list)  # the keys of a frame's graphs, or the other keys of a graph
    paths: list[str] = field(default_factory=list)  # how it loads
    indirect: list[str] = field(default_factory=list)  # why it loads through torch
    live: bool = False  # it holds tensors, functions or classes of the program's
    guards: str = ""  # on its sizes, as an expression
    # A record of calls
    calls: list[list[Any]] = field(default_factory=list)  # each as `Calls` has it
    # A record that was read keeps its JSON, so that it is copied whole, with the fields that only its release knows.
    stored: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Details:
        return cls(**{name: stored[name] for name in cls.__match_args__[:-1] if name in stored}, stored=stored)

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__match_args__[:-1]} if self.stored is None else self.stored


class Variant(Record):
    """One result under a key.

    `aot` is a whole frame, `jit` a frame that is traced at each start, `skip` a frame that Dynamo
    leaves to Python, and `graph` one compiled graph, which frames of both modes share, or a kernel or a tuning of one.
    A record of calls has the kind `graph` too, since an older release takes a kind that it does not know for damage.
    """

    key: str
    id: str
    kind: VariantKind
    tag: str
    frame: str
    created: float
    factors: dict[str, str] = field(default_factory=dict)
    blobs: dict[str, str] = field(default_factory=dict)  # role -> SHA-256
    reason: str = ""  # why it was compiled
    fallback: str = ""  # why a `jit` frame could not be stored whole
    compile_seconds: float = 0.0
    details: Details = field(default_factory=Details)

    @property
    def rank(self) -> str:
        """Which ranks it serves, as in `0 of 8`, if not all. Up to artifact version 3, the key could have the rank."""
        return self.factors.get("rank") or str(self.details.rank or "")

    @property
    def is_frame(self) -> bool:
        return self.kind in ("aot", "jit")

    @property
    def identity(self) -> Identity:
        return self.key, self.id, self.created

    @property
    def public_id(self) -> str:
        """What people call it, by any unique prefix. `id` is unique only under its key."""
        return public_id_of(self.key, self.id)


def spelt_tensor(tensor: dict[str, Any]) -> str:
    """Spell the dtype and sizes of a stored tensor, as in `float32[dynamic, 4]`."""
    sizes = ("dynamic" if size is None else str(size) for size in tensor.get("size", []))
    return f"{str(tensor.get('dtype')).removeprefix('torch.')}[{', '.join(sizes)}]"


def public_id_of(key: str, variant_id: str) -> str:
    return xxhash.xxh3_128_hexdigest(f"{key}{variant_id}".encode())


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
MARKED = ", marked with "  # in the fingerprint of a callable, before `allow_in_graph` or the like
# Where to look: a Python expression in which `{0}` is the value of a parent source, and the index of that parent.
SourceRow = tuple[str, int]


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
    sources: list[SourceRow]  # parents first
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
