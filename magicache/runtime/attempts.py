"""Let Dynamo compile one frame, and try again with less of ours whenever that may be why it failed.

Note [What we add to a compile]
A program that torch.compile can compile must not fail because of the cache. So each addition is taken back in turn:

    1. Sizes that earlier processes saw make dims dynamic.    # `heads[str(x.shape[-1])]` breaks the graph only now
    2. The backward is compiled with the forward.             # a backend for inference has no kernels for it
    3. Our hooks record the trace, and our backend is called.

Without the first, the frame is stored as usual. Without the second, its graph is compiled at each start. Without the
third, torch's own frame callback takes it: see `unsupported.py`.
"""

from __future__ import annotations

import contextlib
import copy
import sys
from typing import Any

from magicache.artifacts.faults import faults_caught
from magicache.capture.trace import breaks, history, shapes
from magicache.capture.trace.stamping import stamping
from magicache.capture.trace.trace import observing
from magicache.config import Options, Settings
from magicache.errors import MagicacheError, is_emergency, log
from magicache.fingerprint.hidden import Texts
from magicache.runtime import bound, weightless
from magicache.runtime.backend import CachingBackend
from magicache.runtime.job import Job
from magicache.runtime.search import Search
from magicache.runtime.unsupported import TorchsError
from magicache.runtime.why import why_missed
from magicache.state.arguments import tensors_in
from magicache.store import Store, Variant
from magicache.torch_compat import frame_hook
from magicache.torch_compat.compiler import dynamo
from magicache.torch_compat.patches import patched
from magicache.torch_compat.protocols import DynamosState

# Dynamo leaves these guards out to save time. With them, a cold process notices what a warm one does.
_ALL_GUARDS = {
    "torch._dynamo.config:skip_nnmodule_hook_guards": False,
    "torch._dynamo.config:skip_guards_on_constant_func_defaults": False,
    "torch._dynamo.config:_unsafe_skip_fsdp_module_guards": False,
    "torch._dynamo.config:guard_nn_modules": True,
}
Outcome = frame_hook.Answer | Exception


