"""The backend that Dynamo calls: a graph comes from the store, or is compiled and put there."""

from __future__ import annotations

import functools
import json
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from magicache.artifacts.faults import faults_caught
from magicache.capture.frame.secrets import Secrets
from magicache.capture.graph import Graph
from magicache.capture.graph.artifact import artifact_of
from magicache.capture.graph.buckets import bucket_bytes, lower_in_buckets
from magicache.capture.graph.identity import held_tensors, identify
from magicache.capture.graph.lowering import Lowered, lower, lower_plainly
from magicache.capture.graph.premises import require_graph, require_torch
from magicache.capture.graph.triton_kernels import save_when_tuned
from magicache.capture.untraced import baseline
from magicache.capture.untraced.reads import Reads, named_roots
from magicache.capture.untraced.roots import Watch
from magicache.config import STORED_BACKENDS, Options, Settings
from magicache.errors import CacheMissError, Unportable, is_fatal, log, plain, raise_if_fatal
from magicache.explain.reasons import Code, Reason
from magicache.keys import cpu
from magicache.keys.factors import Key, frame_name
from magicache.keys.values import digest
from magicache.premises.check import Checks, check
from magicache.premises.scope import Roots
from magicache.replay.graph.load import load_graph
from magicache.runtime.search import Search
from magicache.runtime.why import why_missed
from magicache.store import Event, Store, Variant, by_id
from magicache.store.records import Details, Table, VariantKind
from magicache.torch_compat import private
from magicache.torch_compat.compiler import inductor
from magicache.torch_compat.compiler.shape_guards import ShapeGuards
from magicache.torch_compat.compiler.trace import Trace


class Job:
    """The compile of one frame: what the backend is told, and what it did."""

    def __init__(self, search: Search) -> None:
        self.search, self.frame, self.bucket_bytes = search, frame_name(search.frame), bucket_bytes()
        self.trace = Trace()
        self.watch = Watch(search.key.given if search.key else {})
        self.graphs: list[Graph] = []
        self.error: BaseException | None = None  # that must reach the user even if Dynamo is told to suppress errors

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


