"""What a bound variant keeps of an object, to compare that of a later call with."""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from magicache.keys.values import describe


def weakly(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def same_description(value: object) -> Callable[[object], bool]:
    kept = describe(value)
    return lambda live: describe(live) == kept


def same_keys(mapping: Iterable[object]) -> Callable[[Any], bool]:
    if not any(isinstance(key, torch.Tensor | torch.nn.Module) for key in mapping):
        keys = list(mapping)
        return lambda live: list(live) == keys
    # Holding such keys would keep their memory, and comparing tensors would call their __eq__.
    kept = [(isinstance(key, torch.Tensor | torch.nn.Module), key) for key in mapping]
    same = [_same_object(weakref.ref(key)) if is_weak else _same_value(key) for is_weak, key in kept]
    return lambda live: len(live) == len(same) and all(map(operator.call, same, live))


def _same_object(kept: Callable[[], object]) -> Callable[[object], bool]:
    return lambda key: key is not None and kept() is key


def _same_value(kept: object) -> Callable[[object], bool]:
    return lambda key: type(key) is type(kept) and key == kept


def same_metadata(tensor: torch.Tensor) -> Callable[[torch.Tensor], bool]:
    """Of a tensor subclass."""
    kept = copy.deepcopy(tensor.__tensor_flatten__()[1])
    same = getattr(type(tensor), "__metadata_guard__", lambda before, now: before == now)
    return lambda live: same(kept, live.__tensor_flatten__()[1])
