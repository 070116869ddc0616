"""The backend that Dynamo calls: a graph comes from the store, or is compiled and put there."""

import functools
import time
import uuid
from collections.abc import Callable
from typing import Any

from torch import fx

from magicache.artifacts.faults import faults_caught
from magicache.capture.frame.secrets import Secrets
from magicache.capture.graph import Graph
from magicache.capture.graph.artifact import artifact_of
from magicache.capture.graph.buckets import bucket_bytes, lower_in_buckets
from magicache.capture.graph.identity import held_tensors, identify
from magicache.capture.graph.lowering import Lowered, lower
from magicache.capture.graph.triton_kernels import save_when_tuned
from magicache.config import STORED_BACKENDS, Options, Settings
from magicache.errors import CacheMissError, Unportable, is_fatal, log, raise_if_fatal
from magicache.explain.reasons import Code
from magicache.keys import machine
from magicache.keys.factors import Key, frame_name
from magicache.keys.values import digest
from magicache.replay.graph.load import load_graph
from magicache.runtime.search import Search
from magicache.runtime.why import why_missed
from magicache.store import Event, Store, Variant, by_id
from magicache.store.records import Kind
from magicache.torch_compat import private
from magicache.torch_compat.compiler import inductor
from magicache.torch_compat.compiler.shape_guards import ShapeGuards
from magicache.torch_compat.compiler.trace import Trace
from magicache.torch_compat.operators import dispatched_operators
from magicache.torch_compat.tensors import shared_storage


class Job:
    """The compile of one frame: what the backend is told, and what it did."""

    def __init__(self, search: Search) -> None:
        self.search, self.frame, self.bucket_bytes = search, frame_name(search.frame), bucket_bytes()
        self.trace = Trace()
        self.graphs: list[Graph] = []
        self.error: BaseException | None = None  # that must reach the user even if Dynamo is told to suppress errors

    def variant(self, key: Key, name: str, kind: Kind, blobs: dict[str, str], seconds: float, **fields: Any) -> Variant:
        tag, now = self.search.tag, time.time()
        return Variant(key.digest, name, kind, tag, self.frame, now, blobs=blobs, compile_seconds=seconds, **fields)


class CachingBackend:
    def __init__(self, options: Options, settings: Settings, store: Store) -> None:
        self.options, self.settings, self.store = options, settings, store
        self.backend = inductor.torch_backend(options)
        self.__name__ = self.compiler_name = self.backend.compiler_name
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
        held = list(held_tensors(module).values())
        graph.held = len(held)
        search, key = self.job.search, self._key(graph, module)
        guards = ShapeGuards(module, inputs)
        may_load = not graph.refusal and self.settings.mode != "refresh" and not self.job.search.audited
        if key and may_load and (loaded := self._load(graph, key, guards, [*held, *inputs])):
            return lambda *values: loaded(*held, *values)
        started = time.perf_counter()
        name = self.__name__ if key and not graph.refusal else ""
        tag = key.digest if key else uuid.uuid4().hex
        lower_one = functools.partial(lower, self.backend, name, tag=tag, starting=lambda: self._starting(graph))
        buckets = self.job.bucket_bytes
        lowered = lower_in_buckets(buckets, lower_one, module, inputs) if buckets else lower_one(module, inputs)
        seconds = time.perf_counter() - started
        if not self.job.search.audited:
            self.store.note(Event("graph_miss", search.tag, graph.refusal, key=tag if key else "", seconds=seconds))
        if key and not graph.refusal:
            with faults_caught(self.store, None, self.job.search.tag) as faults:
                try:
                    self._save(graph, key, lowered, guards, [*held, *inputs], seconds)
                except Unportable as error:
                    graph.refusal = f"its graph cannot be stored: {error}"
            graph.refusal = faults[0].text if faults else graph.refusal
        return lowered.run

    def _key(self, graph: Graph, module: fx.GraphModule) -> Key | None:
        if self.job.search.key is None:
            return None
        graph.refusal = self._refusal()
        try:
            with private.DisableTorchFunction():
                graph.uses = identify(module)
        except Exception as error:
            raise_if_fatal(error)
            log.debug("no graph key", exc_info=True)
            graph.refusal = str(error) if isinstance(error, Unportable) else f"its graph has no fingerprint ({error!r})"
            return None
        return self.job.search.key.for_graph(graph.uses.digest)

    def _refusal(self) -> str:
        if self.options.backend not in STORED_BACKENDS:
            return f"only graphs of the backends {', '.join(STORED_BACKENDS)} can be stored"
        if self.__name__ == "inductor" and self.backend.config.get("freezing", inductor.config.freezing):
            return "Inductor's freezing puts the weights into the code"
        return ""

    def _starting(self, graph: Graph) -> None:
        if self.settings.on_miss == "error" and not self.job.search.audited:
            search = self.job.search
            reason = Code.TEXT("bypass", why=graph.refusal) if graph.refusal else why_missed(search, self.store)
            self.store.note(reason.event("miss", search.tag, search.key.digest if search.key else ""))
            what = f"{search.tag}: {self.job.frame} would have to be compiled"
            self.job.error = CacheMissError(f"{what}, and MAGICACHE_ON_MISS is error: {reason.text}")
            raise self.job.error
        graph.compiled = True

    def _load(self, graph: Graph, key: Key, guards: ShapeGuards, inputs: list[Any]) -> Callable[..., Any] | None:
        for variant in self.store.variants(key.digest):
            with faults_caught(self.store, variant, self.job.search.tag):
                details = variant.details
                if details["host"] not in ({}, machine.traits("cpu")):
                    continue
                if guards.hold(details["guards"]) and shared_storage(inputs, details["mutated"]) == details["storage"]:
                    loaded = load_graph(self.store, self.settings, variant)
                    guards.install(details["guards"])
                    tier = self.store.used(variant)
                    saved, tag = variant.compile_seconds, self.job.search.tag
                    self.store.note(Event("graph_hit", tag, "", "", variant.key, variant.id, tier, saved))
                    graph.variant = variant
                    return loaded
        return None

    def _save(self, graph: Graph, key: Key, lowered: Lowered, guards: ShapeGuards, inputs: Any, seconds: float) -> None:
        artifact = artifact_of(lowered, self.backend, len(inputs))
        if Secrets(self.job.trace).are_in(artifact.contents.values()):
            raise Unportable("it holds a value of the environment or a long key, which may be a secret")
        if graph.uses and (changed := graph.uses.changed_code()):
            raise Unportable(f"{changed}, or something that it reads, changed while it was compiled")
        is_on_host = artifact.computes_on_host or not (graph.uses and graph.uses.devices)
        conditions = {
            "host": machine.traits("cpu") if is_on_host else {},
            "guards": guards.expression(),
            "mutated": artifact.mutated,
            "storage": shared_storage(inputs, artifact.mutated),
        }
        roles, graph.blobs = by_id(artifact.contents)
        details = {**conditions, "path": artifact.path, "indirect": artifact.indirect, "ops": dispatched_operators()}
        graph.variant = self.job.variant(key, digest(conditions), "graph", roles, seconds, details=details)
        if self.job.search.audited:
            return
        if guards.are_expressible():
            self.store.publish(graph.variant, graph.blobs)
        for output, tuners in artifact.untuned:
            save_when_tuned(output, tuners, self.store, graph.variant)
