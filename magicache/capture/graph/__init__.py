"""Compile one graph, and take its wrapper and kernels."""

from dataclasses import dataclass, field
from typing import Any

from magicache.capture.graph.identity import Dependencies
from magicache.fingerprint.hidden import Text
from magicache.keys.factors import Key
from magicache.store import Variant
from magicache.store.records import Table


@dataclass
class Graph:
    """One graph of a frame, compiled or loaded."""

    run: Any = None
    key: Key | None = None
    uses: Dependencies | None = None
    held: list[Any] = field(default_factory=list)  # tensors that it has as attributes
    premises: Table | None = None
    roots: dict[str, Any] = field(default_factory=dict)  # of its premises, with Dynamo's sources as `inputs`
    texts: set[Text] = field(default_factory=set)  # that its premises may recall
    variant: Variant | None = None
    blobs: dict[str, bytes] = field(default_factory=dict)  # by id; empty if they came from the store
    pieces: list["Graph"] = field(default_factory=list)  # the distinct ones, if it was split
    compiled: bool = False
    refusal: str = ""  # why it cannot be stored
    was_tried: bool = False  # the refusal showed only after a compile, so the next process need not try
    about_torchs_caches: str = ""  # what the warning of a refusal adds
    is_fault: bool = False  # the refusal is a fault of ours or of the store, which has had its warning

    def arguments_of(self, kind: str) -> list[Any]:
        """Return the arguments of the graph's premises of that kind."""
        return [argument for _, other, argument, _ in self.premises.premises if other == kind] if self.premises else []