class Attempts:
    """Compiles frames for one set of options."""

    def __init__(self, options: Options, settings: Settings, store: Store, bound: bound.Bound) -> None:
        self._store, self._bound = store, bound
        self._backend = CachingBackend(options, settings, store)
        more: dict[str, Any] = {} if options.recompile_limit is None else {"recompile_limit": options.recompile_limit}
        if guard_filter := options.guard_filter:
            more["guard_filter_fn"] = lambda guards: self._backend.job.watch.run_given(guard_filter, guards)
        self._dynamo = dynamo.optimize(self._backend, nopython=options.fullgraph, dynamic=options.dynamic, **more)

    @property
    def is_dynamo_disabled(self) -> bool:
        """Say whether TORCHDYNAMO_DISABLE is set."""
        return not hasattr(self._dynamo, "callback")

    def compile(self, search: Search, dynamos_state: DynamosState) -> tuple[Job, frame_hook.Answer]:
        """Return the attempt that counts, and Dynamo's answer to it."""
        seen = shapes.seen_by_dynamo(search.frame)
        seen_by_this_process = copy.deepcopy(dict(seen))
        marked = self._marked_by_earlier_graphs(search)
        job = Job(search)
        self._recall_sizes(job)
        outcome = self._attempt(job, dynamos_state)

        with contextlib.ExitStack() as stack:
            if (job.has_recalled_sizes or marked) and _may_have_failed_by_sizes(job, outcome):
                log.debug("%s: compiling %s again without the sizes of earlier processes", search.tag, job.frame)
                seen.clear()
                seen.update(seen_by_this_process)
                stack.enter_context(shapes.without_marks_of_graphs(marked))
                dynamo.forget_attempt(dynamos_state)
                job = Job(search)
                outcome = self._attempt(job, dynamos_state)
            if failure := job.lowering_failure:
                dynamo.forget_attempt(dynamos_state)
                job = Job(search)
                job.earlier_failure = failure
                outcome = self._attempt(job, dynamos_state)

        if isinstance(outcome, Exception):
            is_torchs = job.has_torchs_error or not job.trace.started
            raise TorchsError(outcome) if is_torchs else outcome
        if job.error is not None:
            raise job.error
        return job, outcome

    def _marked_by_earlier_graphs(self, search: Search) -> list[Any]:
        """Return the arguments whose dims are dynamic because those of the graph before the graph break were."""
        arguments = tensors_in(list(search.frame.f_locals.values()))
        return [tensor for _, tensor in arguments if shapes.is_marked_by_a_graph(tensor)]

    def _recall_sizes(self, job: Job) -> None:
        """Give Dynamo what stored variants were called with, so that it makes the same dims dynamic.

        Of a variant that this process has loaded, Dynamo would have seen all. Of any other it gets only tensors' sizes.
        """
        search = job.search
        seen = shapes.seen_by_dynamo(search.frame)
        loaded = {*self._bound.loaded_ids(search.frame.f_code), *search.seen_by_the_server}
        variants = self._variants_to_recall(search)
        texts = Texts(search.texts)
        for variant in variants:
            is_own = variant.id in loaded or variant is search.audited
            if not is_own:
                job.expected_breaks = {each.details.graph_break for each in variants}
            with faults_caught(self._store, variant, search.tag):
                for source, earlier in history.entries_of(self._store.read(variant, "history"), texts):
                    if is_own or shapes.is_of_a_tensor(earlier):
                        seen[source] |= earlier

    def _variants_to_recall(self, search: Search) -> list[Variant]:
        if not search.policy.may_reuse:
            return []
        matched = [search.audited] if search.audited else search.matched_but_not_loadable[:1]
        variants = matched or [variant for variant, check in search.others if check.only_shapes]
        return [variant for variant in variants if "history" in variant.blobs]

    def _attempt(self, job: Job, dynamos_state: DynamosState) -> Outcome:
        """Return Dynamo's answer for the frame, or an error that another attempt may avoid."""
        outer, self._backend.job = getattr(self._backend, "job", None), job
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self._backend, "job", outer)
            stack.enter_context(dynamo.entered(self._dynamo))
            stack.enter_context(breaks.on_end_of_graph(job.note_end_of_graph))
            if weightless.builds:
                stack.enter_context(breaks.on_read_of_values(job.require_values))
            stack.enter_context(patched(_ALL_GUARDS))
            stack.enter_context(dynamo.not_timing_guards())
            if job.bucket_bytes:
                stack.enter_context(patched({"torch._dynamo.config:optimize_ddp": False}))  # we cut the graph
            stack.enter_context(job.rank_reads.observing())
            stack.enter_context(job.watch.observing(sys._getframe()))
            code = job.search.frame.f_code
            job.trace = stack.enter_context(
                observing(code, job.watch.run_constant, job.watch.meet, lambda: self._starting(job))
            )
            if self._backend.options.split_blocks:
                stack.enter_context(stamping(job.trace, lambda: not self._may_be_stored_whole(job)))
            try:
                outcome = self._dynamo.callback(job.search.frame, *dynamos_state)
            except Exception as error:
                if is_emergency(error):
                    raise
                outcome = error
        if isinstance(job.error, MagicacheError):  # Dynamo has wrapped it as a failure of the backend
            dynamo.forget_attempt(dynamos_state)
            raise job.error from None
        if job.error is not None and is_emergency(job.error):  # Dynamo was told to suppress it
            raise job.error
        return outcome

    def _may_be_stored_whole(self, job: Job) -> bool:
        """Say whether nothing is known, once its graph is compiled, that keeps a frame from being stored whole."""
        search = job.search
        has_problems = job.watch.trace.problems or any(graph.refusal for graph in job.graphs)
        is_unusual = search.audited or search.matched_but_not_loadable or self._backend.options.guard_filter
        return bool(search.key and search.policy.is_aot and not (has_problems or is_unusual))

    def _starting(self, job: Job) -> None:
        """Note that Dynamo has decided to trace the frame, and refuse if the policy forbids that."""
        job.watch.start_trace()
        if not (job.search.policy.may_trace or job.search.audited):
            job.refuse(why_missed(job.search, self._store), "traced", self._store)


def _may_have_failed_by_sizes(job: Job, outcome: Outcome) -> bool:
    has_failed = isinstance(outcome, Exception) or outcome.guarded_code is None
    return job.trace.started and (has_failed or job.has_unexpected_break)
