"""Load one graph from the store, or compile it and put it there.

Note [Two keys of a graph]
A graph is looked for as Dynamo traced it, and again once AOTAutograd has turned it into ATen ops:

    x.relu()  and  F.relu(x)    # two graphs of Dynamo's, and one in ATen: Inductor runs once

The second key is left out where the program's own code may run after that point, as a custom pass does.
"""

from __future__ import annotations

import contextlib
import functools
import json
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from magicache.artifacts.faults import faults_caught, may_pass
from magicache.artifacts.records import kernel_role
from magicache.capture.graph import Graph
from magicache.capture.graph.artifact import Artifact, artifact_of
from magicache.capture.graph.buckets import lower_in_buckets
from magicache.capture.graph.cpp_kernels import Built
from magicache.capture.graph.identity import held_tensors, identify, identify_aten
from magicache.capture.graph.lowering import IN_BACKWARD, Lowered, lower, lower_plainly
from magicache.capture.graph.premises import require_answers, require_graph, require_torch
from magicache.capture.graph.shape_guards import ShapeGuards
from magicache.capture.graph.triton_kernels import save_when_tuned
from magicache.capture.trace.secrets import Secrets
from magicache.capture.untraced.reads import Reads, named_roots
from magicache.capture.untraced.uses import Uses
from magicache.errors import Unportable, log, raise_if_fatal
from magicache.explain.reasons import Code
from magicache.fingerprint.values import digest
from magicache.keys.factors import Key
from magicache.premises import kinds
from magicache.premises.check import Checks, check
from magicache.premises.scope import Roots
from magicache.replay.graph.load import load_graph
from magicache.runtime.job import Job, LoweringFailure
from magicache.runtime.shared_kernels import SharedKernels
from magicache.runtime.unstorable import Stale, avoiding
from magicache.runtime.why import why_missed
from magicache.state import distributed
from magicache.store import Event, Store, Variant, by_id
from magicache.store.records import Details, Table
from magicache.torch_compat import private
from magicache.torch_compat.compiler import dynamo, inductor
from magicache.torch_compat.protocols import Backend


