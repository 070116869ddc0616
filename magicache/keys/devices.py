"""Which GPU a tensor is on, said so that the ranks of a job agree.

Note [The current GPU]
Each rank makes its own GPU the current one. So that GPU is spelt without its index, and a load puts the new one in:

    torch.cuda.set_device(0); model(x)    # stored for "cuda"
    torch.cuda.set_device(3); model(x)    # a hit, which launches on cuda:3

Where the index itself may count, as after `x.device.index` or `x.to("cuda:0")`, it is a premise too.
"""

from __future__ import annotations

import torch


def current_gpu(starts_cuda: bool = False) -> int | None:
    return torch.cuda.current_device() if starts_cuda or torch.cuda.is_initialized() else None


def is_current_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and device.index is not None and device.index == current_gpu()


def spelt(device: torch.device) -> str:
    return "cuda" if is_current_gpu(device) else str(device)


def current_or(index: int) -> torch.device:
    """What was the current GPU when it was stored. A process that has not started CUDA is not made to."""
    return torch.device("cuda", index if current_gpu() is None else current_gpu())
