"""Find the tensors in the arguments of a call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from magicache.cpython.names import home

_CONTAINERS = (list, tuple, dict)
_DEEPEST = 8  # of containers within containers


def leaves_of(value: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield what is in an argument, through lists, tuples and dicts, each with a name. None of its code is run."""
    return _leaves(value, name, _DEEPEST, set())


def _leaves(value: Any, name: str, depth: int, entered: set[int]) -> Iterator[tuple[str, Any]]:
    if not (depth and issubclass(type(value), _CONTAINERS)) or id(value) in entered:
        yield name, value
        return
    entered.add(id(value))
    base: Any = next(base for base in _CONTAINERS if issubclass(type(value), base))
    items = dict.values(value) if base is dict else base.__iter__(value)
    for index, item in enumerate(items):  # a key may be a secret, so a position stands for it
        yield from _leaves(item, f"{name}[{index}]", depth - 1, entered)
    entered.discard(id(value))


def leaves(values: Iterable[object]) -> list[Any]:
    """Return what is in these arguments, looking through lists, tuples and dicts."""
    found: list[object] = []
    for value in values:
        if issubclass(type(value), list | tuple | dict):
            found += leaves(dict.values(value) if isinstance(value, dict) else value)  # type: ignore[arg-type]
        else:
            found.append(value)
    return found


def tensors_in(value: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor in an argument with its name, and the parameters and buffers of each module in it."""
    for path, leaf in leaves_of(value, name):
        if isinstance(leaf, torch.Tensor):
            yield path, leaf
        elif isinstance(leaf, torch.nn.Module) and "_modules" in vars(leaf):
            yield from _tensors_of_module(leaf, "" if path == "self" else path)


def has_tensors(value: object) -> bool:
    """Say whether Dynamo would find a reason to trace: a tensor, a module or one of numpy's values."""
    leaves = (leaf for _, leaf in leaves_of(value))
    return any(isinstance(leaf, torch.Tensor | torch.nn.Module) or _is_numpys(leaf) for leaf in leaves)


def _is_numpys(value: object) -> bool:
    return home(value).partition(".")[0] == "numpy"


def _tensors_of_module(top: torch.nn.Module, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Go through the modules in the order of `named_modules`, whose nested generators take several times as long."""
    pending: list[tuple[str, Any]] = [(f"{prefix}." if prefix else "", top)]
    seen = {id(None)}
    while pending:
        path, module = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield path + name, tensor
        if children := module._modules:
            pending += [(f"{path}{name}.", child) for name, child in children.items()][::-1]
