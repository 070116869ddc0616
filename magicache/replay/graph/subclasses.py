"""Take DTensors apart for a lowered graph, and put its results together again.

Note [Subclasses around a graph]
A lowered graph knows only plain tensors. As AOTAutograd does, a call passes the parts of each subclass in its place:

    DTensor(local, mesh, size=(s0, 8))    # is passed as `local, mesh, s0`, and a result is wrapped from such values

So a result gets the mesh of the rank that runs the graph. Where torch keeps the mesh in the subclass's context, that is
this rank's too: see Note [Stored meshes].
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from magicache.artifacts.records import Leaf, Slot, Subclass
from magicache.premises.guard_helpers import is_async_result
from magicache.torch_compat.protocols import BoxedFunction

_Unwrap = Callable[[Any], Sequence[Any]]


def unwrapping_inputs(program: BoxedFunction, slots: list[Slot]) -> BoxedFunction:
    """Return a program that takes subclasses, for one that takes their parts."""
    unwraps = [*map(_unwrapper, slots)]

    def run(inputs: list[Any]) -> Sequence[Any]:
        flat = [*itertools.chain.from_iterable(map(operator.call, unwraps, inputs)), *inputs[len(unwraps) :]]
        inputs.clear()
        return program(flat)

    return run


def wrapping_outputs(program: BoxedFunction, slots: list[Slot]) -> BoxedFunction:
    """Return a program that returns subclasses, for one that returns their parts. Further results are passed on."""

    def run(inputs: list[Any]) -> Sequence[Any]:
        flat = iter(program(inputs))
        outputs = [_wrapped(slot, flat) for slot in slots]
        return [*outputs, *flat]

    return run


def _unwrapper(slot: Slot) -> _Unwrap:
    if isinstance(slot, Leaf):
        return _leaf_unwrapper(slot)
    sizes, strides = _dynamic_dims(slot.size), _dynamic_dims(slot.stride)
    if len(slot.parts) > 1 and all(part == Leaf() for part in slot.parts.values()) and not (sizes or strides):
        return operator.attrgetter(*slot.parts)  # the usual case, which each parameter meets on each call
    parts = [(name, _unwrapper(part)) for name, part in slot.parts.items()]

    def unwrap(tensor: Any) -> Sequence[Any]:
        flat = [value for name, unwrap_part in parts for value in unwrap_part(getattr(tensor, name))]
        return [*flat, *map(tensor.size, sizes), *map(tensor.stride, strides)]

    return unwrap


def _leaf_unwrapper(leaf: Leaf) -> _Unwrap:
    def unwrap(value: Any) -> Sequence[Any]:
        if leaf.is_awaited and is_async_result(value):
            value = value.trigger_wait()
        if not (leaf.sizes or leaf.strides):
            return (value,)
        return [value, *map(value.size, leaf.sizes), *map(value.stride, leaf.strides)]

    return unwrap


def _dynamic_dims(sizes: tuple[int | None, ...]) -> list[int]:
    return [dim for dim, size in enumerate(sizes) if size is None]


def _wrapped(slot: Slot, flat: Iterator[Any]) -> Any:
    """Make the value of one slot from the next of a graph's results."""
    if isinstance(slot, Leaf):
        value = next(flat)
        for _ in slot.sizes + slot.strides:
            next(flat)
        return value
    parts = {name: _wrapped(part, flat) for name, part in slot.parts.items()}
    size, stride = _filled(slot.size, flat), _filled(slot.stride, flat)
    if slot.size_from:
        size = parts[slot.size_from].size()
    if slot.stride_from:
        stride = parts[slot.stride_from].stride()
    return slot.cls.__tensor_unflatten__(parts, slot.context, size, stride)  # type: ignore[attr-defined]


def _filled(sizes: tuple[int | None, ...], flat: Iterator[Any]) -> tuple[Any, ...]:
    return tuple(next(flat) if size is None else size for size in sizes) if None in sizes else sizes


def tangent_parts(gradient: Any, slot: Slot) -> list[Any]:
    """Return a gradient as the backward graph expects it: in plain tensors, laid out as when it was traced."""
    if not isinstance(gradient, torch.Tensor):
        return [gradient]
    gradient = _laid_out(_coerced(gradient, slot), *slot.memory)
    if isinstance(slot, Leaf):
        return [gradient]
    return [value for name, part in slot.parts.items() for value in tangent_parts(getattr(gradient, name), part)]


def _coerced(gradient: Any, slot: Slot) -> Any:
    """Return a gradient with the class and the context that were traced. A DTensor is redistributed for that."""
    cls, context = (slot.cls, slot.context) if isinstance(slot, Subclass) else (torch.Tensor, None)
    has_class = type(gradient) is cls
    if has_class and (cls is torch.Tensor or gradient.__tensor_flatten__()[1] == context):
        return gradient
    coerce = getattr(gradient, "__coerce_same_metadata_as_tangent__", None)
    coerced = coerce and (coerce(context) if has_class else coerce(context, cls))
    if coerced is None:
        expected = "a plain gradient" if cls is torch.Tensor else f"a gradient that is a {cls.__name__}"
        raise RuntimeError(f"This backward was compiled for {expected} and got a {type(gradient).__name__}")
    return coerced


def _laid_out(gradient: Any, memory_format: Any, size: Any, stride: Any) -> Any:
    if memory_format is not None:
        is_right = gradient.is_contiguous(memory_format=memory_format)
        return gradient if is_right else gradient.contiguous(memory_format=memory_format)
    if gradient.shape == size and gradient.stride() == stride:
        return gradient
    return gradient.new_empty_strided(size, stride).copy_(gradient)
