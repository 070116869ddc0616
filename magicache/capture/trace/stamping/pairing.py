"""Pair each object of one block with its counterpart in another, if the two blocks are built alike."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Iterable
from typing import Any

import torch

from magicache.cpython.names import is_immutable
from magicache.cpython.wrappers import held_by
from magicache.fingerprint.tensors import tensor_traits
from magicache.torch_compat import private

_SCALARS = frozenset({type(None), bool, int, float, str})
_VALUES = _SCALARS | {bytes, complex, range, torch.Size, torch.dtype, torch.device}
_DICTS = (dict, collections.OrderedDict)
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Pairing:
    """Says which objects of a second block stand where those of the first do.

    An object that both have in the same place is shared. Any other is a block's own, and has one counterpart.
    """

    def __init__(self) -> None:
        self.own: dict[int, tuple[Any, Any]] = {}  # by the id of the first block's object: it, and its counterpart
        self.counterparts: set[int] = set()  # the ids of the second block's own objects
        self.differing: set[str] = set()  # the attributes of modules that hold another scalar, such as `layer_idx`
        self._shared: set[int] = set()

    def counterpart(self, value: object) -> Any:
        """Return what the second block has in the place of this object of the first."""
        return self.own[id(value)][1] if id(value) in self.own else value

    def add(self, first: object, second: object) -> bool:
        """Pair two objects and all that they hold. Say whether they are alike, and agree with the earlier pairs."""
        if type(first) is not type(second):
            return False
        if type(first) in _VALUES:
            return first is second or repr(first) == repr(second)
        if id(first) in self.own:
            return self.own[id(first)][1] is second
        if id(first) in self.counterparts or id(second) in self.counterparts or id(second) in self.own:
            return False
        if first is second:
            self._shared.add(id(first))
            return True
        if id(first) in self._shared or id(second) in self._shared:
            return False
        self.own[id(first)] = (first, second)
        self.counterparts.add(id(second))
        return self._add_parts(first, second)

    def _add_parts(self, first: Any, second: Any) -> bool:
        cls = type(first)
        if cls in _DICTS:
            return self._add_keys(first, second) and self._add_all(first.values(), second.values())
        if cls in (list, tuple):
            return len(first) == len(second) and self._add_all(first, second)
        if cls in (set, frozenset):
            return self._add_keys(first, second)
        if cls in (types.MethodType, functools.partial):
            return self._add_all(held_by(first), held_by(second))
        if cls is types.FunctionType:
            return self._add_functions(first, second)
        if cls is types.CellType:
            return self.add(first.cell_contents, second.cell_contents)
        if cls in _PLAIN_TENSORS:
            return self._add_tensors(first, second)
        return _has_all_in_its_dict(cls) and self._add_attributes(first, second)

    def _add_all(self, firsts: Iterable[object], seconds: Iterable[object]) -> bool:
        return all(map(self.add, firsts, seconds))

    def _add_keys(self, first: Any, second: Any) -> bool:
        """Pair the keys of two dicts, or the members of two sets. They must be equal, and in the same order."""
        return list(first) == list(second) and self._add_all(first, second)

    def _add_functions(self, first: types.FunctionType, second: types.FunctionType) -> bool:
        parts = ("__code__", "__qualname__", "__name__", "__closure__", "__defaults__", "__kwdefaults__", "__dict__")
        has_same_parts = all(self.add(getattr(first, name), getattr(second, name)) for name in parts)
        return has_same_parts and first.__globals__ is second.__globals__

    def _add_tensors(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        if first.layout != torch.strided or second.layout != torch.strided or first.is_nested or second.is_nested:
            return False
        if _traits(first) != _traits(second) or not self.add(vars(first), vars(second)):
            return False
        return not first.is_leaf or self.add(first.grad, second.grad)

    def _add_attributes(self, first: object, second: object) -> bool:
        firsts, seconds = object.__getattribute__(first, "__dict__"), object.__getattribute__(second, "__dict__")
        if not isinstance(first, torch.nn.Module):
            return self.add(firsts, seconds)
        if list(firsts) != list(seconds):
            return False
        self.own[id(firsts)] = (firsts, seconds)
        self.counterparts.add(id(seconds))
        for name, value in firsts.items():
            if self.add(value, seconds[name]):
                continue
            # Dynamo itself looks at a module's private attributes and its mode, where no instruction shows that.
            if name.startswith("_") or name == "training" or not {type(value), type(seconds[name])} <= _SCALARS:
                return False
            self.differing.add(name)
        return True


def _traits(tensor: torch.Tensor) -> object:
    """Return all that a trace can ask of a real tensor, but for its attributes and its gradient."""
    flags = (tensor.is_leaf, tensor.is_inference(), tensor.retains_grad, private.is_view(tensor))
    return tensor_traits(tensor, None), tensor.storage_offset(), flags


def _has_all_in_its_dict(cls: Any) -> bool:
    """Say whether the instances of a class have no state but their `__dict__`."""
    if cls is types.SimpleNamespace:
        return True
    bases = cls.__mro__[:-1]
    is_written_in_python = not any(map(is_immutable, bases)) and cls.__new__ is object.__new__
    has_slots = any(vars(base).get("__slots__") for base in bases)
    return bool(cls.__dictoffset__) and is_written_in_python and not has_slots
