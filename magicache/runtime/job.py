"""The compile of one frame: what the backend is told, and what it did."""

from __future__ import annotations

import time
from typing import Any

from magicache.capture.graph import Graph
from magicache.capture.graph.buckets import bucket_bytes
from magicache.capture.untraced.roots import Watch
from magicache.errors import CacheMissError, NeedsWeightsError, plain
from magicache.explain.reasons import Reason
from magicache.keys.factors import Key, frame_name
from magicache.runtime import weightless
from magicache.runtime.search import Search
from magicache.store import Store, Variant
from magicache.store.records import VariantKind
from magicache.torch_compat.compiler.breaks import Input
from magicache.torch_compat.compiler.trace import Trace


class Job:
    def __init__(self, search: Search) -> None:
        self.search, self.frame, self.bucket_bytes = search, frame_name(search.frame), bucket_bytes()
        self.may_reuse = search.policy.may_reuse and not search.audited
        self.trace = Trace()
        self.watch = Watch(search.key.given if search.key else {})
        self.graphs: list[Graph] = []
        self.work: dict[str, list[int]] = {}  # as `Details` has it
        self.repeated_blocks = 0  # in a graph that was compiled whole
        self.error: BaseException | None = None  # that must reach the user even if Dynamo is told to suppress errors

    def count(self, things: str, is_reused: bool) -> None:
        self.work.setdefault(things, [0, 0])[0 if is_reused else 1] += 1

    def variant(
        self, key: Key, name: str, kind: VariantKind, blobs: dict[str, str], seconds: float, **fields: Any
    ) -> Variant:
        tag, now = self.search.tag, time.time()
        return Variant(key.digest, name, kind, tag, self.frame, now, blobs=blobs, compile_seconds=seconds, **fields)

    def refuse(self, reason: Reason, verb: str, store: Store) -> None:
        search = self.search
        store.note(reason.event("miss", search.tag, search.key.digest if search.key else "", outcome="refused"))
        what = f"{search.tag}: {self.frame} would have to be {verb}"
        self.error = CacheMissError(plain(f"{what}, and {search.policy.on_miss}: {reason.text}"))
        raise self.error

    def require_values(self, inputs: list[Input], place: str) -> None:
        """In a build without weights, Python is about to read a tensor that is computed from these."""
        if any(weightless.builds[-1].lacks_values(*each) for each in inputs):
            self.needs_weights(f"at {place}, Python reads values that depend on them, and what follows may too")

    def needs_weights(self, why: str) -> None:
        self.error = NeedsWeightsError(plain(f"{self.search.tag}: {self.frame} cannot be built without weights: {why}"))
        raise self.error
