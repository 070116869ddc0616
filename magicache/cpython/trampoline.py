"""Make a frame to call a function from.

Dynamo skips a top frame that is torch's own, but traces such a function when another frame calls it.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any


def _call(_magicache_target: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    return _magicache_target(*args, **kwargs)


def _call_method(
    _magicache_target: Callable[..., Any], _magicache_self: object, /, *args: object, **kwargs: object
) -> Any:
    return _magicache_target(_magicache_self, *args, **kwargs)


@functools.cache
def trampoline(name: str, is_method: bool) -> Callable[..., Any]:
    """Return a function with this name that calls its first argument.

    Dynamo counts recompiles and dynamic shapes by code object and name, so each target gets its own.
    """
    code = (_call_method if is_method else _call).__code__
    return types.FunctionType(code.replace(co_name=name, co_qualname=name), globals())
