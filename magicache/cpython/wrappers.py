"""Tell what a wrapper holds. All code that looks through a partial, a method, a descriptor or a closure asks here."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

BOUND_NATIVELY = (types.BuiltinFunctionType, types.MethodWrapperType)  # each has a `__self__`


class _Layout(NamedTuple):
    """The attributes of one kind of wrapper."""

    callables: tuple[str, ...]  # that it calls. The first is the one that it stands for
    arguments: tuple[str, ...] = ()  # that it passes to them


_LAYOUTS: dict[type, _Layout] = {
    staticmethod: _Layout(("__func__",)),
    classmethod: _Layout(("__func__",)),
    types.MethodType: _Layout(("__func__",), ("__self__",)),
    property: _Layout(("fget", "fset", "fdel")),
    types.DynamicClassAttribute: _Layout(("fget", "fset", "fdel")),
    functools.cached_property: _Layout(("func",)),
    functools.partial: _Layout(("func",), ("args", "keywords")),
    functools.partialmethod: _Layout(("func",), ("args", "keywords")),
    functools.singledispatchmethod: _Layout(("func", "dispatcher")),
    functools._lru_cache_wrapper: _Layout(("__wrapped__",)),
}
_WRAPPERS = tuple(_LAYOUTS)
_NO_LAYOUT = _Layout(())


def is_wrapper(value: object) -> bool:
    """Say whether this is a partial, a bound method, a descriptor or a cached function. A closure is a function."""
    return issubclass(type(value), _WRAPPERS)


def is_plain_wrapper(value: object) -> bool:
    """Say whether it is a wrapper and no instance of a subclass, which may have code and state of its own."""
    return type(value) in _LAYOUTS


def is_cached_function(value: object) -> bool:
    return type(value) is functools._lru_cache_wrapper


def wrapped_callables(wrapper: object) -> list[Any]:
    """Return what a wrapper calls, which for a property may be None. Any other value gives an empty list."""
    return [getattr(wrapper, name) for name in _layout_of(wrapper).callables]


def bound_arguments(wrapper: object) -> list[Any]:
    """Return what a wrapper passes on: the `self` of a method, or the tuple and the dict of a partial."""
    return [getattr(wrapper, name) for name in _layout_of(wrapper).arguments]


def held_by(value: object) -> list[Any]:
    """Return all that a wrapper holds, or the cells and the defaults of a function."""
    if type(value) is not types.FunctionType:
        layout = _layout_of(value)
        return [getattr(value, name) for name in layout.callables + layout.arguments]
    if value.__closure__ is None:
        return defaults_of(value)
    return [*cell_values(value.__closure__), *defaults_of(value), *_registered_with(value)]


def innermost(value: object) -> Any:
    """Return the callable that a stack of wrappers stands for. Any other value is returned as it is."""
    while type(value) is not types.FunctionType and is_wrapper(value):
        value = getattr(value, _layout_of(value).callables[0])
    return value


def functions_in(value: object, depth: int = 6) -> Iterator[types.FunctionType]:
    """Yield the Python functions behind a value, through wrappers and through the closures of decorators."""
    if type(value) is types.FunctionType:
        # Dynamo wraps some of torch's methods at its first compile, which a hit never sees.
        if not str(value.__globals__.get("__name__")).startswith("torch._dynamo"):
            yield value
        inner = [*cell_values(value.__closure__), *_registered_with(value)]
    else:
        inner = wrapped_callables(value)
    for item in inner:
        if depth and item is not value:
            yield from functions_in(item, depth - 1)


def unbound_call(function: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Any], dict[str, Any]]:
    """Return the call that a call of partials and bound methods comes down to."""
    while True:
        if type(function).__call__ is functools.partial.__call__:
            function, args, kwargs = function.func, [*function.args, *args], function.keywords | kwargs
        elif type(function) in (types.MethodType, staticmethod):
            function, args = function.__func__, [*bound_arguments(function), *args]
        else:
            return function, args, kwargs


def cell_values(cells: Iterable[types.CellType] | None) -> Iterator[Any]:
    """Yield what each cell of a closure holds, or None for an empty one."""
    for cell in cells or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield None


def defaults_of(function: types.FunctionType) -> list[Any]:
    """Return the default values of a function's positional and keyword-only parameters."""
    by_keyword = function.__kwdefaults__
    return [*(function.__defaults__ or ()), *(by_keyword.values() if by_keyword else ())]


def _registered_with(function: types.FunctionType) -> Iterable[Any]:
    """Return the implementations of a `singledispatch` function."""
    is_dispatcher = function.__globals__ is vars(functools)
    return vars(function).get("registry", {}).values() if is_dispatcher else ()


def _layout_of(value: object) -> _Layout:
    if not is_wrapper(value):
        return _NO_LAYOUT
    return _LAYOUTS.get(type(value)) or next(_LAYOUTS[cls] for cls in type(value).__mro__ if cls in _LAYOUTS)
