"""The entry points that take the place of a compiled function or method."""

from __future__ import annotations

import copy
import functools
import os
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from magicache.api.copies import Rebindable, watch_for_copies
from magicache.api.dynamic_dims import check_names, declared_dims
from magicache.config import WARM_UP_VARIABLE, Options, Settings
from magicache.cpython.trampoline import trampoline
from magicache.policy import Policy
from magicache.record import Record
from magicache.runtime import unsupported
from magicache.state import demands
from magicache.store import Store
from magicache.torch_compat import tensors, torch_compile
from magicache.torch_compat.protocols import Function

missing_from_torch: Exception | None = None
try:
    from magicache.runtime.call import dispatcher_for
    from magicache.runtime.calls.recorder import Recorder
    from magicache.runtime.entry_call import EntryPoint
    from magicache.runtime.weightless import builds
    from magicache.state import as_if_imported
    from magicache.state.owners import Owner, is_library, is_programs, owner_of
    from magicache.torch_compat import frame_hook
except unsupported.MISSING_NAME as error:
    missing_from_torch = error


class Cached(Record):
    """What `warm_up` has to know of an entry point."""

    tag: str
    store: Store
    is_method: bool


cached_entries: weakref.WeakKeyDictionary[Any, Cached] = weakref.WeakKeyDictionary()
kept_for_warm_up: list[object] = []  # until the script has ended, under `magicache run --warm-up`


def compiled_function(function: Callable[..., Any], options: Options, settings: Settings, is_method: bool) -> Any:
    """Return a function that calls `function` through the cache."""
    function = original_of(function)
    if options.dynamic_arg_dims:
        check_names(function, options.dynamic_arg_dims)
    return entry_for(function, options, settings, not is_traced_from_the_top(function), is_method)


def original_of(function: Any) -> Any:
    """Return what an entry point calls. Any other callable is returned as it is."""
    is_entry = isinstance(function, types.FunctionType) and function.__globals__ is globals()
    return function._magicache_original if is_entry else function


def forwarding_to(call: Callable[..., Any]) -> Any:
    """Return a function that calls `call`. Pickled by value, it needs nothing of magicache but what `call` needs."""

    def compile_wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    compile_wrapper.__code__ = without_our_path(compile_wrapper.__code__)
    frame_hook.shield(compile_wrapper.__code__)
    return compile_wrapper


@functools.cache
def without_our_path(code: types.CodeType) -> types.CodeType:
    """Return a copy of the code that names no file. What torch saves has the files of the code that it traced."""
    return code.replace(co_filename=torch_compile.WRAPPER_FILE)


def is_traced_from_the_top(target: object) -> bool:
    """Say whether Dynamo would start tracing at the target's own frame. If not, a trampoline has to call it."""
    function = target.__func__ if isinstance(target, types.MethodType) else target
    if missing_from_torch or not isinstance(function, types.FunctionType):
        return False
    path = function.__code__.co_filename
    return not (torch_compile.is_skipped(path) if owner_of(function) is Owner.TORCH else is_library(function))


def name_of(target: object) -> str:
    """Return the qualified name of a target. The call of a module is named after the module's class."""
    is_call = getattr(target, "__name__", "") in torch_compile.CALLS_OF_A_MODULE and hasattr(target, "__self__")
    named = type(target.__self__) if is_call else target  # type: ignore[attr-defined]
    return getattr(named, "__qualname__", type(target).__qualname__)


def entry_for(
    function: Any,
    options: Options,
    settings: Settings,
    needs_frame: bool,
    is_method: bool = False,
    recipe: object = None,
) -> Any:
    """Return the entry point that takes the place of `function`.

    If it `needs_frame`, the first frame is a trampoline that takes `function` as its first argument.
    `recipe` is recorded with its calls, and says how to make such an entry point again.
    """
    policy = Policy.of(settings)
    demand = policy.is_cached and demands.of_torchs_wrapper()
    if demand:
        unsupported.leave_to_torch(demand, policy)
    if not policy.is_cached or missing_from_torch or demand:
        entry = _plain_entry(function, options, policy)
    else:
        as_if_imported.prepare_process(is_programs)
        entry = _cached_entry(function, options, settings, needs_frame, is_method, recipe)
    if not missing_from_torch:
        frame_hook.shield(entry.__code__)
    updated = ("__dict__",) if isinstance(function, types.FunctionType) else ()
    functools.update_wrapper(entry, function, updated=updated)
    entry._magicache_original = function
    return entry


