"""The backend that Dynamo calls: a graph comes from the store, or is compiled and put there."""

import functools
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from magicache import report
from magicache.capture.artifact import artifact_of
from magicache.capture.buckets import bucket_bytes, lower_in_buckets
from magicache.capture.graph_identity import Reliance, held_tensors, identify
from magicache.capture.lowering import Lowered, lower, torch_backend
from magicache.capture.observe import Trace
from magicache.capture.secrets import Secrets
from magicache.capture.shape_guards import ShapeGuards
from magicache.capture.triton_kernels import save_when_tuned
from magicache.config import Settings
from magicache.errors import CacheMissError, Unportable, is_fatal
from magicache.faults import faults_caught
from magicache.keys import machine
from magicache.keys.factors import Key
from magicache.keys.patches import dispatched_operators
from magicache.keys.values import digest
from magicache.options import STORED_BACKENDS, Options
from magicache.premises.explain import Reason
from magicache.premises.kinds import shared_storage
from magicache.replay.graphs import load_graph
from magicache.store import Event, Store, Variant
from magicache.store import digest as blob_digest


@dataclass
class Graph:
    run: Any = None
    reliance: Reliance | None = None
    held: int = 0
    variant: Variant | None = None
    blobs: dict[str, bytes] = field(default_factory=dict)  # by digest; empty if they came from the store
    compiled: bool = False
    refusal: str = ""  # why it cannot be stored


@dataclass
class Job:
    """What the backend is told about one frame, and what it did for it."""

    key: Key | None
    tag: str
    frame: str
    reason: Callable[[], Reason]
    bucket_bytes: int | None = field(default_factory=bucket_bytes)
    is_audit: bool = False  # compile afresh and store nothing, for a comparison
    trace: Trace = field(default_factory=Trace)
    graphs: list[Graph] = field(default_factory=list)
    error: BaseException | None = None  # that must reach the user even if Dynamo is told to suppress errors


class CachingBackend:
    def __init__(self, options: Options, settings: Settings, store: Store) -> None:
        self.options, self.settings, self.store = options, settings, store
        self.backend = torch_backend(options)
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
        key = self._key(graph, module)
        guards = ShapeGuards(module, inputs)
        may_load = not graph.refusal and self.settings.mode != "refresh" and not self.job.is_audit
        if key and may_load and (loaded := self._load(graph, key, guards, [*held, *inputs])):
            return lambda *values: loaded(*held, *values)
        started = time.perf_counter()
        name = self.__name__ if key and not graph.refusal else ""
        tag = key.digest if key else uuid.uuid4().hex
        lower_one = functools.partial(lower, self.backend, name, tag=tag, starting=lambda: self._starting(graph))
        buckets = self.job.bucket_bytes
        lowered = lower_in_buckets(buckets, lower_one, module, inputs) if buckets else lower_one(module, inputs)
        seconds = time.perf_counter() - started
        if not self.job.is_audit:
            self.store.note(
                Event("graph_miss", self.job.tag, graph.refusal, key=key.digest if key else "", seconds=seconds)
            )
        if key and not graph.refusal:
            with faults_caught(self.store, None, self.job.tag) as faults:
                try:
                    self._save(graph, key, lowered, guards, [*held, *inputs], seconds)
                except Unportable as error:
                    graph.refusal = f"its graph cannot be stored: {error}"
            graph.refusal = faults[0].text if faults else graph.refusal
        return lowered.run

    def _key(self, graph: Graph, module: fx.GraphModule) -> Key | None:
        if self.job.key is None:
            return None
        graph.refusal = self._refusal()
        try:
            with torch._C.DisableTorchFunction():
                graph.reliance = identify(module)
        except Exception as error:
            if is_fatal(error):
                raise
            report.log.debug("no graph key", exc_info=True)
            graph.refusal = str(error) if isinstance(error, Unportable) else f"its graph has no fingerprint ({error!r})"
            return None
        return self.job.key.for_graph(graph.reliance.digest)

    def _refusal(self) -> str:
        if self.options.backend not in STORED_BACKENDS:
            return f"only graphs of the backends {', '.join(STORED_BACKENDS)} can be stored"
        if self.__name__ == "inductor" and self.backend.config.get("freezing", torch._inductor.config.freezing):
            return "Inductor's freezing puts the weights into the code"
        return ""

    def _starting(self, graph: Graph) -> None:
        if self.settings.on_miss == "error" and not self.job.is_audit:
            reason = Reason("bypass", graph.refusal) if graph.refusal else self.job.reason()
            why, key = reason.text, self.job.key.digest if self.job.key else ""
            self.store.note(Event("miss", self.job.tag, why, reason.cause, key))
            self.job.error = CacheMissError(
                f"{self.job.tag}: {self.job.frame} would have to be compiled, and MAGICACHE_ON_MISS is error: {why}"
            )
            raise self.job.error
        graph.compiled = True

    def _load(self, graph: Graph, key: Key, guards: ShapeGuards, inputs: list[Any]) -> Callable[..., Any] | None:
        for variant in self.store.variants(key.digest):
            with faults_caught(self.store, variant, self.job.tag):
                details = variant.details
                if details["host"] not in ({}, machine.traits("cpu")):
                    continue
                if guards.hold(details["guards"]) and shared_storage(inputs, details["mutated"]) == details["storage"]:
                    loaded = load_graph(self.store, self.settings, variant)
                    guards.install(details["guards"])
                    tier = self.store.used(variant)
                    saved = variant.compile_seconds
                    self.store.note(Event("graph_hit", self.job.tag, "", "", variant.key, variant.id, tier, saved))
                    graph.variant = variant
                    return loaded
        return None

    def _save(
        self,
        graph: Graph,
        key: Key,
        lowered: Lowered,
        guards: ShapeGuards,
        inputs: list[Any],
        seconds: float,
    ) -> None:
        artifact = artifact_of(lowered, self.backend, len(inputs))
        if Secrets(self.job.trace).are_in(artifact.contents.values()):
            raise Unportable("it holds a value of the environment or a long key, which may be a secret")
        if graph.reliance and (changed := graph.reliance.changed_code()):
            raise Unportable(f"{changed}, or something that it reads, changed while it was compiled")
        digests = {role: blob_digest(content) for role, content in artifact.contents.items()}
        is_on_host = artifact.computes_on_host or not (graph.reliance and graph.reliance.devices)
        conditions = {
            "host": machine.traits("cpu") if is_on_host else {},
            "guards": guards.expression(),
            "mutated": artifact.mutated,
            "storage": shared_storage(inputs, artifact.mutated),
        }
        graph.blobs = {digests[role]: content for role, content in artifact.contents.items()}
        graph.variant = Variant(
            key=key.digest,
            id=digest(conditions),
            kind="graph",
            tag=self.job.tag,
            frame=self.job.frame,
            created=time.time(),
            blobs=digests,
            compile_seconds=seconds,
            details={**conditions, "path": artifact.path, "indirect": artifact.indirect, "ops": dispatched_operators()},
        )
        if self.job.is_audit:
            return
        if guards.are_expressible():
            self.store.publish(graph.variant, graph.blobs)
        for output, tuners in artifact.untuned:
            save_when_tuned(output, tuners, self.store, graph.variant)
