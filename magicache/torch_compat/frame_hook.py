"""torch's hook into Python's frame evaluation, used without importing Dynamo.

A callback is given each frame that has no compiled code whose guards hold. What it returns, and what
Dynamo reads from the cache entries that it made, is duck-typed in C++ and spelt out here.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from magicache.record import Record
from magicache.startup.import_hook import after_import
from magicache.torch_compat.private import CUDA_GRAPH_TREES, TORCH_FOLDER
from magicache.torch_compat.protocols import Frame
from magicache.torch_compat.releases import if_imported

Recheck = Callable[[dict[str, Any]], bool]  # takes a frame's locals

_hook = torch._C._dynamo.eval_frame
_Action = _hook._FrameAction
set_callback = _hook.set_eval_frame
# Looked up here, so that a release of torch that lacks one is noticed before any call.
_set_strategy, _Strategy = _hook.set_code_exec_strategy, _hook._FrameExecStrategy
cache_entries = _hook._debug_get_cache_entry_list
_tracing_context, _is_jit_tracing = torch._guards.TracingContext.try_get, torch._C._is_tracing
_is_fx_tracing = torch.fx._symbolic_trace.is_fx_symbolic_tracing
_RootGuardManager = torch._C._dynamo.guards.RootGuardManager
transform_depth = torch._C._functorch.get_dynamic_layer_stack_depth
leave_transforms = torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth
_included_keys, _excluded_keys = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
_KeyGuard = torch._C._ForceDispatchKeyGuard if torch.__version__ >= "2.13" else None
# Files of torch whose frames only pass a call on.
PLUMBING = tuple(TORCH_FOLDER + name for name in ("_dynamo/utils.py", "_dynamo/eval_frame.py", "nn/modules/module.py"))

# The code of the functions that users asked to compile, by id: code objects compare by content.
entry_codes: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
_unknown_to_reset: list[weakref.ref[CodeType]] = []  # code that was bound before Dynamo was imported
_CONVERTER = "torch._dynamo.convert_frame"
DEFAULT_RECOMPILE_LIMIT = 8


def is_being_traced() -> bool:
    """Say whether torch.export, FX, TorchScript or AOTAutograd is recording this call, and wants the plain code."""
    return _tracing_context() is not None or (_is_fx_tracing() and _is_under_fx()) or _is_jit_tracing()


def dispatch_keys_restored() -> contextlib.AbstractContextManager[None]:
    """Return a context that restores the thread's dispatch keys, as a compiled call does from torch 2.13.

    That turns off an autocast that an exception left on.
    """
    return _KeyGuard(_included_keys(), _excluded_keys()) if _KeyGuard else contextlib.nullcontext()


def _is_under_fx() -> bool:
    """Say whether FX is tracing in this thread. torch's flag may have been set by another thread, which compiles."""
    trace = inspect.unwrap(torch.fx.Tracer.trace).__code__
    return any(frame.f_code is trace for frame, _ in traceback.walk_stack(sys._getframe()))


def begin_call(callback: object) -> Any:
    """Do what torch.compile does at the start of each call, and return the callback that its stance asks for."""
    if tracker := getattr(sys.modules.get(CUDA_GRAPH_TREES), "GenerationTracker", None):
        tracker.generation += 1  # CUDA graphs tell one step from the next by this count
    if "torch._dynamo.eval_frame" not in sys.modules:
        return callback
    if _unknown_to_reset and hasattr(sys.modules.get(_CONVERTER), "input_codes"):  # bound in the middle of its import
        _register_pending()
    stance = if_imported("torch._dynamo.eval_frame._stance")
    if stance is None or (stance.stance == "default" and stance.backend is None):
        return callback
    if delaying_stance():  # what is stored is loaded at once, and `capture/trace/stances.py` delays the rest
        return callback
    by_stance = if_imported("torch._dynamo.eval_frame._callback_from_stance")
    return by_stance(callback) if by_stance else callback  # another thread may be importing it


def delaying_stance() -> str:
    """Return the stance if it is one that compiles a frame only at its second call, or else an empty string."""
    current = if_imported("torch._dynamo.eval_frame._stance")
    return current.stance if current and current.stance.endswith("eager_then_compile") else ""


def recompile_limit() -> int:
    return getattr(sys.modules.get("torch._dynamo.config"), "recompile_limit", DEFAULT_RECOMPILE_LIMIT)


def strategy(action: int, recursive_action: int) -> Any:
    """Return torch's strategy for a frame: one action for the frame itself, and one for the frames under it."""
    return _Strategy(_Action(action), _Action(recursive_action))


_DEFAULT, _SKIP, _RUN_ONLY = int(_Action.DEFAULT), int(_Action.SKIP), int(_Action.RUN_ONLY)


def shield(code: CodeType) -> None:
    """Hide the frames of this code, and all frames under them, from every frame callback."""
    _set_strategy(code, strategy(_SKIP, _SKIP))