class Provider:
    """Loads or compiles the graphs of one job."""

    def __init__(self, backend: Backend, store: Store, job: Job) -> None:
        self.backend, self.store, self.job = backend, store, job
        self.may_use_inductor = backend.builtin not in ("eager", "aot_eager")
        self.freezes = backend.builtin == "inductor" and self.setting("freezing") and not torch.is_grad_enabled()
        self.unfinished: list[_Request] = []  # compiled, but their C++ kernels may not be built, nor they stored
        self.cpp_sources: set[str] = set()  # digests of the kernels of the graphs that it has compiled
        self._is_building_together = False

    @functools.cached_property
    def secrets(self) -> Secrets:
        return Secrets(self.job.trace)

    def setting(self, name: str) -> Any:
        """Return one of Inductor's settings, as the backend will set it."""
        overrides = getattr(self.backend, "config", {})
        configured = functools.reduce(getattr, name.split("."), inductor.config)
        return overrides.get(name, configured)

    def identify(self, graph: Graph, module: fx.GraphModule) -> None:
        """Give `graph` its key, and its refusal if it cannot be stored."""
        search, graph.held = self.job.search, list(held_tensors(module).values())
        if search.key is None:
            return
        # What could not be stored before is left to torch's caches, which a compile for the store does not use.
        if self.job.unstorable:
            graph.refusal, graph.was_tried = self.job.unstorable.details.refusal, True
        if failure := self.job.earlier_failure:
            graph.refusal, graph.was_tried = failure
        if problems := self.job.watch.trace.problems:
            graph.refusal, graph.was_tried = problems[0], True
        if self.freezes and self.setting("freezing_discard_parameters"):
            graph.refusal = "freezing_discard_parameters has the compile erase the model's weights"
        try:
            with private.DisableTorchFunction():
                graph.uses = identify(module, self.freezes)
            graph.key = search.key.for_graph(graph.uses.digest)
        except Exception as error:
            raise_if_fatal(error)
            log.debug("no graph key", exc_info=True)
            graph.refusal = str(error) if isinstance(error, Unportable) else f"its graph has no fingerprint ({error!r})"

    def provide(self, graph: Graph, module: fx.GraphModule, inputs: list[Any], buckets: int | None = None) -> None:
        """Make a graph that has been identified ready to run."""
        request = _Request(self, graph, module, inputs)
        with self.building_together():
            if not (graph.key and not graph.refusal and self.job.may_reuse and request.load(graph.key)):
                request.compile(buckets)
                self.unfinished.append(request)
        self.job.count("graphs", is_reused=not graph.compiled)

    @contextlib.contextmanager
    def building_together(self) -> Iterator[None]:
        """Wait for the C++ kernels of the graphs that the block provides, and store those graphs, only at its end.

        Until then a graph's variant lacks its kernels. See Note [Building while Python goes on].
        """
        if self._is_building_together:
            yield
            return
        self._is_building_together = True
        try:
            yield
        except Exception:
            with contextlib.suppress(Exception):
                self.finish()  # so that the next attempt finds the graphs that did compile
            raise
        else:
            self.finish()
        finally:
            self._is_building_together = False
            self.unfinished.clear()

    def finish(self) -> None:
        """Wait for the kernels of the graphs that have been compiled, and store those graphs."""
        while self.unfinished:
            self.unfinished.pop(0).finish()

    def may_go_on_during_builds(self) -> bool:
        """Say whether Inductor need not wait for the C++ compiler. A custom backend or a tuner may time the kernels."""
        return self.backend.builtin == "inductor" and not any(map(self.setting, ("max_autotune", "max_autotune_gemm")))

    @contextlib.contextmanager
    def storing(self, graph: Graph, or_else: str) -> Iterator[None]:
        """Turn what goes wrong in the block into the graph's refusal. `or_else` starts the message of an Unportable."""
        with faults_caught(self.store, None, self.job.search.tag) as faults:
            try:
                yield
            except Unportable as error:
                graph.refusal = f"{or_else}: {error}"
        if faults:
            graph.refusal, graph.is_fault = faults[0].text, True


class _Unstored(NamedTuple):
    """A compiled graph of which all is written but the C++ kernels."""

    variant: Variant
    cpp_kernels: Built
    artifact: Artifact
    may_be_stored: bool
    premises_in_aten: Table | None  # if it is also stored under that form


