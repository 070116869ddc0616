"""Give a shallow copy of a compiled instance compiled methods of its own.

A compiled method is an attribute of its instance, so a copy of `__dict__` would go on calling the original's weights.
`copy.copy` and `nn.DataParallel` each look up one method on the instance in order to copy it. These take its place.
"""

from __future__ import annotations

import copy
import functools
import sys
from types import MethodType, SimpleNamespace
from typing import Any

from magicache.torch_compat.torch_compile import REPLICATE


class Rebindable:
    """Marks an attribute that belongs to the object `__self__`, so that a copy of that object gets one of its own."""

    __self__: Any


def watch_for_copies(owner: object) -> None:
    """Make `copy.copy` and `nn.DataParallel` bind the compiled methods of `owner` to each copy that they make."""
    vars(owner)["__reduce_ex__"] = functools.partial(_reduce, owner)
    if hasattr(type(owner), REPLICATE):
        vars(owner)[REPLICATE] = functools.partial(_replicate, owner)


def _reduce(owner: object, protocol: int) -> Any:
    parts = type(owner).__reduce_ex__(owner, protocol)  # type: ignore[call-arg]
    if isinstance(parts, str) or sys._getframe(1).f_code is not copy.copy.__code__:
        return parts  # pickle and deepcopy copy the attributes too
    return _rebound, (copy.copy(SimpleNamespace(__reduce_ex__=lambda _: parts)), owner)


def _replicate(owner: object) -> Any:
    return _rebound(getattr(type(owner), REPLICATE)(owner), owner)


def _rebound(twin: object, owner: object) -> Any:
    for name, value in list(vars(twin).items()):
        if isinstance(value, Rebindable) and value.__self__ is owner:
            own = vars(twin)[name] = object.__new__(type(value))
            vars(own).update(vars(value), __self__=twin)
        # under MAGICACHE_MODE=eager, unpickling gives a plain method
        elif isinstance(value, MethodType) and value.__self__ is owner:
            vars(twin)[name] = MethodType(value.__func__, twin)
    watch_for_copies(twin)
    return twin
