"""Hand a frame to Dynamo, and store what comes of it."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.convert_frame import always_optimize_code_objects, compile_lock

from magicache import frame_hook, report
from magicache.capture import audit, shapes
from magicache.capture.graphs import CachingBackend, Job
from magicache.capture.observe import Trace, observing
from magicache.capture.record import Record, frame_record, skip_record
from magicache.config import Settings
from magicache.errors import CacheMissError
from magicache.faults import faults_caught
from magicache.keys import compiler_config, pass_state
from magicache.keys.factors import frame_name
from magicache.keys.values import digest
from magicache.lookup import Lookup
from magicache.options import Options
from magicache.premises.binding import Recheck
from magicache.premises.explain import Reason
from magicache.store import Event, Store, Variant
from magicache.store import digest as blob_digest

# Guards that Dynamo leaves out to save time. With them, a cold process notices what a warm one does.
_FULL_GUARDS = {
    "skip_nnmodule_hook_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "_unsafe_skip_fsdp_module_guards": False,
    "guard_nn_modules": True,
}


class FrameCompiler:
    def __init__(self, options: Options, settings: Settings, store: Store, aot: bool) -> None:
        self.options, self.settings, self.store, self.aot = options, settings, store, aot
        self.backend = CachingBackend(options, settings, store)
        self.dynamo = torch._dynamo.optimize(self.backend, nopython=options.fullgraph, dynamic=options.dynamic)

    def compile(
        self,
        frame: Any,
        cache_entry: Any,
        frame_state: Any,
        lookup: Lookup | None,
        refusal: str,
        call: frame_hook.Call,
    ) -> Any:
        """Without a `lookup` the store is left alone, and `refusal` says why."""
        if not hasattr(self.dynamo, "callback"):  # TORCHDYNAMO_DISABLE
            return frame_hook.skip()
        if id(frame.f_code) in frame_hook.entry_codes:  # compiled even if no tensor is in sight
            always_optimize_code_objects[frame.f_code] = True
        reason = functools.cache(lambda: lookup.reason(frame) if lookup else Reason("bypass", refusal))
        job = Job(lookup.key if lookup else None, call.tag, frame_name(frame), reason)
        audited = lookup.audited if lookup else None
        job.is_audit = audited is not None
        with compile_lock, shapes.marked_dynamic(call.dynamic_dims()):
            started = time.perf_counter()
            if lookup is not None:
                self._recall_shapes(frame, lookup)
            with self._compiling(job), observing(frame.f_code) as trace:
                job.trace = trace
                answer = self.dynamo.callback(frame, cache_entry, frame_state)
            if job.error is not None:
                raise job.error
            seconds = time.perf_counter() - started
            if lookup is not None and audited is not None:
                with faults_caught(self.store, audited, job.tag):
                    self._audit(audited, frame, trace, answer, job)
            elif lookup is not None:
                with faults_caught(self.store, None, job.tag):
                    if recheck := self._conclude(frame, trace, answer, lookup, job, seconds):
                        # It is quicker than Dynamo's full guards, and makes this process choose as a warm one will.
                        guarded = answer.guarded_code
                        answer = frame_hook.run_instead(frame, guarded.code, recheck, guarded)
            elif answer.guarded_code is not None:
                self._note_fallback(job, refusal, "is compiled at each start")
                self.store.note(Event("miss", job.tag, refusal, "bypass", seconds=seconds))
        return answer

    @contextlib.contextmanager
    def _compiling(self, job: Job) -> Iterator[None]:
        outer, self.backend.job = getattr(self.backend, "job", None), job
        with contextlib.ExitStack() as stack:
            for enter in self.dynamo.enter_exit_hooks:
                stack.callback(enter())
            stack.enter_context(torch._dynamo.config.patch(_FULL_GUARDS))
            if job.bucket_bytes:  # the backend cuts the graph itself
                stack.enter_context(torch._dynamo.config.patch(optimize_ddp=False))
            if job.key is not None:
                stack.enter_context(
                    pass_state.changes_discounted(lambda: compiler_config.overrides(self.options.options))
                )
            try:
                yield
            except Exception:
                if isinstance(job.error, CacheMissError):  # which Dynamo has wrapped as a failure of the backend
                    raise job.error from None
                raise
            finally:
                self.backend.job = outer  # type: ignore[assignment]

    def _recall_shapes(self, frame: Any, lookup: Lookup) -> None:
        """Trace as the variant that holds was traced, or else as a process would that had seen the others."""
        if self.settings.mode != "refresh":
            holding = [lookup.audited] if lookup.audited else lookup.holding[:1]
            for variant in holding or [variant for variant, check in lookup.others if check.only_shapes]:
                if "history" in variant.blobs:
                    with faults_caught(self.store, variant, lookup.tag):
                        shapes.recall(frame, self.store.read(variant, "history"))

    def _audit(self, variant: Variant, frame: Any, trace: Trace, answer: Any, job: Job) -> None:
        """Either way, what runs is the fresh result."""
        found = "a fresh trace leaves the frame to Python"
        if answer.guarded_code is not None:
            record = frame_record(frame, trace, answer, job.graphs, aot=True)
            found = audit.difference(self.store, variant, record, job.graphs, frame)
        if not found:
            message = f"{job.frame} is as a fresh compile makes it"
            report.log.info("%s: audit: %s", job.tag, message)
            self.store.note(Event("hit", job.tag, message, "", variant.key, variant.id, self.store.used(variant)))
            return
        message = f"audit: stored variant {variant.public_id[:8]} of {job.frame} is stale, and was removed: {found}"
        report.log.error("%s: %s", job.tag, message)
        self.store.note(Event("error", job.tag, message, "audit", variant.key, variant.id))
        for graph in self.store.variants(variant.details["graphs"][0]) if variant.details["graphs"] else ():
            if graph.blobs["graph"] == variant.blobs["graph"]:
                self.store.discard(graph)
        self.store.discard(variant)
        if self.settings.on_miss == "error":
            raise CacheMissError(f"{job.tag}: {message}")

    def _conclude(
        self, frame: Any, trace: Trace, answer: Any, lookup: Lookup, job: Job, seconds: float
    ) -> Recheck | None:
        """Store the frame, and give its bound premises if it was stored whole."""
        if answer.guarded_code is None:
            if self.aot and (skipped := skip_record(frame, trace, answer)):
                self._publish(skipped, lookup, job, "", seconds)
            return None
        compiled = any(graph.compiled for graph in job.graphs)
        refusal = next((graph.refusal for graph in job.graphs if graph.refusal), "")
        if refusal:
            self._note_fallback(job, refusal, "is compiled at each start")
        if lookup.holding and not compiled and not self.aot:
            self.store.used(lookup.holding[0])
            return None
        record = frame_record(frame, trace, answer, job.graphs, self.aot)
        record.fallback = refusal or record.fallback
        if record.fallback and not refusal:
            self._note_fallback(job, record.fallback, "is traced at each start (JIT)")
        if lookup.holding and not compiled and record.kind == "jit" and lookup.holding[0].fallback == record.fallback:
            self.store.used(lookup.holding[0])
            return None
        reason = self._reason(lookup, job, refusal, compiled)
        variant = self._publish(record, lookup, job, reason.text, seconds)
        verb = "compiled" if compiled else "traced"
        report.log.info("%s: %s %s in %.1f s: %s", variant.tag, verb, job.frame, seconds, reason.text)
        self.store.note(Event("miss", variant.tag, reason.text, reason.cause, variant.key, variant.id, seconds=seconds))
        return record.recheck

    def _reason(self, lookup: Lookup, job: Job, refusal: str, compiled: bool) -> Reason:
        if self.settings.mode == "refresh":
            return Reason("refresh", "MAGICACHE_MODE is refresh")
        if lookup.holding and refusal:
            return Reason("bypass", refusal)
        if lookup.holding and not compiled and not lookup.fault:
            return Reason("new", "only its graph was stored, not the whole frame")
        return job.reason()

    def _publish(self, record: Record, lookup: Lookup, job: Job, reason: str, seconds: float) -> Variant:
        digests = {role: blob_digest(content) for role, content in record.contents.items()}
        blobs = {digests[role]: content for role, content in record.contents.items()}
        for graph in job.graphs[:1] if record.kind != "skip" else ():
            if graph.variant:
                digests |= graph.variant.blobs
                blobs |= graph.blobs
                seconds += 0 if graph.compiled else graph.variant.compile_seconds
        variant = Variant(
            key=lookup.key.digest,
            id=digest(record.kind, digests["premises"]),
            kind=record.kind,
            tag=job.tag,
            frame=job.frame,
            created=time.time(),
            factors=lookup.key.factors,
            blobs=digests,
            reason=reason,
            fallback=record.fallback,
            compile_seconds=seconds,
            details=record.details,
        )
        if self.store.publish(variant, blobs):
            for old in lookup.holding:
                if old.id != variant.id and (old.kind == "jit" or self.settings.mode == "refresh"):
                    self.store.discard(old)
        return variant

    def _note_fallback(self, job: Job, why: str, outcome: str) -> None:
        report.warn_once(f"{job.tag}: {job.frame} {outcome}: {why}", topic=f"{job.tag}: {why}")
        self.store.note(Event("fallback", job.tag, f"{job.frame} {outcome}: {why}", "unstorable"))
