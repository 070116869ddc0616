"""Let Dynamo compile a frame that was not loaded, make its record, and publish that."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from magicache.artifacts.faults import faults_caught
from magicache.capture.trace import shapes, stances
from magicache.capture.trace.record import FrameRecord, frame_record, limit_record, skip_record
from magicache.capture.untraced import baseline
from magicache.config import Options, Settings
from magicache.cpython.undo import collector_slowed
from magicache.errors import log, warn_once
from magicache.explain.advice import about_blocks
from magicache.explain.reasons import Code, Reason
from magicache.fingerprint.values import digest
from magicache.keys import cpu
from magicache.keys.factors import Key
from magicache.runtime import bound, cpu_tests, peers
from magicache.runtime.attempts import Attempts
from magicache.runtime.audit import audit
from magicache.runtime.job import Job
from magicache.runtime.limit import key_beside, note_past_limit
from magicache.runtime.search import Search
from magicache.runtime.why import in_words, why_it_never_hits, why_missed
from magicache.store import Event, Store, Variant, by_id, runs
from magicache.torch_compat import frame_hook
from magicache.torch_compat.compiler import dynamo
from magicache.torch_compat.protocols import DynamosState


class FrameCompiler:
    """Compiles and stores the frames that one dispatcher could not load."""

    def __init__(self, options: Options, settings: Settings, store: Store, bound: bound.Bound) -> None:
        self.store, self.bound = store, bound
        self._is_aot_unset = options.aot is None and not os.environ.get("MAGI_COMPILE_AOT", "").strip()
        self._attempts = Attempts(options, settings, store, bound)
        self._may_use_inductor = options.backend not in ("eager", "aot_eager")
        self._are_new: dict[str, bool] = {}  # by tag

    def compile(
        self, search: Search, dynamos_state: DynamosState, dynamic_dims: Callable[[], Any]
    ) -> frame_hook.Answer:
        if self._attempts.is_dynamo_disabled:
            return frame_hook.skip()
        frame = search.frame
        if id(frame.f_code) in frame_hook.entry_codes:  # compiled even if no tensor is in sight
            dynamo.always_optimize_code_objects[frame.f_code] = True
        if not search.audited and (answer := stances.delayed(frame, dynamos_state, search.policy.may_compile)):
            return answer
        with dynamo.compile_lock, collector_slowed(), shapes.marked_dynamic(dynamic_dims()):
            started = time.perf_counter()
            why = functools.cache(lambda: why_missed(search, self.store).text)
            with frame_hook.telling_dynamo(why), self._head_start(search):
                job, answer = self._attempts.compile(search, dynamos_state)
            seconds = time.perf_counter() - started
            if job.graphs:
                self._are_new[search.tag] = False
            if search.audited is not None:
                with faults_caught(self.store, search.audited, search.tag):
                    audit(self.store, search.audited, job, answer)
            elif search.key is not None:
                with faults_caught(self.store, None, search.tag):
                    if answer.guarded_code is None and frame_hook.limit_of(answer):
                        note_past_limit(search, self.store)
                    if recheck := self._conclude(search.key, job, answer, seconds):
                        # It is quicker than Dynamo's full guards, and makes this process choose as a warm one will.
                        answer = self.bound.run_instead(frame, answer.guarded_code.code, recheck, answer.guarded_code)
                        job.trace.lacks_guards = False
                if job.trace.lacks_guards:  # see Note [Guards of stamped blocks]
                    dynamo.forget_attempt(dynamos_state)
                    tracing = search.replace(policy=search.policy.tracing("it could not be stored whole"))
                    _, answer = self._attempts.compile(tracing, dynamos_state)
            elif answer.guarded_code is not None:
                self._note_fallback(job, Code.COMPILED_EACH_START, search.refusal)
                self.store.note(why_missed(search, self.store).event("miss", search.tag, seconds=seconds))
        if job.trace.started:
            self._note_time(job, time.perf_counter() - started)
        if answer.guarded_code is not None:
            saved = sum(graph.variant.compile_seconds for graph in job.graphs if graph.variant)
            peers.note_ready(job.frame, self.store.settings, saved)
        return answer

    @contextlib.contextmanager
    def _head_start(self, search: Search) -> Iterator[None]:
        """If the model is new to the store, start the processes that Inductor will wait for, to run beside the trace.

        Any other model may find its graph stored, and then needs no compiler.
        """
        with contextlib.ExitStack() as stack:
            if self._may_use_inductor and search.key and search.policy.may_compile and self._is_new(search.tag):
                stack.enter_context(baseline.listing_ahead())
                if not torch.cuda.is_initialized():
                    stack.enter_context(cpu_tests.building_ahead(self.store, cpu.usable(self.store.settings.cpu)))
            yield

    def _is_new(self, tag: str) -> bool:
        """Say whether the store had nothing of a model at its first miss, and no graph of it has been needed since."""
        if tag not in self._are_new:
            self._are_new[tag] = not self.store.catalog(tag)
        return self._are_new[tag]

    def _note_time(self, job: Job, seconds: float) -> None:
        """Record how the seconds of a compile divide into loading graphs, compiling them, and the rest."""
        spent = {"tracing": seconds - sum(job.seconds.values()), **job.seconds}
        self.store.note(Event("trace", job.search.tag, fields={runs.SPENT: spent}))

    def _conclude(self, key: Key, job: Job, answer: frame_hook.Answer, seconds: float) -> frame_hook.Recheck | None:
        """Store the frame. If it was stored whole, return the check of its bound premises."""
        search = job.search
        if answer.guarded_code is None:
            if search.policy.is_aot and (skipped := skip_record(search.frame, job.trace, answer)):
                self._publish(key, job, skipped, "", seconds)
            elif search.policy.is_aot and (passed := limit_record(search.frame, job.trace, answer)):
                self._publish(key_beside(key), job, passed, "", seconds)
            return None
        if search.policy.traced_because:
            self._note_fallback(job, Code.TRACED_EACH_START, search.policy.traced_because)
        compiled = any(graph.compiled for graph in job.graphs)
        refusal = next((graph.refusal for graph in job.graphs if graph.refusal), "")
        if refusal and not any(graph.is_fault for graph in job.graphs):
            about_caches = max(graph.about_torchs_caches for graph in job.graphs)
            self._note_fallback(job, Code.COMPILED_EACH_START, refusal + about_caches)
        if variant := job.unstorable:  # see Note [A graph that cannot be stored]
            reason = self._reason(job, refusal, compiled)
            log.info("%s: compiled %s in %.1f s: %s", search.tag, job.frame, seconds, reason.text)
            self.store.used(variant)
            self.store.note(reason.event("miss", search.tag, variant.key, variant.id, seconds))
            return None
        known = search.matched_but_not_loadable[0] if search.matched_but_not_loadable and not compiled else None
        if known and not search.policy.is_aot:
            if self._is_aot_unset and not refusal:
                how = "with MAGI_COMPILE_AOT=1, later starts load it without tracing (=0 keeps this quiet)"
                warn_once(f"{search.tag}: tracing {job.frame} again took {seconds:.1f} s; {how}", topic="AOT is unset")
            self.store.used(known)
            return None
        asked = job.rank_reads.since()
        record = frame_record(search.frame, job.trace, job.watch, asked, answer, job.graphs, search.policy.is_aot)
        record.fallback = refusal or record.fallback
        if record.fallback and not refusal:
            self._note_fallback(job, Code.TRACED_EACH_START, record.fallback)
        if known and record.kind == "jit" and known.fallback == record.fallback:
            self.store.used(known)
            return None
        reason = self._reason(job, refusal, compiled)
        variant = self._publish(key, job, record, reason.text, seconds)
        self._let_be_removed(job, variant)
        if never := why_it_never_hits(search, variant):
            self._note_fallback(job, Code.NEVER_HITS, never)
        verb = "compiled" if compiled else "traced"
        log.info("%s: %s %s in %.1f s: %s", search.tag, verb, job.frame, seconds, reason.text)
        if hint := about_blocks(job.repeated_blocks, seconds):
            log.info("%s: %s", search.tag, hint)
        self.store.note(reason.event("miss", search.tag, variant.key, variant.id, seconds))
        return record.recheck

    def _reason(self, job: Job, refusal: str, compiled: bool) -> Reason:
        search = job.search
        if not search.policy.may_reuse:
            return Code.REFRESH("refresh")
        if search.matched_but_not_loadable and refusal:
            return Code.TEXT("bypass", why=refusal)
        if search.matched_but_not_loadable and not compiled and not search.fault:
            return Code.ONLY_GRAPH("new")
        graph = next((graph.variant.blobs["graph"] for graph in job.graphs if graph.variant), "")
        return why_missed(search, self.store, has_traced=True, graph=graph)

    def _publish(self, key: Key, job: Job, record: FrameRecord, reason: str, seconds: float) -> Variant:
        roles, blobs = by_id(record.contents)
        graph = job.graphs[0] if job.graphs and record.kind != "skip" else None
        if graph and graph.variant:
            roles |= {role: blob for role, blob in graph.variant.blobs.items() if role != "graph premises"}
            blobs |= graph.blobs
            loaded = (each for each in graph.pieces or [graph] if not each.compiled)
            seconds += sum(each.variant.compile_seconds for each in loaded if each.variant)
        details = record.details.replace(work=job.work, repeated_blocks=job.repeated_blocks, process=self.store.process)
        details = details.replace(graph_break=job.graph_break)
        fields = {"factors": key.factors, "reason": reason, "fallback": record.fallback, "details": details}
        name = job.search.new_id(digest(record.kind, roles["premises"]), record.group, record.details.dynamic)
        variant = job.variant(key, name, record.kind, roles, seconds, **fields)
        if self.store.publish(variant, blobs):
            for old in job.search.matched_but_not_loadable:
                if old.id != variant.id and (old.kind == "jit" or not job.search.policy.may_reuse):
                    self.store.discard(old)
        return variant

    def _let_be_removed(self, job: Job, frame: Variant) -> None:
        """Let the frame be removed if a later compile reads what this one's passes wrote.

        See Note [State of a pass].
        """
        if frame.details.graphs or frame.kind == "aot":
            job.watch.was_stored(functools.cache(functools.partial(self.store.discard_with_graphs, frame)))

    def note_late_hit(self, search: Search, variant: Variant) -> None:
        """Report a variant that holds now, if it did not hold before the compiler was imported."""
        for other, check in search.others:
            if other.id == variant.id and check.difference:
                why = in_words(search, check, {}).text
                self._note_fallback(Job(search), Code.HITS_LATE, why)

    def _note_fallback(self, job: Job, code: Code, why: str) -> None:
        reason, tag = code("unstorable", frame=job.frame, why=why), job.search.tag
        warn_once(f"{tag}: {reason.text}", topic=f"{tag}: {job.frame if code is Code.NEVER_HITS else why}")
        self.store.note(reason.event("fallback", tag))
