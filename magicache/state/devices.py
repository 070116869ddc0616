"""Name the GPU that a tensor is on in a way that all ranks of a job agree on.

Note [The current GPU]
Each rank makes its own GPU the current one. So that GPU is spelt without its index, and a load puts the new one in:

    torch.cuda.set_device(0); model(x)    # stored for "cuda"
    torch.cuda.set_device(3); model(x)    # a hit, which launches on cuda:3

Where the index itself may count, as after `x.device.index` or `x.to("cuda:0")`, it is a premise too.
"""

from __future__ import annotations

import torch


def current_gpu(starts_cuda: bool = False) -> int | None:
    """Return the index of the current GPU. If CUDA has not started, return None, or start it if `starts_cuda`."""
    return torch.cuda.current_device() if starts_cuda or torch.cuda.is_initialized() else None


def is_current_gpu(device: torch.device) -> bool:
    return device.index is not None and device.type == "cuda" and device.index == current_gpu()


def spelt(device: torch.device) -> str:
    """Return the name of a device, without the index if it is the current GPU. See Note [The current GPU]."""
    return "cuda" if is_current_gpu(device) else str(device)


def current_or(index: int) -> torch.device:
    """Return the current GPU, in place of the one that was current when a graph was stored.

    A process that has not started CUDA is not made to start it, and gets the stored `index`.
    """
    return torch.device("cuda", index if current_gpu() is None else current_gpu())
