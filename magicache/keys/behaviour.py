"""Deep fingerprints, for code that runs while compiling with no guard on what it calls or reads.

Custom passes, a custom op's backward and `allow_in_graph` functions are such code.
"""

from __future__ import annotations

import types
from typing import TYPE_CHECKING

import torch

from magicache.keys import hidden
from magicache.keys.values import digest
from magicache.torch_compat import operators

if TYPE_CHECKING:
    from magicache.keys.walk import Walk


def behaviour(value: object, *, pure: bool = True) -> str:
    """Fingerprint all that `value` can do. With `pure`, code that reads the outside world is Unportable."""
    found = digest(_walked(value, pure).parts)
    if isinstance(value, types.FunctionType):
        hidden.remember_object(found, value)
    return found


def user_parts(value: object) -> list[object]:
    """The outermost objects in `value` that are not a library's: the value itself, or what it wraps."""
    found: list[object] = []
    _walked(value, pure=False, user_parts=found)
    return found


def reached_from(value: object) -> set[int]:
    """The ids of all objects whose contents are in the fingerprint of `value`."""
    return set(_walked(value, pure=False).seen)


def tensors_in(value: object) -> dict[str, torch.Tensor]:
    """Those that `value` can reach, by the names under which `behaviour` remembers them."""
    return _walked(value, pure=True).tensors


def operator_behaviour(name: str) -> str:
    """Fingerprint what tracing a custom op, `namespace::name`, depends on."""
    return behaviour(operators.find(name))


def _walked(value: object, pure: bool, user_parts: list[object] | None = None) -> Walk:
    from magicache.keys.walk import Walk  # most hits need none

    walk = Walk(pure, user_parts)
    walk.run(value)
    return walk
