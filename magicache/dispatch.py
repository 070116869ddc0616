"""Decide, frame by frame, between a stored variant and the compiler."""

import collections
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from magicache import frame_hook, report, trampoline
from magicache.config import TESTED_TORCH, Settings
from magicache.errors import Unportable, is_fatal
from magicache.keys import compiler_config
from magicache.keys.factors import frame_key
from magicache.keys.names import is_stdlib_file
from magicache.lookup import Lookup
from magicache.options import Options
from magicache.store import open_store

if TYPE_CHECKING:
    from magicache.capture.frames import FrameCompiler

_MOST_BINDINGS = 256  # of one code object; past it, Dynamo's own recompile limit decides
_TORCH = os.path.dirname(torch.__file__)
_PLUMBING = (
    os.path.dirname(__file__) + os.sep,
    os.path.join(_TORCH, "_dynamo", "utils.py"),
    os.path.join(_TORCH, "_dynamo", "eval_frame.py"),
    os.path.join(_TORCH, "nn", "modules", "module.py"),
)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Dispatcher:
    """The frame callback of every target with the same options.

    torch matches compiled entries by callback, so equal targets share entries and others never do.
    """

    def __init__(self, options: Options, settings: Settings) -> None:
        self.options = options
        self.settings = settings
        self.store = open_store(settings)
        self.aot = (settings.aot if options.aot is None else options.aot) and _torch_is_tested()
        self._calls = threading.local()
        self._bindings: collections.Counter[int] = collections.Counter()
        self._compiler: FrameCompiler | None = None
        self._making_compiler = threading.Lock()

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, call: frame_hook.Call) -> Any:
        """Call `function` with this callback in place. The caller's frame is shielded, so no other one is."""
        if _is_being_traced():
            return function(*args, **kwargs)
        callback: Any = self
        if dynamo := sys.modules.get("torch._dynamo.eval_frame"):
            if frame_hook.unannounced:
                frame_hook.drop_unannounced()
            callback = getattr(dynamo, "_callback_from_stance", lambda same: same)(self)
            if "torch._inductor.cudagraph_trees" in sys.modules:  # it tells one iteration from the next by this count
                torch._dynamo.mutation_guard.GenerationTracker.generation += 1
        outer = getattr(self._calls, "current", None)
        self._calls.current = call
        prior = frame_hook.set_callback(callback)
        try:
            return function(*args, **kwargs)
        finally:
            frame_hook.set_callback(prior)
            self._calls.current = outer

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        code = frame.f_code
        if _is_plumbing(code.co_filename) or (code.co_flags & _RESUMABLE and not self.options.fullgraph):
            return frame_hook.skip()

        call = self._calls.current

        def compile_(lookup: Lookup | None, refusal: str = "") -> Any:
            return self._get_compiler().compile(frame, cache_entry, frame_state, lookup, refusal, call)

        try:
            with torch._C.DisableTorchFunction():
                key = frame_key(frame, self.options)
            refusal = _reason_to_bypass(key.factors)
        except Exception as error:
            if is_fatal(error):
                raise
            report.log.debug("no key", exc_info=True)
            refusal = str(error) if isinstance(error, Unportable) else f"its key could not be made ({error!r})"
        if refusal:
            return compile_(None, refusal)
        self._bindings[id(code)] += 1
        refresh = self.settings.mode == "refresh"
        replay = self.aot and not refresh and self._bindings[id(code)] <= _MOST_BINDINGS
        lookup = Lookup(self.store, self.settings, key, call.tag).run(frame, replay)
        if not lookup.has_found and not refresh and self.settings.on_miss == "compile":
            self._get_compiler()  # seconds of imports, which need not wait for the lock
            with self.store.lock(key.digest, call.tag):
                lookup = Lookup(self.store, self.settings, key, call.tag, fault=lookup.fault).run(frame, replay)
                if not lookup.has_found:
                    return compile_(lookup)
        return lookup.answer or compile_(lookup)

    def _get_compiler(self) -> "FrameCompiler":
        with self._making_compiler:
            if self._compiler is None:
                unseen = "torch._dynamo" not in sys.modules
                from magicache.capture.frames import FrameCompiler

                if unseen:
                    frame_hook.announce_entries()
                self._compiler = FrameCompiler(self.options, self.settings, self.store, self.aot)
            return self._compiler


_dispatchers: list[Dispatcher] = []


def dispatcher_for(options: Options, settings: Settings) -> Dispatcher:
    for dispatcher in _dispatchers:
        if dispatcher.settings == settings and dispatcher.options == options:
            return dispatcher
    _dispatchers.append(Dispatcher(options, settings))
    return _dispatchers[-1]


def _is_plumbing(path: str) -> bool:
    """Code with nothing to compile, for which asking Dynamo would cost a hit seconds of imports."""
    return (path.startswith(_PLUMBING) and path != trampoline.__file__) or is_stdlib_file(path)


def _is_being_traced() -> bool:
    """Whether torch.export, FX, TorchScript or AOTAutograd is recording this call, and wants the plain code."""
    return (
        torch._guards.TracingContext.try_get() is not None
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch._C._is_tracing()
    )


def _reason_to_bypass(factors: dict[str, str]) -> str:
    if "rank" in factors and (name := compiler_config.collective_switch(factors)):
        return f"{name} makes the ranks compile together, so a hit or a lock on one would strand the others"
    return ""


def _torch_is_tested() -> bool:
    release = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
    oldest, newest = TESTED_TORCH
    if not oldest <= release <= newest:
        report.warn_once(f"torch {torch.__version__} is not a tested release, so frames are traced at each start (JIT)")
    return oldest <= release <= newest