def skip_only(code: CodeType) -> None:
    """Hide the frames of this code from every frame callback. The frames under them are shown as usual."""
    _set_strategy(code, strategy(_SKIP, _DEFAULT))


class Answer(Record):
    """What a frame callback returns to torch. It stands for Dynamo's ConvertFrameReturn."""

    frame_exec_strategy: Any
    guarded_code: Any = None
    apply_to_code: bool = True
    skip_reason: str | None = None


def skip(action: int = _SKIP, recursive_action: int = _DEFAULT) -> Answer:
    """Return the answer that leaves this code to Python."""
    return Answer(strategy(action, recursive_action))


def skip_until_reset(code: CodeType, actions: list[int]) -> Answer:
    """Repeat an answer of Dynamo's that `skip_of` described."""
    register_for_reset(code)
    return skip(*actions)


def skip_of(answer: Answer) -> list[int] | None:
    """Return the actions in an answer of Dynamo's, if it was to skip the code for good."""
    chosen = answer.frame_exec_strategy
    is_final = answer.guarded_code is None and answer.apply_to_code and int(chosen.cur_action) == _SKIP
    return [_SKIP, int(chosen.recursive_action)] if is_final else None


def limit_of(answer: Answer) -> list[int] | None:
    """Return the actions in an answer of Dynamo's, if it was that the code has passed the recompile limit."""
    chosen = answer.frame_exec_strategy
    return [_RUN_ONLY, int(chosen.recursive_action)] if int(chosen.cur_action) == _RUN_ONLY else None


def skip_once(under_it_too: bool) -> Answer:
    """Return the answer that runs only this call uncompiled, and with `under_it_too` also the frames under it."""
    return Answer(strategy(_DEFAULT, _SKIP if under_it_too else _DEFAULT), apply_to_code=False)


def register_for_reset(code: CodeType) -> None:
    """Let torch.compiler.reset() know that this code has entries: now, or as soon as Dynamo is imported."""
    _unknown_to_reset.append(weakref.ref(code))
    if hasattr(sys.modules.get(_CONVERTER), "input_codes"):
        _register_pending()
    else:  # in a warm process, reset() imports Dynamo and then at once goes through that list
        after_import(_CONVERTER, _register_pending)


def _register_pending() -> None:
    with contextlib.suppress(IndexError):  # another thread took the last
        while True:
            if code := _unknown_to_reset.pop()():
                sys.modules[_CONVERTER].input_codes.add(code)


class _GuardedCode(Record):
    code: CodeType
    guard_manager: GuardManager
    compile_id: object

    @property
    def trace_annotation(self) -> str:
        """Note that torch is adding the entry, which is when it reads this.

        From 2.16 it gives no other sign of that.
        """
        self.guard_manager.is_new = False
        return "magicache"


@contextlib.contextmanager
def telling_dynamo(why: Callable[[], str]) -> Iterator[None]:
    """During the block, give this answer when Dynamo asks which guard of a bound variant has failed."""
    token = _why_missed.set(why)
    try:
        yield
    finally:
        _why_missed.reset(token)


_why_missed: contextvars.ContextVar[Callable[[], str]] = contextvars.ContextVar(
    "why missed", default=lambda: "a premise of the variant that magicache loaded does not hold"
)


class GuardManager:
    """Stands for Dynamo's guard manager in a cache entry, with the check of a variant's premises as its one guard."""

    def __init__(self, recheck: Recheck, frame: Frame, code: CodeType) -> None:
        self.original, self.code = weakref.ref(frame.f_code), code
        self.check = recheck
        self.variant_id = ""
        self.root = self.diff_guard_root = _RootGuardManager()
        self.root.add_lambda_guard(recheck, ["magicache's premises"], None)
        self.global_scope = {"G": frame.f_globals}
        self.cache_entry = self.extra_state = self.guard_fail_fn = None
        self.is_new = True  # torch has not added its entry yet
        self.closure_vars: dict[str, Any] = {}
        self.id_matched_objs: dict[str, Any] = {}
        self.diff_guard_sources: set[str] = set()

    def answer(self, compile_id: object) -> Answer:
        return Answer(strategy(_DEFAULT, _DEFAULT), _GuardedCode(self.code, self, compile_id))

    def check_verbose(self, local_values: dict[str, Any]) -> Any:
        # Dynamo asks this when it recompiles the code, for any backend, and then looks the entry up here.
        sys.modules["torch._dynamo.utils"].orig_code_map[self.code] = self.original()
        reasons = [_why_missed.get()()]
        return SimpleNamespace(result=False, verbose_code_parts=reasons, user_stack=None)

    def collect_diff_guard_sources(self) -> set[str]:
        return set()

    def populate_diff_guard_manager(self) -> None:
        """Do nothing: our whole check stands in for Dynamo's reduced one, so there is nothing to reduce."""
