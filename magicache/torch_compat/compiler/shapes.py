"""Tell Dynamo what is dynamic: what the user declared, and what earlier processes saw change."""

from __future__ import annotations

import contextlib
import copy
import inspect
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import pgo
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from magicache.torch_compat.protocols import Frame

_MARKS = ("_dynamo_weak_dynamic_indices", "_has_dynamo_dim_marking")


@contextlib.contextmanager
def marked_dynamic(dims: list[tuple[torch.Tensor, int]]) -> Iterator[None]:
    """Mark the tensors for this compile only. The weak mark lets Dynamo specialize sizes 0 and 1."""
    before = {
        id(part): (part, {name: copy.copy(vars(part)[name]) for name in _MARKS if name in vars(part)})
        for tensor, _ in dims
        for part in _parts(tensor)
    }
    for tensor, dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    try:
        yield
    finally:
        for part, marks in before.values():
            for name in _MARKS:
                vars(part).pop(name, None)
            vars(part).update(marks)


def history(frame: Frame, may_store: Callable[[str], bool]) -> bytes:
    """The sizes that Dynamo has seen this frame called with, from which it decides what to make dynamic."""
    return pickle.dumps(sorted(item for item in _seen(frame).items() if may_store(item[0])))


def recall(frame: Frame, stored: bytes) -> None:
    seen = _seen(frame)
    for name, entry in pickle.loads(stored):
        seen[name] |= entry


def _seen(frame: Frame) -> Any:
    by_closure = "closure" in inspect.signature(pgo.CodeId.make).parameters
    identity = pgo.CodeId.make(frame.f_code, frame.closure) if by_closure else pgo.CodeId.make(frame.f_code)
    return pgo.get_code_state()[identity].automatic_dynamic


def _parts(tensor: object) -> Iterator[torch.Tensor]:
    if isinstance(tensor, torch.Tensor):
        yield tensor
        if is_traceable_wrapper_subclass(tensor):
            for name in tensor.__tensor_flatten__()[0]:
                yield from _parts(getattr(tensor, name))
