"""An op that exists only once a compiled function has imported this module."""

import torch


@torch.library.custom_op("late::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)
