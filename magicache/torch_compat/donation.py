"""Let a backward reuse the memory of saved tensors, and still allow `retain_graph=True`.

Note [Donated buffers]
Inductor writes gradients over tensors that were saved for the backward, which halves the peak memory of some steps.
torch decides that at the first backward. Ours is compiled before that, so it always does, and copies where it must not:

    loss.backward(retain_graph=True)    # works on copies of the tensors that it overwrites
    loss.backward()                     # works in place
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Program = Callable[[list[Any]], Any]


def sparing(backward: Program, overwritten: list[int]) -> Program:
    def run(inputs: list[Any]) -> Any:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            for index in overwritten:
                inputs[index] = copied(inputs[index])
        return backward(inputs)

    return run if overwritten else backward


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, which a kernel relies on."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span if tensor.numel() else 0,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
