"""torch's hook into Python's frame evaluation, used without importing Dynamo.

A callback is given each frame that has no compiled code whose guards hold. What it returns, and what
Dynamo reads from the cache entries that it made, is duck-typed in C++ and spelt out here.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from magicache.record import Record
from magicache.startup.import_hook import after_import
from magicache.torch_compat.private import CUDA_GRAPH_TREES, TORCH_FOLDER
from magicache.torch_compat.protocols import Frame

Recheck = Callable[[dict[str, Any]], bool]  # takes a frame's locals

_hook = torch._C._dynamo.eval_frame
_Action = _hook._FrameAction
set_callback = _hook.set_eval_frame
# Looked up here, so that a release of torch that lacks one is noticed before any call.
_set_strategy, _Strategy = _hook.set_code_exec_strategy, _hook._FrameExecStrategy
_cache_entries = _hook._debug_get_cache_entry_list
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


class EntryCall(Record):
    """What a callback has to know of the call that a frame belongs to."""

    tag: str
    dynamic_dims: Callable[[], list[tuple[torch.Tensor, int]]]


def is_being_traced() -> bool:
    """Whether torch.export, FX, TorchScript or AOTAutograd is recording this call, and wants the plain code."""
    return _tracing_context() is not None or (_is_fx_tracing() and _is_under_fx()) or _is_jit_tracing()


def dispatch_keys_restored() -> contextlib.AbstractContextManager[None]:
    """From torch 2.13, a compiled call restores these, and so turns off an autocast that an exception left on."""
    return _KeyGuard(_included_keys(), _excluded_keys()) if _KeyGuard else contextlib.nullcontext()


def _is_under_fx() -> bool:
    """torch's flag may be that of another thread, which compiles."""
    trace = inspect.unwrap(torch.fx.Tracer.trace).__code__
    return any(frame.f_code is trace for frame, _ in traceback.walk_stack(sys._getframe()))


def begin_call(callback: object) -> Any:
    """Do what torch.compile does at the start of each call, and give the callback that its stance asks for."""
    if tracker := getattr(sys.modules.get(CUDA_GRAPH_TREES), "GenerationTracker", None):
        tracker.generation += 1  # CUDA graphs tell one step from the next by this count
    if not (dynamo := sys.modules.get("torch._dynamo.eval_frame")):
        return callback
    if _unknown_to_reset and hasattr(sys.modules.get(_CONVERTER), "input_codes"):  # bound in the middle of its import
        _register_pending()
    if delaying_stance():  # what is stored is loaded at once, and `compiler/stances.py` delays the rest
        return callback
    return getattr(dynamo, "_callback_from_stance", lambda same: same)(callback)  # another thread may be importing it


def delaying_stance() -> str:
    """The stance, if it is one that compiles a frame only at its second call."""
    stance = getattr(getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None), "stance", "")
    return stance if stance.endswith("eager_then_compile") else ""


def recompile_limit() -> int:
    return getattr(sys.modules.get("torch._dynamo.config"), "recompile_limit", DEFAULT_RECOMPILE_LIMIT)


def strategy(action: int, recursive_action: int) -> Any:
    return _Strategy(_Action(action), _Action(recursive_action))


_DEFAULT, _SKIP, _RUN_ONLY = int(_Action.DEFAULT), int(_Action.SKIP), int(_Action.RUN_ONLY)


def shield(code: CodeType) -> None:
    """Show no callback a frame of this code, or any frame under it."""
    _set_strategy(code, strategy(_SKIP, _SKIP))


class Answer(Record):
    frame_exec_strategy: Any
    guarded_code: Any = None
    apply_to_code: bool = True
    skip_reason: str | None = None


def skip(action: int = _SKIP, recursive_action: int = _DEFAULT) -> Answer:
    """Leave this code to Python."""
    return Answer(strategy(action, recursive_action))


def skip_until_reset(code: CodeType, actions: list[int]) -> Answer:
    """Repeat an answer of Dynamo's that `skip_of` described."""
    _register_for_reset(code)
    return skip(*actions)


