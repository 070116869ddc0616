"""Tell Dynamo which sizes are dynamic, and read what it has seen of a frame's arguments."""

from __future__ import annotations

import contextlib
import copy
import inspect
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import pgo

from magicache.torch_compat.compiler.aot_autograd import DYNAMIC_MARK
from magicache.torch_compat.protocols import Frame
from magicache.torch_compat.tensors import with_inner_tensors

# Dynamo's record of what one argument has been: a number or sizes, or that those have varied. `|=` merges two.
Seen = Any
_MARKS = ("_dynamo_weak_dynamic_indices", "_has_dynamo_dim_marking")
_GROWING = (operator.mul, operator.pow, operator.lshift)
_INT64_END = 2**63
_USUAL_SIZE_END = 2**31


@contextlib.contextmanager
def marked_dynamic(dims: list[tuple[torch.Tensor, int]]) -> Iterator[None]:
    """Mark the tensors for this compile only. The weak mark lets Dynamo specialize sizes 0 and 1."""
    with _attributes_restored([tensor for tensor, _ in dims], _MARKS):
        for tensor, dim in dims:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        yield


def is_marked_by_a_graph(tensor: torch.Tensor) -> bool:
    """Say whether the graph that made this tensor has told the next frame that some of its dims are dynamic."""
    return bool(vars(tensor).get(DYNAMIC_MARK))


@contextlib.contextmanager
def without_marks_of_graphs(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Hide those marks for this compile only."""
    with _attributes_restored(tensors, (DYNAMIC_MARK,)):
        for tensor in tensors:
            for part in with_inner_tensors(tensor):
                vars(part).pop(DYNAMIC_MARK, None)
        yield


@contextlib.contextmanager
def _attributes_restored(tensors: list[torch.Tensor], names: tuple[str, ...]) -> Iterator[None]:
    parts = [part for tensor in tensors for part in with_inner_tensors(tensor)]
    before = [{name: copy.copy(vars(part)[name]) for name in names if name in vars(part)} for part in parts]
    try:
        yield
    finally:
        for part, attributes in zip(parts, before, strict=True):
            for name in names:
                vars(part).pop(name, None)
            vars(part).update(attributes)


def seen_by_dynamo(frame: Frame) -> dict[str, Seen]:
    """Return the live table, by source, from which Dynamo decides what to make dynamic in this frame."""
    by_closure = "closure" in inspect.signature(pgo.CodeId.make).parameters
    identity = pgo.CodeId.make(frame.f_code, frame.closure) if by_closure else pgo.CodeId.make(frame.f_code)
    return pgo.get_code_state()[identity].automatic_dynamic


def is_of_a_tensor(seen: Seen) -> bool:
    return isinstance(seen.size, tuple)


def guard_against_overflow(module: torch.fx.GraphModule) -> bool:
    """Guard that each product of dynamic integers fits in 64 bits, and say whether they all do now.

    A kernel computes such a product in 64 bits. With static integers, Python would have computed it exactly.
    """
    examples = [(node, node.meta.get("example_value")) for node in module.graph.nodes]
    tensors = (value for _, value in examples if isinstance(value, torch.Tensor) and not value.is_nested)
    sizes = {size.node.expr for tensor in tensors for size in tensor.shape if isinstance(size, torch.SymInt)}
    for node, value in examples:
        if node.target not in _GROWING or not isinstance(value, torch.SymInt) or value.node.hint is None:
            continue
        is_product_of_sizes = node.target is operator.mul and value.node.expr.free_symbols <= sizes
        if is_product_of_sizes and abs(value.node.hint) < _USUAL_SIZE_END:
            continue
        if not -_INT64_END < value < _INT64_END:  # asking is what adds a guard
            return False
    return True