def _cached_entry(
    function: Function, options: Options, settings: Settings, needs_frame: bool, is_method: bool, recipe: object
) -> Any:
    start, first = (trampoline(name_of(function), is_method), (function,)) if needs_frame else (function, ())
    declared, extra_key = options.dynamic_arg_dims, options.extra_key
    dispatcher = dispatcher_for(options, settings)
    if code := getattr(start, "__code__", None):
        frame_hook.entry_codes[id(code)] = code

    def dims_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[torch.Tensor, int]]:
        return declared_dims(function, declared, args[len(first) :], kwargs) if declared else []

    recording_to = dispatcher.store if settings.record_calls else None
    point = EntryPoint(
        options.tag, Recorder(recording_to, options.tag, function, len(first), is_method, recipe), dims_of
    )
    run = dispatcher.run

    def entry(*args: Any, **kwargs: Any) -> Any:
        # Inside another compile this is inlined. Reading extra_key makes that compile depend on it.
        if torch.compiler.is_dynamo_compiling() and len(extra_key) >= 0:
            return function(*args, **kwargs)
        if builds:
            args, kwargs = builds[-1].arguments(function, args, kwargs)
        depth = frame_hook.transform_depth()
        # A graph of the backend `eager` enters and leaves autocast and vmap by plain calls, which an exception skips.
        with frame_hook.dispatch_keys_restored():
            try:
                return run(point, start, first + args, kwargs)
            finally:
                frame_hook.leave_transforms(depth)

    cached_entries[entry] = Cached(options.tag, dispatcher.store, is_method)
    if os.environ.get(WARM_UP_VARIABLE):
        kept_for_warm_up.append(entry)
    return entry


def _plain_entry(function: Function, options: Options, policy: Policy) -> Any:
    """Return an entry point that bypasses the cache. It calls torch.compile's wrapper, or the function uncompiled."""
    is_eager = not policy.is_compiled
    if missing_from_torch and policy.is_cached:
        unsupported.report(missing_from_torch, policy)
        is_eager = policy.runs_uncompiled
    compiled = function if is_eager else unsupported.plain_compile(function, options)
    declared = options.dynamic_arg_dims

    def entry(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        if declared:
            for tensor, dim in declared_dims(function, declared, args, kwargs):
                tensors.mark_dynamic(tensor, dim)
        return compiled(*args, **kwargs)

    return entry


class CompiledMethod(Rebindable):
    """A compiled method of one object. Unlike a closure, it follows the object into copies and pickles.

    With `follows`, it stands for whatever the object's class has under that name, also after a patch.
    """

    def __init__(
        self, owner: object, function: object, options: Options, settings: Settings, follows: str = ""
    ) -> None:
        self.__self__ = owner
        self._options, self._settings, self._follows = options, settings, follows
        self._adopt(function)

    def _adopt(self, function: Any) -> None:
        self.__func__ = compiled_function(function, self._options, self._settings, is_method=True)
        self._function = function

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if self._follows and (function := getattr(type(self.__self__), self._follows)) is not self._function:
            self._adopt(function)
        return self.__func__(self.__self__, *args, **kwargs)

    @property
    def __wrapped__(self) -> types.MethodType:
        return types.MethodType(self.__func__._magicache_original, self.__self__)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__defaults__", "__kwdefaults__", "__annotations__"):
            raise AttributeError(f"a compiled method has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"<compiled method {name_of(self._function)} of a {type(self.__self__).__qualname__}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledMethod:
        twin = memo[id(self)] = object.__new__(CompiledMethod)
        vars(twin).update(vars(self), __self__=copy.deepcopy(self.__self__, memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # Settings are left out: they belong to the process that loads the pickle.
        spaces = (vars(cls) for cls in type(self.__self__).__mro__)
        names = (name for space in spaces for name, value in space.items() if value is self._function)
        method = self._follows or next(names, self._function)
        return _unpickled, (self.__self__, method, vars(self._options), self._follows)


def _unpickled(owner: object, method: Any, fields: dict[str, Any], follows: str) -> Callable[..., Any]:
    function = getattr(type(owner), method) if isinstance(method, str) else method
    settings = Settings.from_environment()
    if not Policy.of(settings).is_compiled:
        return types.MethodType(function, owner)
    if follows:
        watch_for_copies(owner)
    return CompiledMethod(owner, function, Options(**fields), settings, follows)
