"""Let a backward reuse the memory of saved tensors, and still allow `retain_graph=True`.

Note [Donated buffers]
Inductor saves memory by writing gradients over tensors that were saved for the backward. That is safe only if the
backward runs once. torch compiles a backward at its first call, when it knows whether the graph is retained. magicache
compiles it together with the forward, so it always allows the overwriting, and makes copies when the graph is retained:

    loss.backward(retain_graph=True)    # works on copies of the tensors that it overwrites
    loss.backward()                     # works in place
"""

from __future__ import annotations

from typing import Any

import torch

from magicache.replay.graph.autograd import is_graph_retained
from magicache.torch_compat.protocols import BoxedFunction


def copying_if_retained(backward: BoxedFunction, overwritten: list[int]) -> BoxedFunction:
    """Wrap `backward` so that it gets copies of the inputs that it overwrites, whenever it may be run again."""

    def run(inputs: list[Any]) -> Any:
        if is_graph_retained():
            for index in overwritten:
                inputs[index] = copied(inputs[index])
        return backward(inputs)

    return run if overwritten else backward


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy with the same strides, which a kernel relies on."""
    return tensor.as_strided((span_of(tensor),), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def span_of(tensor: torch.Tensor) -> int:
    """Return how many elements of its storage a tensor spans, from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
