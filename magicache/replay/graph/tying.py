"""Make the outputs of several autograd functions act as the outputs of one. See Note [Gradients across cuts]."""

from __future__ import annotations

from typing import Any

import torch

from magicache.torch_compat import frame_hook


class _Tie(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: object, *outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # An input that is returned as it is would become a view, to which the caller could not write.
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: object, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradients  # autograd has put zeros in place of those that are missing


frame_hook.shield(_Tie.backward.__code__)


def tie(*outputs: torch.Tensor) -> Any:
    """Return the same values, such that a backward from any of them gives a gradient of zeros to the others."""
    with torch.enable_grad():
        return _Tie.apply(*outputs)
