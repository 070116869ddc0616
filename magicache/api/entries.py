"""What stands in place of a compiled function or method."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from magicache.config import Options, Settings
from magicache.keys.names import home
from magicache.keys.owners import is_library
from magicache.runtime.call import dispatcher_for
from magicache.torch_compat import frame_hook, tensors, torch_compile
from magicache.torch_compat.trampoline import trampoline


def compiled_function(function: Callable[..., Any], options: Options, settings: Settings, is_method: bool) -> Any:
    """A function that calls `function` through the cache."""
    function = original_of(function)
    if options.dynamic_arg_dims:
        from magicache.api.dynamic_dims import check_names

        check_names(function, options.dynamic_arg_dims)
    return entry_for(function, options, settings, not is_traced_from_the_top(function), is_method)


def original_of(function: Any) -> Any:
    is_entry = isinstance(function, types.FunctionType) and function.__globals__ is globals()
    return function._magicache_original if is_entry else function


def is_traced_from_the_top(target: object) -> bool:
    """Whether Dynamo would start at this frame. Else it needs a trampoline to call it from."""
    function = target.__func__ if isinstance(target, types.MethodType) else target
    if not isinstance(function, types.FunctionType):
        return False
    path = function.__code__.co_filename
    return not (torch_compile.is_skipped(path) if home(function).startswith("torch.") else is_library(function))


def name_of(target: object) -> str:
    """The call of a module is known by the module's class."""
    is_call = getattr(target, "__name__", "") in torch_compile.CALLS_OF_A_MODULE and hasattr(target, "__self__")
    named = type(target.__self__) if is_call else target  # type: ignore[attr-defined]
    return getattr(named, "__qualname__", type(target).__qualname__)


def entry_for(function: Any, options: Options, settings: Settings, needs_frame: bool, is_method: bool = False) -> Any:
    """If it `needs_frame`, the first frame is a trampoline that takes `function` as its first argument."""
    start = trampoline(name_of(function), is_method) if needs_frame else function
    declared, extra_key = options.dynamic_arg_dims, options.extra_key
    is_cached = settings.mode not in ("off", "eager")
    run = dispatcher_for(options, settings).run if is_cached else _plain_runner(function, options, settings)
    first = (function,) * needs_frame
    if code := getattr(start, "__code__", None):
        frame_hook.entry_codes[id(code)] = code
    undeclared = frame_hook.Call(options.tag, list)
    if declared:
        from magicache.api.dynamic_dims import declared_dims

    def entry(*args: Any, **kwargs: Any) -> Any:
        # Inside another compile this is inlined. Reading extra_key makes that compile depend on it.
        if torch.compiler.is_dynamo_compiling() and len(extra_key) >= 0:
            return function(*args, **kwargs)
        if not declared:
            return run(start, first + args, kwargs, undeclared)
        dims = functools.partial(declared_dims, function, declared, args, kwargs)
        return run(start, first + args, kwargs, frame_hook.Call(options.tag, dims))

    frame_hook.shield(entry.__code__)
    functools.update_wrapper(entry, function, updated=("__dict__",) if isinstance(function, types.FunctionType) else ())
    entry._magicache_original = function  # type: ignore[attr-defined]
    return entry


def plain_compile(target: Any, options: Options) -> Any:
    arguments = {name: getattr(options, name) for name in ("backend", "mode", "dynamic", "fullgraph")}
    return torch_compile.original(target, options=options.options or None, **arguments)


def _plain_runner(function: Callable[..., Any], options: Options, settings: Settings) -> Callable[..., Any]:
    compiled = function if settings.mode == "eager" else plain_compile(function, options)

    def run(start: object, args: Any, kwargs: Any, call: frame_hook.Call) -> Any:
        for tensor, dim in call.dynamic_dims():
            tensors.mark_dynamic(tensor, dim)
        return compiled(*(args if start is function else args[1:]), **kwargs)

    return run


class CompiledMethod:
    """A compiled method of one object. Unlike a closure, it follows the object into copies and pickles.

    With `follows`, it stands for whatever the object's class has under that name, also after a patch.
    """

    def __init__(self, owner: object, function: Any, options: Options, settings: Settings, follows: str = "") -> None:
        self.__self__ = owner
        self._options, self._settings, self._follows = options, settings, follows
        self._adopt(function)

    def _adopt(self, function: Any) -> None:
        self.__func__ = compiled_function(function, self._options, self._settings, is_method=True)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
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
    if settings.mode == "eager":
        return types.MethodType(function, owner)
    return CompiledMethod(owner, function, Options(**fields), settings, follows)