def skip_of(answer: Answer) -> list[int] | None:
    """The actions in an answer of Dynamo's, if it was to skip the code for good."""
    chosen = answer.frame_exec_strategy
    is_final = answer.guarded_code is None and answer.apply_to_code and int(chosen.cur_action) == _SKIP
    return [_SKIP, int(chosen.recursive_action)] if is_final else None


def limit_of(answer: Answer) -> list[int] | None:
    """The actions in an answer of Dynamo's, if it was that the code has passed the recompile limit."""
    chosen = answer.frame_exec_strategy
    return [_RUN_ONLY, int(chosen.recursive_action)] if int(chosen.cur_action) == _RUN_ONLY else None


def skip_once(under_it_too: bool) -> Answer:
    return Answer(strategy(_DEFAULT, _SKIP if under_it_too else _DEFAULT), apply_to_code=False)


class Bound:
    """The variants that one callback has bound, for as long as torch keeps them."""

    def __init__(self) -> None:
        self._managers: dict[int, list[weakref.ref[_GuardManager]]] = {}  # by id of the code
        self._loading: dict[tuple[int, str], Any] = {}

    def one_at_a_time(self, variant: Any) -> Any:
        return self._loading.setdefault((os.getpid(), variant.key + variant.id), threading.RLock())

    def run_instead(self, frame: Frame, code: CodeType, recheck: Recheck, dynamos: Any = None) -> Answer:
        """Run `code` in place of this frame, and of later ones for which `recheck` holds.

        `dynamos` is Dynamo's own guarded code, if this takes its place.
        """
        manager = _GuardManager(recheck, frame, code)
        if dynamos is not None:
            manager.id_matched_objs = dynamos.guard_manager.id_matched_objs  # its recompile limit counts by these
        known = [ref for ref in self._managers.get(id(frame.f_code), ()) if ref()]
        self._managers[id(frame.f_code)] = [*known, weakref.ref(manager)]
        _register_for_reset(frame.f_code)
        return manager.answer(getattr(dynamos, "compile_id", None))

    def count(self, code: CodeType) -> int:
        """How many of them count against Dynamo's recompile limit, whatever the frame."""
        return sum(not manager.id_matched_objs for manager in self._kept(code))

    def _kept(self, code: CodeType) -> list[_GuardManager]:
        """Those that torch has or is about to add. One that `torch.compiler.reset()` has dropped may still be alive."""
        if not (managers := [manager for ref in self._managers.get(id(code), ()) if (manager := ref())]):
            return []
        in_torch = {id(entry.guard_manager) for entry in _cache_entries(code)}
        return [each for each in managers if each.original() is code and (id(each) in in_torch or each.is_new)]

    def again(self, frame: Frame) -> Answer | None:
        """The answer for this frame, if another thread has bound a variant that fits it while this thread waited.

        torch adds a cache entry for every answer, so that variant gets a second one. Dynamo's recompile limit counts
        only entries whose `id_matched_objs` fit the frame, so this one lists an object that no frame has.
        """
        for first in self._kept(frame.f_code):
            if first.check(frame.f_locals):
                manager = _GuardManager(first.check, frame, first.code)
                manager.id_matched_objs = {"magicache's copy": weakref.ref(Bound)}
                return manager.answer(None)
        return None


def _register_for_reset(code: CodeType) -> None:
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
    guard_manager: _GuardManager
    compile_id: object

    @property
    def trace_annotation(self) -> str:
        """torch reads this as it adds the entry. From 2.16 it gives no other sign of that."""
        self.guard_manager.is_new = False
        return "magicache"


class _GuardManager:
    def __init__(self, recheck: Recheck, frame: Frame, code: CodeType) -> None:
        self.original, self.code = weakref.ref(frame.f_code), code
        self.check = recheck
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
        reasons = ["a premise of the variant that magicache loaded does not hold"]
        return SimpleNamespace(result=False, verbose_code_parts=reasons, user_stack=None)

    def collect_diff_guard_sources(self) -> set[str]:
        return set()

    def populate_diff_guard_manager(self) -> None:
        """Our whole check stands in for Dynamo's reduced one, so there is nothing to reduce."""
