"""The path of one call, from top to bottom.

1. `run` makes the dispatcher torch's frame callback, and calls the user's function.
2. A frame that has a bound variant whose premises still hold runs that, with no Python of ours but the check.
3. For any other frame torch calls `__call__`.
4. `Searcher` makes its key, and checks the premises of that key's variants. `_load` binds the first that holds.
5. If none holds, `_take_turns` lets one process compile while those that need the same wait, and search again.
6. `FrameCompiler.compile`, in `miss.py`, lets torch compile the frame, and publishes the result.

Note [Taking turns]
A process waits only for one that missed in the same way, so ranks that need different code do not queue up:

    rank 0 compiles, and ranks 1 to 7 wait     # nothing is stored, so all have the same lock
    they wake, and most of them load it        # those with a shorter shard take another lock, and one compiles

A wait that brings nothing leaves a rank behind the others. All such waits take at most half a collective's timeout.
"""

from __future__ import annotations

import functools
import inspect
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from magicache.artifacts.faults import faults_caught
from magicache.config import Options, Settings, is_tested
from magicache.cpython import trampoline
from magicache.cpython.undo import collector_paused
from magicache.errors import log, warn_once
from magicache.keys.factors import Factors
from magicache.policy import Policy
from magicache.premises import binding
from magicache.replay.frame import load_frame
from magicache.runtime import bound, peers
from magicache.runtime.entry_call import EntryCall, EntryPoint
from magicache.runtime.search import Found, Search, Searcher
from magicache.runtime.unsupported import fall_back_to_torch_compile
from magicache.state.owners import Owner, owner_of_file
from magicache.store import Event, open_store, runs
from magicache.torch_compat import frame_hook, torch_compile
from magicache.torch_compat.protocols import DynamosState, Frame

if TYPE_CHECKING:
    from magicache.runtime.miss import FrameCompiler

MAX_TURNS = 3
_PLUMBING = (os.path.dirname(os.path.dirname(__file__)) + os.sep, *frame_hook.PLUMBING)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_dispatchers: list[Dispatcher] = []
searched_keys: dict[str, Factors] = {}  # by digest, for `torch.compiler.save_cache_artifacts`


def dispatcher_for(options: Options, settings: Settings) -> Dispatcher:
    """Return the dispatcher for these options and settings, making it if there is none yet.

    torch matches compiled frames by callback, so targets with equal options share them, and others never do.
    """
    if options.split_blocks is None:
        options = options.replace(split_blocks=settings.split_blocks)
    for dispatcher in _dispatchers:
        if dispatcher.settings == settings and dispatcher.options == options:
            return dispatcher
    _dispatchers.append(Dispatcher(options, settings))
    return _dispatchers[-1]


