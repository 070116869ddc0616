"""The compile of one frame: what the backend is told, and what it did."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from magicache.capture.graph import Graph
from magicache.capture.graph.buckets import bucket_bytes
from magicache.capture.rank_reads import RankReads
from magicache.capture.trace.breaks import Input
from magicache.capture.trace.trace import Trace
from magicache.capture.untraced.roots import Watch
from magicache.errors import CacheMissError, NeedsWeightsError, plain
from magicache.explain.reasons import Reason
from magicache.keys.factors import Key, frame_name
from magicache.runtime import weightless
from magicache.runtime.search import Search
from magicache.runtime.unstorable import known_to_be_unstorable
from magicache.runtime.why import with_shapes
from magicache.store import Store, Variant
from magicache.store.records import VariantKind


class LoweringFailure(NamedTuple):
    """The backend raised an error while it compiled a graph in the way that storing needs."""

    refusal: str
    will_recur: bool  # the next process would fail too, and so need not try


class Job:
    """One attempt at compiling a frame. See Note [What we add to a compile]."""

    def __init__(self, search: Search) -> None:
        self.search, self.frame, self.bucket_bytes = search, frame_name(search.frame), bucket_bytes()
        self.may_reuse = search.policy.may_reuse and not search.audited
        self.trace = Trace()
        self.unstorable = known_to_be_unstorable(search)
        self.watch = Watch(search.key.user_callables if search.key else {}, is_listening=not self.unstorable)
        self.rank_reads = RankReads()
        self.graphs: list[Graph] = []
        self.work: dict[str, list[int]] = {}  # as `Details` has it
        self.seconds = {"loading": 0.0, "compiling": 0.0}  # of its graphs
        self.repeated_blocks = 0  # in a graph that was compiled whole
        self.error: BaseException | None = None  # it must reach the user even if Dynamo is told to suppress errors
        self.graph_break = ""  # as `Details` has it
        self.expected_breaks: set[str] | None = None  # with recalled sizes: where the graph ended without them
        self.lowering_failure: LoweringFailure | None = None  # of this attempt
        # of the previous attempt; this one leaves the graph to torch
        self.earlier_failure: LoweringFailure | None = None
        self.has_torchs_error = False  # the backend failed although we had added nothing to its work

    @property
    def has_recalled_sizes(self) -> bool:
        return self.expected_breaks is not None

    @property
    def has_unexpected_break(self) -> bool:
        """Say whether the recalled sizes may be what broke the graph."""
        return self.expected_breaks is not None and self.graph_break not in {"", *self.expected_breaks}

    def note_end_of_graph(self, graph_break: str) -> None:
        self.graph_break = graph_break

    def count(self, things: str, is_reused: bool) -> None:
        """Count one of the "graphs" or "kernels" as reused or as built."""
        reused_and_built = self.work.setdefault(things, [0, 0])
        reused_and_built[0 if is_reused else 1] += 1

    def variant(
        self, key: Key, name: str, kind: VariantKind, blobs: dict[str, str], seconds: float, **fields: Any
    ) -> Variant:
        """Return a new variant with this job's tag and frame."""
        tag, now = self.search.tag, time.time()
        return Variant(key.digest, name, kind, tag, self.frame, now, blobs=blobs, compile_seconds=seconds, **fields)

    def refuse(self, reason: Reason, verb: str, store: Store) -> None:
        """Record a miss that the policy forbids, and raise CacheMissError. `verb` is "traced" or "compiled"."""
        search = self.search
        key = search.key.digest if search.key else ""
        store.note(with_shapes(reason, search.frame).event("miss", search.tag, key, outcome="refused"))
        what = f"{search.tag}: {self.frame} would have to be {verb}"
        self.error = CacheMissError(plain(f"{what}, and {search.policy.on_miss}: {reason.text}"))
        raise self.error

    def require_values(self, inputs: list[Input], place: str) -> None:
        """In a build without weights, raise if Python is about to read a tensor that is computed from placeholders."""
        if any(weightless.builds[-1].lacks_values(*each) for each in inputs):
            self.needs_weights(f"at {place}, Python reads values that depend on them, and what follows may too")

    def needs_weights(self, why: str) -> None:
        """Raise NeedsWeightsError, and keep it so that it reaches the user even if Dynamo suppresses errors."""
        self.error = NeedsWeightsError(plain(f"{self.search.tag}: {self.frame} cannot be built without weights: {why}"))
        raise self.error
