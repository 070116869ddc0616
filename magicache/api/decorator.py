"""`compile`: one decorator for classes, instances, methods and functions."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch

from magicache.api.arguments import checked_options, require
from magicache.api.copies import watch_for_copies
from magicache.api.entries import CompiledMethod, compiled_function, name_of
from magicache.config import Options, Settings
from magicache.errors import ConfigError
from magicache.policy import Policy

T = TypeVar("T")


@overload
def compile(
    target: None = None,
    /,
    *,
    backend: str | Callable[..., Any] = ...,
    mode: str | None = ...,
    options: Mapping[str, Any] | None = ...,
    dynamic: bool | None = ...,
    fullgraph: bool = ...,
    disable: bool = ...,
    name: str | None = ...,
    recompile_limit: int | None = ...,
    dynamic_arg_dims: Mapping[str, int | Sequence[int]] | None = ...,
    method_name: str | None = ...,
    model_tag: str | None = ...,
    enable_if: Callable[[], object] | None = ...,
    aot: bool | None = ...,
    extra_key: str | None = ...,
    split_blocks: bool | None = ...,
) -> Callable[[T], T]: ...
@overload
def compile(
    target: T,
    /,
    *,
    backend: str | Callable[..., Any] = ...,
    mode: str | None = ...,
    options: Mapping[str, Any] | None = ...,
    dynamic: bool | None = ...,
    fullgraph: bool = ...,
    disable: bool = ...,
    name: str | None = ...,
    recompile_limit: int | None = ...,
    dynamic_arg_dims: Mapping[str, int | Sequence[int]] | None = ...,
    method_name: str | None = ...,
    model_tag: str | None = ...,
    enable_if: Callable[[], object] | None = ...,
    aot: bool | None = ...,
    extra_key: str | None = ...,
    split_blocks: bool | None = ...,
) -> T: ...
def compile(
    target: object = None,
    /,
    *,
    backend: str | Callable[..., Any] = "inductor",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    disable: bool = False,
    name: str | None = None,
    recompile_limit: int | None = None,
    dynamic_arg_dims: Mapping[str, int | Sequence[int]] | None = None,
    method_name: str | None = None,
    model_tag: str | None = None,
    enable_if: Callable[[], object] | None = None,
    aot: bool | None = None,
    extra_key: str | None = None,
    split_blocks: bool | None = None,
) -> Any:
    """Compile `target` as `torch.compile` would, and keep the result for later processes.

    A class or an instance is changed in place and returned; for a function or a method, use what
    is returned. The keywords from `backend` to `recompile_limit` are torch's.

    Args:
        dynamic_arg_dims: Argument name, such as "x" or "batch.ids", to the dims that are dynamic at once.
        method_name: The method of a class or an instance to compile: `forward`, or `__call__` without one.
        model_tag: The name in logs and the CLI; the qualified name by default. It is not in the key.
        enable_if: Asked once, when decorating. If it gives false, the target is returned untouched.
        aot: Overrides MAGI_COMPILE_AOT for this target.
        extra_key: Added to the key, for what only you know that the result depends on.
        split_blocks: Compile equal blocks of a ModuleList once. None follows MAGICACHE_SPLIT_BLOCKS.
    """
    ours = (dynamic_arg_dims, aot, extra_key, model_tag, split_blocks)
    checked = checked_options(backend, mode, options, dynamic, fullgraph, *ours, name, recompile_limit)
    require("disable", disable, isinstance(disable, bool), "True or False")
    require("enable_if", enable_if, enable_if is None or callable(enable_if), "a callable that takes no arguments")
    require("method_name", method_name, method_name is None or isinstance(method_name, str), "a string")

    def decorate(target: object) -> Any:
        is_target = callable(target) or isinstance(target, classmethod) or hasattr(target, method_name or "forward")
        require("the target", target, is_target, "a class, a model, a method or a function")
        settings = Settings.from_environment()
        if disable or not Policy.of(settings).is_compiled or (enable_if is not None and not enable_if()):
            return target
        return _apply(target, method_name, checked, settings)

    return decorate if target is None else decorate(target)


magi_compile = compile


def _apply(target: object, method_name: str | None, options: Options, settings: Settings) -> Any:
    """Compile a function, a method, a class or an instance, and return what the user is to call from now on."""
    is_routine = inspect.isroutine(target) or isinstance(target, _ROUTINES)
    named = target if (is_routine and hasattr(target, "__qualname__")) or isinstance(target, type) else type(target)
    if isinstance(target, CompiledMethod):
        named = target.__wrapped__
    options = options.replace(tag=options.tag or name_of(named))
    if is_routine:
        if method_name not in (None, getattr(target, "__name__", None)):
            raise ConfigError(f"magicache.compile: method_name is for a class or an instance, not for {options.tag}")
        return _compiled(target, options, settings)
    name = method_name or ("forward" if hasattr(target, "forward") else "__call__")
    cls = target if isinstance(target, type) else type(target)
    is_defined = any(name in vars(base) for base in cls.__mro__) or name in getattr(target, "__dict__", ())
    if not is_defined or not callable(getattr(target, name)) or _is_unwritten_forward(getattr(target, name)):
        raise ConfigError(f"magicache.compile: {cls.__qualname__} has no method {name!r}; give its name as method_name")
    if isinstance(target, type):
        setattr(target, name, _compiled(inspect.getattr_static(target, name), options, settings, is_method=True))
        return target
    is_method = isinstance(inspect.getattr_static(target, name), types.FunctionType)
    is_method = is_method and name not in getattr(target, "__dict__", ())
    # A class's own __copy__ would carry an attribute over to the copy. That of fx.GraphModule does not.
    copies_itself = hasattr(cls, "__copy__") and not isinstance(target, torch.fx.GraphModule)
    if name == "__call__" or not hasattr(target, "__dict__") or (is_method and copies_itself):
        return _compile_through_class(target, name, options, settings)
    if is_method:
        vars(target)[name] = CompiledMethod(target, getattr(cls, name), options, settings, follows=name)
    else:
        vars(target)[name] = _compiled(getattr(target, name), options, settings)
    watch_for_copies(target)
    return target


_ROUTINES = (staticmethod, classmethod, functools.partial, functools._lru_cache_wrapper, CompiledMethod)


def _compiled(routine: Any, options: Options, settings: Settings, is_method: bool = False) -> Any:
    if isinstance(routine, staticmethod | classmethod):
        return type(routine)(_compiled(routine.__func__, options, settings))
    if isinstance(routine, CompiledMethod):
        return CompiledMethod(routine.__self__, routine._function, options, settings, routine._follows)
    if isinstance(routine, types.MethodType):
        return CompiledMethod(routine.__self__, routine.__func__, options, settings)
    return compiled_function(routine, options, settings, is_method)


def _is_unwritten_forward(method: object) -> bool:
    return getattr(method, "__func__", method) is torch.nn.Module.forward


def _compile_through_class(target: object, name: str, options: Options, settings: Settings) -> Any:
    """Give this one object a subclass of its own, with the compiled method.

    This is for cases where an attribute of the instance will not do: Python looks for `__call__` on the class.
    """
    base: Any = getattr(type(target), "_magicache_base", type(target))

    def reduce(self: object, protocol: object) -> tuple[Any, ...]:
        return (_blank, (base, name, vars(options)), *object.__reduce_ex__(self, 4)[2:])

    members = {
        "__slots__": (),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "_magicache_base": base,
    }
    members[name] = _compiled(inspect.getattr_static(base, name), options, settings, is_method=True)
    if base.__reduce_ex__ is object.__reduce_ex__ and base.__reduce__ is object.__reduce__:
        members["__reduce_ex__"] = reduce
    try:
        target.__class__ = type(base)(base.__name__, (base,), members)
    except (TypeError, AttributeError):  # an object of a built-in or frozen class
        return compiled_function(getattr(target, name), options, settings, is_method=False)
    return target


def _blank(base: Any, name: str, fields: dict[str, Any]) -> Any:
    """Make the empty object that a pickle or a copy then fills, with its method compiled again."""
    target, settings = base.__new__(base), Settings.from_environment()
    is_compiled = Policy.of(settings).is_compiled
    return _compile_through_class(target, name, Options(**fields), settings) if is_compiled else target
