"""How a later call checks a premise again. It compares with the live object of the first call, not with a fingerprint.

A premise with no recheck is checked once in a process, where Dynamo would not notice a later change either.
"""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from magicache.fingerprint.depths import Depth, fingerprint
from magicache.state import layouts
from magicache.torch_compat import tensors


class Recheck(NamedTuple):
    """One way to check a premise on later calls.

    `test` is an expression over the value `v`, the argument `a`, the observation `w` and the constant `c`.
    """

    name: str
    test: str
    keep: Callable[[Any], Any] = lambda value: value  # makes `c` of the value at the first call


def _weakly(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _same_description(value: object) -> Callable[[object], bool]:
    kept = fingerprint(value, Depth.STATELESS)
    return lambda live: fingerprint(live, Depth.STATELESS) == kept


def _same_keys(mapping: Iterable[object]) -> Callable[[Any], bool]:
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


def _same_metadata(tensor: torch.Tensor) -> Callable[[torch.Tensor], bool]:
    """Return a test that a tensor subclass has the metadata that this one has now."""
    kept = copy.deepcopy(tensor.__tensor_flatten__()[1])
    same = getattr(type(tensor), "__metadata_guard__", lambda before, now: before == now)
    return lambda live: same(kept, live.__tensor_flatten__()[1])


def _copy_if_mutable(value: object) -> object:
    return copy.deepcopy(value) if type(value) in (list, set) else value


ONCE = Recheck("once", "")
IDENTITY = Recheck("identity", "{v} is {c}")
# Holding a model or a tensor would keep its memory for as long as the code lives.
WEAK_IDENTITY = Recheck("weak identity", "{c}() is {v} is not None", _weakly)
EQUALITY = Recheck("equality", "{v} is {c} or type({v}) is type({c}) and {v} == {c}", _copy_if_mutable)
ITEMS = Recheck("items", "{v} == {c}", dict)
CODE = Recheck("code", "{v}.__code__ is {c}", lambda function: function.__code__)
FINGERPRINT = Recheck("fingerprint", "{c}({v})", _same_description)
NOT_NONE = Recheck("not None", "{v} is not None")
TRUTH = Recheck("truth", "{v}")
LENGTH = Recheck("length", "len({v}) == {w}")
KEYS = Recheck("keys", "{c}({v})", _same_keys)
MEMBERSHIP = Recheck("membership", "({a} in {v}) is {w}")
HASATTR = Recheck("hasattr", "hasattr({v}, {a}) is {w}")
HOOKS = Recheck("hooks", "{c}({v}) == {w}", lambda module: tensors.hook_layout)
TENSOR_GUARDS = Recheck("tensor guards", "")  # torch's own check, of all tensors together and in C++
MARKS = Recheck("marks", "not {v}.__dict__ or {c}({v}, {a})", lambda tensor: tensors.marks_within)
METADATA = Recheck("metadata", "{c}({v})", _same_metadata)
SPEC = Recheck("spec", "{c}({v})", layouts.same_spec)
LAYOUT = Recheck("layout", "{c}({v}) == {w}", lambda tensor: layouts.layout)

BY_NAME = {value.name: value for value in list(globals().values()) if isinstance(value, Recheck)}
