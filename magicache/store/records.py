"""What the store keeps, as plain data."""

from dataclasses import dataclass, field
from typing import Any, Literal

import xxhash

Kind = Literal["aot", "jit", "skip", "graph"]
EventKind = Literal["hit", "miss", "graph_hit", "graph_miss", "fallback", "error", "timeout"]


@dataclass(frozen=True)
class Variant:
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
    def public_id(self) -> str:
        """What people call it, by any unique prefix. `id` is unique only under its key."""
        return xxhash.xxh3_128_hexdigest(f"{self.key}{self.id}".encode())


@dataclass(frozen=True)
class Event:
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