class CachingBackend:
    def __init__(self, options: Options, settings: Settings, store: Store) -> None:
        self.options, self.settings, self.store = options, settings, store
        self.backend = inductor.torch_backend(options)
        self.__name__ = self.compiler_name = self.backend.compiler_name
        self.backend.builtin = options.backend if options.backend in STORED_BACKENDS else ""  # a name proves nothing
        self.backend.level = cpu.usable(settings.cpu)
        self._may_use_inductor = options.backend not in ("eager", "aot_eager")
        self.job: Job

    def reset(self) -> None:
        """torch.compiler.reset() calls this."""
        self.backend.reset()

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        graph = Graph()
        try:
            graph.run = self._provide(graph, module, inputs)
        except BaseException as error:
            if is_fatal(error):
                self.job.error = self.job.error or error
            raise
        self.job.graphs.append(graph)
        return graph.run

    def _provide(self, graph: Graph, module: fx.GraphModule, inputs: list[Any]) -> Any:
        held = graph.held = list(held_tensors(module).values())
        search, key = self.job.search, self._key(graph, module)
        guards = ShapeGuards(module, inputs)
        may_load = not graph.refusal and search.policy.may_reuse and not search.audited
        if key and may_load and (loaded := self._load(graph, key, guards, [*held, *inputs])):
            return lambda *values: loaded(*held, *values)
        started, counted = time.perf_counter(), key.digest if key else ""
        tag = counted or (search.key.for_graph("").digest if search.key else uuid.uuid4().hex)
        parts = graph.uses.parts if graph.uses else []
        if key and not graph.refusal:
            lower_one = functools.partial(lower, self.backend, self._freezes())
        else:
            lower_one = functools.partial(lower_plainly, self.backend, self._stale_caches(key, parts))
        lower_one = functools.partial(lower_one, tag=tag, starting=lambda: self._starting(graph))
        if self._may_use_inductor:
            baseline.import_inductor()
        with self.job.watch.apart(parts, [*held, *inputs]) as uses:
            buckets = self.job.bucket_bytes
            lowered = lower_in_buckets(buckets, lower_one, module, inputs) if buckets else lower_one(module, inputs)
        seconds, reads = time.perf_counter() - started, uses.reads
        if not search.audited:
            self.store.note(Event("graph_miss", search.tag, graph.refusal, key=counted, seconds=seconds))
        if key and not graph.refusal:
            with faults_caught(self.store, None, search.tag) as faults:
                try:
                    self._save(graph, key, lowered, guards, reads, [*held, *inputs], seconds)
                except Unportable as error:
                    graph.refusal, graph.was_tried = f"its graph cannot be stored: {error}", True
            if faults:
                graph.refusal, graph.is_fault = faults[0].text, True
        if graph.uses:
            graph.premises, graph.roots = reads.table(), reads.roots.f_locals | {"inputs": graph.uses.sources}
        return lowered.run

    def _stale_caches(self, key: Key | None, parts: list[Any]) -> list[str]:
        """The patches that turn off those of torch's caches whose keys, with our tag, lack something of this graph."""
        if key and not (parts or self.job.watch.has_roots):
            return []
        in_inductor = self.job.watch.has_roots or self.job.watch.trace.operators
        return ["no AOTAutograd cache", "no graph cache"] if in_inductor else ["no AOTAutograd cache"]

    def _key(self, graph: Graph, module: fx.GraphModule) -> Key | None:
        if self.job.search.key is None:
            return None
        # What could not be stored before is left to torch's caches, which a compile for the store does not use.
        earlier = (variant.details.refusal for variant in self.job.search.matched_but_not_loadable)
        if self.job.search.policy.may_reuse and (refusal := next(filter(None, earlier), "")):
            graph.refusal, graph.was_tried = refusal, True
        graph.refusal = next(iter(self.job.watch.trace.problems), graph.refusal)
        if self._freezes() and self._setting("freezing_discard_parameters"):
            graph.refusal = "freezing_discard_parameters has the compile erase the model's weights"
        try:
            with private.DisableTorchFunction():
                graph.uses = identify(module, self._freezes())
        except Exception as error:
            raise_if_fatal(error)
            log.debug("no graph key", exc_info=True)
            graph.refusal = str(error) if isinstance(error, Unportable) else f"its graph has no fingerprint ({error!r})"
            return None
        return self.job.search.key.for_graph(graph.uses.digest)

    def _setting(self, name: str) -> Any:
        return getattr(self.backend, "config", {}).get(name, getattr(inductor.config, name))

    def _freezes(self) -> bool:
        return self.options.backend == "inductor" and self._setting("freezing") and not torch.is_grad_enabled()

    def _starting(self, graph: Graph) -> None:
        search = self.job.search
        if not (search.policy.may_compile or search.audited):
            reason = (
                Code.TEXT("bypass", why=graph.refusal)
                if graph.refusal
                else why_missed(search, self.store, has_traced=True)
            )
            self.job.refuse(reason, "compiled", self.store)
        graph.compiled = True

    def _load(self, graph: Graph, key: Key, guards: ShapeGuards, inputs: list[Any]) -> Callable[..., Any] | None:
        roots = Roots(named_roots(graph.uses.parts if graph.uses else []) | {"inputs": inputs})
        for variant in self.store.variants(key.digest):
            with faults_caught(self.store, variant, self.job.search.tag):
                if not guards.hold(variant.details.guards):
                    continue
                premises = Table(**json.loads(self.store.read(variant, "graph premises")))
                if check(Checks.of(premises, []), roots, key.given).difference:
                    continue
                loaded = load_graph(self.store, self.settings, variant)
                guards.install(variant.details.guards)
                tier = self.store.used(variant)
                saved, tag = variant.compile_seconds, self.job.search.tag
                self.store.note(Event("graph_hit", tag, "", "", variant.key, variant.id, tier, saved))
                graph.variant, graph.premises = variant, premises
                graph.roots = roots.f_locals | {"inputs": graph.uses.sources if graph.uses else []}
                return loaded
        return None

    def _save(
        self, graph: Graph, key: Key, lowered: Lowered, guards: ShapeGuards, reads: Reads, inputs: Any, seconds: float
    ) -> None:
        artifact = artifact_of(lowered, self.backend, len(inputs), reads.kept)
        reads.check_unchanged()
        if reads.problems:
            raise Unportable(reads.problems[0])
        require_graph(reads, lowered, artifact, inputs, graph.uses.devices if graph.uses else [])
        require_torch(reads, self._may_use_inductor)
        contents = artifact.contents | {"graph premises": reads.table().to_json()}
        if Secrets(self.job.trace).are_in(contents.values()):
            raise Unportable("it holds a value of the environment or a long key, which may be a secret")
        roles, graph.blobs = by_id(contents)
        indirect = [artifact.indirect] if artifact.indirect else []
        details = Details(guards=guards.expression(), paths=[artifact.path], indirect=indirect, live=bool(reads.kept))
        name = digest(roles["graph premises"], details.guards)
        graph.variant = self.job.variant(key, name, "graph", roles, seconds, details=details)
        if self.job.search.audited:
            return
        if guards.are_expressible():
            self.store.publish(graph.variant, graph.blobs)
        for output, tuners in artifact.untuned:
            save_when_tuned(output, tuners, self.store, graph.variant)