class Dispatcher:
    """The frame callback for one set of options. It loads or compiles each frame that has no bound variant."""

    def __init__(self, options: Options, settings: Settings) -> None:
        self.options, self.settings, self.store = options, settings, open_store(settings)
        self.policy = Policy.of(settings, options.aot)
        if self.policy.is_aot and not is_tested(torch.__version__):
            self.policy = Policy.of(settings, aot=False)
            warn_once(f"torch {torch.__version__} is not a tested release, so frames are traced at each start (JIT)")
        if self.policy.runs_uncompiled and not self.policy.is_aot:
            warn_once(f"{self.policy.on_miss} and AOT is off, so every call runs uncompiled; set MAGI_COMPILE_AOT=1")
        self._searcher = Searcher(options, settings.cpu, self.policy, self.store)
        self._calls = threading.local()
        self._bound = bound.Bound()
        if self.policy.runs_uncompiled:
            from magicache.runtime.uncompiled import Uncompiled

            self._uncompiled = Uncompiled(options, settings, self.store)
        self._waited_in_vain = 0.0
        self._compiler: FrameCompiler | None = None
        self._making_compiler = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return dispatcher_for, (self.options, self.settings)

    def run(self, entry: EntryPoint, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `function` with this callback in place. The entry point has made sure that no other one is."""
        if frame_hook.is_being_traced():
            return function(*args, **kwargs)
        callback = frame_hook.begin_call(self)
        outer = getattr(self._calls, "current", None)
        self._calls.current = (entry, args, kwargs, entry.recorder.count(args, kwargs))
        prior = frame_hook.set_callback(callback)
        try:
            return function(*args, **kwargs)
        finally:
            frame_hook.set_callback(prior)
            self._calls.current = outer

    def _current_call(self) -> EntryCall:
        """Return the call that this thread is making. Later calls keep only its parts, which takes less time."""
        if not isinstance(call := self._calls.current, EntryCall):
            call = self._calls.current = EntryCall(*call)
        return call

    @fall_back_to_torch_compile
    def __call__(self, frame: Frame, *dynamos_state: object) -> frame_hook.Answer:
        code, is_eager = frame.f_code, self.policy.runs_uncompiled
        if _only_passes_calls_on(code.co_filename) or (code.co_flags & _RESUMABLE and not self.options.fullgraph):
            return frame_hook.skip()
        call = self._current_call()
        if is_eager and self._uncompiled.has_just_missed(frame):
            self.store.note_uncompiled_call(call.tag)
            return frame_hook.skip_once(under_it_too=True)
        call.note_search()
        outcome = self._search_and_load(frame, call.tag)
        while isinstance(outcome, Search):
            search = outcome
            if search.found:
                outcome = self._load_any(search)
            elif answer := self._answer_past_limit(search):
                return answer
            elif is_eager:
                return self._uncompiled.answer(search, call)
            else:
                with peers.compiling():
                    outcome = self._take_turns(search, dynamos_state)
        return outcome

    @collector_paused()  # on a hit, what the check has read is freed before the collector could go through it
    def _search_and_load(self, frame: Frame, tag: str) -> frame_hook.Answer | Search:
        search = self._searcher.first(frame, tag)
        if search.key:
            searched_keys[search.key.digest] = search.key.factors
        return self._load_any(search)

    def _load_any(self, search: Search) -> frame_hook.Answer | Search:
        """Return the answer of the first variant that is found and loads, or else the search that finds none."""
        while search.found:
            if not isinstance(outcome := self._load(search, search.found), Search):
                return outcome
            search = self._searcher.again(outcome)
        return search

    @collector_paused()
    def _load(self, search: Search, found: Found) -> frame_hook.Answer | Search:
        """Load and bind a variant.

        Return the answer for torch, or else the search with this variant marked as failed.
        """
        frame, tag, variant = search.frame, search.tag, found.variant
        if variant.kind == "skip":
            self.store.used(variant)
            return frame_hook.skip_until_reset(frame.f_code, variant.details.skip)
        with faults_caught(self.store, variant, tag) as faults, self._bound.one_at_a_time(variant):
            if answer := self._bound.again(frame):  # another thread was quicker
                return answer
            self._searcher.loads[variant.key, variant.id] += 1
            with found.check.texts:
                code, graphs = load_frame(self.store, self.settings, variant, frame, found.check.values)
            recheck = binding.bind(found.check, frame, graphs)
            if not recheck(frame.f_locals):
                raise RuntimeError("its premises held once and then did not")
            tier = self.store.used(variant)
            message = f"loaded {variant.frame} from the {tier} store"
            log.info("%s: %s", tag, message)
            peers.note_ready(variant.frame, self.settings, variant.compile_seconds)
            seconds = time.monotonic() - search.began
            hit = Event(
                "hit", tag, message, "", variant.key, variant.id, tier, max(0, variant.compile_seconds - seconds)
            )
            self.store.note(hit.replace(fields={runs.SPENT: {"loading": seconds}}))
            return self._bound.run_instead(frame, code, recheck, variant_id=variant.id)
        return search.after_failure(variant, faults[0])

    def _answer_past_limit(self, search: Search) -> frame_hook.Answer | None:
        from magicache.runtime.limit import answer_past_limit  # only a miss asks

        return answer_past_limit(search, self.options, self.store, self._bound)

    def _take_turns(self, search: Search, dynamos_state: DynamosState) -> frame_hook.Answer | Search:
        """Return the answer of a compile, or a new search if something was stored meanwhile.

        See Note [Taking turns].
        """
        had_dynamo = torch_compile.optimized_module_class() is not None
        compiler = self._get_compiler()  # seconds of imports, which need not wait for the lock
        if search.others and not had_dynamo and (again := self._searcher.again(search)).found:
            compiler.note_late_hit(search, again.found.variant)
            return again
        is_alone = not (self.policy.may_reuse and self.policy.may_compile) or search.turn >= MAX_TURNS
        patience = peers.usual_timeout() / 2 - self._waited_in_vain
        if search.key and not (is_alone or search.matched_but_not_loadable or search.audited) and patience > 0:
            key, began = search.key.digest, time.monotonic()
            has_news = functools.partial(self.store.has_other_than, key, search.listed)
            hold = self.store.lock(search.lock_name(), search.tag, patience, has_news)
            try:
                with hold:
                    waited = time.monotonic() - began
                    if not has_news():
                        self._waited_in_vain += waited
                        return compiler.compile(search, dynamos_state, self._current_call().dynamic_dims)
            finally:
                hold.release()  # see Note [Locks and Ctrl-C]
            search = self._searcher.again(search)
            self._waited_in_vain += 0 if search.found or search.matched_but_not_loadable else waited
            return search
        return compiler.compile(search, dynamos_state, self._current_call().dynamic_dims)

    @collector_paused()
    def _get_compiler(self) -> FrameCompiler:
        with self._making_compiler:
            if self._compiler is None:
                from magicache.runtime.miss import FrameCompiler

                self._compiler = FrameCompiler(self.options, self.settings, self.store, self._bound)
            return self._compiler


def _only_passes_calls_on(path: str) -> bool:
    """Say whether a file has nothing to compile. Asking Dynamo about such code would cost a hit seconds of imports."""
    return (path.startswith(_PLUMBING) and path != trampoline.__file__) or owner_of_file(path) is Owner.PYTHON