class _Request:
    """The load or the compile of one graph."""

    def __init__(self, provider: Provider, graph: Graph, module: fx.GraphModule, inputs: list[Any]) -> None:
        self.provider, self.store, self.job, self.backend = provider, provider.store, provider.job, provider.backend
        self.graph, self.module, self.inputs, self.all_inputs = graph, module, inputs, [*graph.held, *inputs]
        self.parts = graph.uses.parts if graph.uses else []
        self.sources = graph.uses.sources if graph.uses else []
        self.texts = graph.uses.texts if graph.uses else set()
        self.guards = ShapeGuards(module, inputs)
        self.kernels = SharedKernels(self.store, self.job, provider.may_go_on_during_builds(), provider.cpp_sources)
        self.is_for_store = bool(graph.key and not graph.refusal)
        self.unstored: _Unstored | None = None
        self.aten_key: Key | None = None
        self.asked_from = self.asked_in_aten_from = 0  # marks among the questions about the rank
        self.code = ""  # of the lowered graph, as its summary has it

    def load(self, key: Key) -> bool:
        """Load the first variant under this key whose shape guards and premises hold. Say whether there was one."""
        graph, tag = self.graph, self.job.search.tag
        if any(key in (earlier.graph.key, earlier.aten_key) for earlier in self.provider.unfinished):
            self.provider.finish()
        roots = Roots(named_roots(self.parts) | {"inputs": self.all_inputs})
        for variant in self.store.variants(key.digest):
            with faults_caught(self.store, variant, tag):
                if not self.guards.hold(variant.details.guards):
                    continue
                premises = Table(**json.loads(self.store.read(variant, "graph premises")))
                result = check(Checks.of(premises, []), roots, key.user_callables, self.texts)
                if result.difference:
                    continue
                with result.texts:
                    loaded, held = load_graph(self.store, self.store.settings, variant), graph.held
                self.guards.install(variant.details.guards)
                tier = self.store.used(variant)
                self.store.note(Event("graph_hit", tag, "", "", variant.key, variant.id, tier, variant.compile_seconds))
                graph.variant, graph.premises, graph.texts = variant, premises, result.texts.seen
                graph.roots = roots.f_locals | {"inputs": self.sources}
                graph.run = lambda *values: loaded(*held, *values)  # noqa: B023
                return True
        return False

    def compile(self, buckets: int | None) -> None:
        """Lower the graph and store it if that is possible.

        `buckets` is DDP's bucket size, if the graph is to be cut.
        """
        graph, search, key, watch = self.graph, self.job.search, self.graph.key, self.job.watch
        started = time.perf_counter()
        key_digest = key.digest if key else ""
        tag = key_digest or (search.key.for_graph("").digest if search.key else uuid.uuid4().hex)
        if self.provider.may_use_inductor and not (self.job.unstorable and watch.has_roots):
            watch.import_inductor()
        stale = Stale.of(watch, bool(key), bool(self.parts))
        graph.about_torchs_caches = stale.value
        if self.is_for_store:
            shortcut = self._load_by_aten if self._has_aten_key() and not buckets else None
            lower_one = functools.partial(lower, self.backend, self.provider.freezes, self.kernels.supplying, shortcut)
        else:
            if distributed.has_ranks() and (graph.uses is None or graph.uses.knows_ranks):
                tag = digest(tag, distributed.all_groups())  # torch's caches do not know what depends on the rank
            tag, caches_off = avoiding(stale, tag, is_custom_backend=not self.backend.builtin)
            lower_one = functools.partial(lower_plainly, self.backend, caches_off)
        request = weakref.proxy(self)  # the compiled code keeps its compilers, and must not keep the inputs by them
        lower_one = functools.partial(lower_one, tag=tag, starting=lambda: request._starting())
        needs_premises = graph.was_tried or not graph.refusal
        self.asked_from = self.job.rank_reads.mark()
        with self._noting_failure(), watch.record_separately(self.parts, self.all_inputs, needs_premises) as uses:
            arguments = (self.module, self.inputs)
            lowered = lower_in_buckets(buckets, lower_one, *arguments) if buckets else lower_one(*arguments)
        seconds, reads = time.perf_counter() - started, uses.reads
        self.code = "\n".join(row["code"] for row in lowered.forward + lowered.backward if "'" in row["code"])
        reads.supplied = self.texts
        reads.texts.seen.update(self.texts, graph.texts)
        if lowered.run is not None:
            is_backends_own = lowered.entries and not lowered.entry  # Dynamo would put another in place of a module
            graph.run = (lambda *values: lowered.run(*values)) if is_backends_own else lowered.run
            if not search.audited:
                self.store.note(Event("graph_miss", search.tag, graph.refusal, key=key_digest, seconds=seconds))
        if key and not graph.refusal:
            with self._storing():
                if graph.variant and graph.premises:
                    self._save_again(key, graph.variant, graph.premises, reads)
                else:
                    self._save(key, lowered, uses, seconds)
        if graph.uses:
            graph.texts = reads.texts.seen
            graph.premises, graph.roots = reads.table(), reads.roots.f_locals | {"inputs": self.sources}

    def finish(self) -> None:
        """Wait for the graph's C++ kernels, and store it with them."""
        started = time.perf_counter()
        with self.job.watch.paused():
            with self._noting_failure():
                self.kernels.wait()
            if self.unstored:
                with self._storing():
                    self._publish(self.unstored, time.perf_counter() - started)

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        with self.provider.storing(self.graph, "its graph cannot be stored"):
            yield
        self.graph.was_tried = bool(self.graph.refusal) and not self.graph.is_fault

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """Tell the job whether an error of the backend may come from what we added to the compile."""
        try:
            yield
        except dynamo.RestartAnalysis:
            raise
        except Exception as error:
            if not self.is_for_store:
                self.job.has_torchs_error = True
            else:
                is_in_backward = IN_BACKWARD in getattr(error, "__notes__", ())
                what = "its backward does not compile" if is_in_backward else "it does not compile in a form to store"
                cause = getattr(error, "inner_exception", error)
                will_recur = (is_in_backward or not self.backend.builtin) and not may_pass(cause)
                self.job.lowering_failure = LoweringFailure(f"{what} ({type(cause).__name__})", will_recur)
            raise

    def _starting(self) -> None:
        search, refusal = self.job.search, self.graph.refusal
        if not (search.policy.may_compile or search.audited):
            reason = Code.TEXT("bypass", why=refusal) if refusal else why_missed(search, self.store, has_traced=True)
            self.job.refuse(reason, "compiled", self.store)
        self.graph.compiled = True

    def _has_aten_key(self) -> bool:
        """Say whether the graph is also looked for under its form in ATen. See Note [Two keys of a graph]."""
        is_plain = self.backend.builtin == "inductor" and not self.provider.freezes
        return is_plain and not (self.job.watch.has_roots or named_roots(self.parts))

    def _load_by_aten(self, aten: fx.GraphModule, around: object) -> bool:
        key, uses = self.job.search.key, self.graph.uses
        self.asked_in_aten_from = self.job.rank_reads.mark()
        with self.job.watch.paused():
            try:
                with private.DisableTorchFunction():
                    self.aten_key = key.for_graph(identify_aten(aten, around, uses)) if key and uses else None
            except Exception as error:
                raise_if_fatal(error)
                log.debug("no key for the graph in ATen", exc_info=True)
            return bool(self.aten_key and self.job.may_reuse and self.load(self.aten_key))

    def _checked(self, reads: Reads, require: Callable[[], object], contents: dict[str, bytes]) -> dict[str, bytes]:
        """Return `contents` with the graph's premises added. Raise Unportable if the graph cannot be stored."""
        reads.check_unchanged()
        if reads.problems:
            raise Unportable(reads.problems[0])
        reads.roots.f_locals["inputs"] = self.all_inputs
        require()
        require_answers(reads, self.job.rank_reads.since(self.asked_from))
        require_torch(reads, self.provider.may_use_inductor)
        contents = contents | {"graph premises": reads.table().to_json()}
        blobs = (blob for role, blob in contents.items() if not role.startswith(kernel_role("")))
        if self.provider.secrets.are_in(blobs, self._secrets_read_by(reads)):
            raise Unportable("it holds a string which may be a secret")
        return contents

    def _secrets_read_by(self, reads: Reads) -> set[str]:
        """Return the strings that untraced code read while this graph was compiled, and that may have got into it."""
        in_graph = {text for text in reads.texts.seen - self.texts if type(text) is str and repr(text) in self.code}
        candidates = reads.secrets() | {text for text in in_graph if not reads.public.has(text)}
        return {text for text in candidates if not self.provider.secrets.public.has(text)}

    def _save(self, key: Key, lowered: Lowered, uses: Uses, seconds: float) -> None:
        graph, reads = self.graph, uses.reads
        secrets = {*filter(self.provider.secrets.may_be_one, self.texts), *self._secrets_read_by(reads)}
        artifact = artifact_of(lowered, self.backend, len(self.all_inputs), uses, secrets)
        self.kernels.count(lowered.cpp_kernels, artifact)
        devices = graph.uses.devices if graph.uses else []
        require = functools.partial(require_graph, reads, lowered, artifact, devices)
        roles, graph.blobs = by_id(self._checked(reads, require, artifact.contents | self.kernels.passed))
        indirect = [artifact.indirect] if artifact.indirect else []
        details = Details(paths=[artifact.path], indirect=indirect, live=self._is_live(reads))
        variant = graph.variant = self._variant(key, roles, seconds, details)
        may_be_stored = self._may_be_stored()
        in_aten = self._premises_in_aten(reads) if self.aten_key and may_be_stored and not reads.kept else None
        self.unstored = _Unstored(variant, lowered.cpp_kernels, artifact, may_be_stored, in_aten)

    def _premises_in_aten(self, reads: Reads) -> Table:
        """Return the premises of the graph in ATen. That form has all that was taken from the rank on the way to it."""
        table = reads.table()
        asked = [list(question) for question in self.job.rank_reads.since(self.asked_in_aten_from)]
        premises = [premise for premise in table.premises if premise[1] != kinds.RANK or premise[2] in asked]
        return table.replace(premises=premises)

    def _publish(self, unstored: _Unstored, waited: float) -> None:
        """Add the C++ kernels to the graph's variant, and store it, its form in ATen and each new kernel."""
        graph, variant = self.graph, unstored.variant
        graph.variant = None  # unless all binaries can be read
        roles, blobs = by_id({kernel_role(source): kernel.binary() for source, kernel in unstored.cpp_kernels.items()})
        variant = variant.replace(blobs=variant.blobs | roles, compile_seconds=variant.compile_seconds + waited)
        graph.variant, graph.blobs = variant, graph.blobs | blobs
        if unstored.may_be_stored:
            self.store.publish(variant, graph.blobs)
        if self.aten_key and unstored.premises_in_aten:
            self._publish_in_aten(self.aten_key, variant, unstored.premises_in_aten)
        if not self.job.search.audited:
            self.kernels.publish(variant, unstored.cpp_kernels, unstored.artifact)
            for output, tuners in unstored.artifact.untuned:
                save_when_tuned(output, tuners, self.store, variant)

    def _publish_in_aten(self, key: Key, variant: Variant, premises: Table) -> None:
        roles, blobs = by_id({"graph premises": premises.to_json()})
        details = variant.details.replace(graphs=[variant.key])
        name = digest(roles["graph premises"], details.guards)
        twin = variant.replace(key=key.digest, id=name, blobs=variant.blobs | roles, details=details)
        self.store.publish(twin, self.graph.blobs | blobs)

    def _save_again(self, key: Key, found: Variant, premises: Table, reads: Reads) -> None:
        """Store a graph found by its ATen form under Dynamo's key too, with what this trace read on the way."""
        roles, self.graph.blobs = by_id(self._checked(reads, lambda: reads.adopt(premises, "L[{!r}]".format), {}))
        details = found.details.replace(stored=None, live=self._is_live(reads))
        variant = self.graph.variant = self._variant(key, found.blobs | roles, found.compile_seconds, details)
        if self._may_be_stored():
            self.store.publish(variant, self.graph.blobs)

    def _is_live(self, reads: Reads) -> bool:
        return bool(reads.kept or named_roots(self.parts))

    def _may_be_stored(self) -> bool:
        return self.guards.are_expressible() and not self.job.search.audited

    def _variant(self, key: Key, roles: dict[str, str], seconds: float, details: Details) -> Variant:
        others = [self.aten_key.digest] if self.aten_key else []
        details = details.replace(guards=self.guards.expression(), graphs=others)
        name = digest(roles["graph premises"], details.guards)
        return self.job.variant(key, name, "graph", roles, seconds, details=details)
