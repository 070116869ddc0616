"""Compile one graph, and take its wrapper and kernels."""

from dataclasses import dataclass, field
from typing import Any

from magicache.capture.graph.identity import Dependencies
from magicache.store import Variant


@dataclass
class Graph:
    """One graph of a frame, compiled or loaded."""

    run: Any = None
    uses: Dependencies | None = None
    held: list[Any] = field(default_factory=list)  # tensors that it has as attributes
    variant: Variant | None = None
    blobs: dict[str, bytes] = field(default_factory=dict)  # by id; empty if they came from the store
    compiled: bool = False
    refusal: str = ""  # why it cannot be stored
    is_fault: bool = False  # the refusal is a fault of ours or of the store, which has had its warning
