"""Random generators for a backward that recomputes random ops, as under activation checkpointing.

Each op has one generator for forward and one for backward, with the same seed. While every forward is followed by its
backward, the two stay in step by themselves. Only calls in another order read or set a generator's state, which is
not allowed while a CUDA graph is being captured.
"""

from __future__ import annotations

import itertools

import torch

from magicache.torch_compat import private


class Generators:
    """Holds the generators of one graph, and keeps those of the backward in step with those of the forward."""

    def __init__(self, devices: list[int]) -> None:
        self._devices = devices
        self.of_forward: list[torch.Generator] = []
        self.of_backward: list[torch.Generator] = []
        self._calls = itertools.count()
        self._next_backward = 0  # the call whose numbers `of_backward` would draw now
        # For each call that may still run backward, the states that its forward began with, if they had to be saved.
        self._states: dict[int, list[torch.Tensor]] = {}

    def before_forward(self) -> int:
        """Return the number of this call. Save the generators' states if its backward is not the next one due."""
        if not self.of_forward:
            self._seed()
        call = next(self._calls)
        self._states[call] = [] if call == self._next_backward else [g.get_state() for g in self.of_forward]
        return call

    def before_backward(self, call: int, is_retained: bool) -> None:
        """Put the backward's generators into the states that the forward of this call began with."""
        is_in_order = call == self._next_backward
        if self._states.get(self._next_backward) == [] and (is_retained or not is_in_order):
            self._states[self._next_backward] = [generator.get_state() for generator in self.of_backward]
        if not is_in_order:
            for generator, state in zip(self.of_backward, self._states[call], strict=True):
                generator.set_state(state)
        if not is_retained:
            del self._states[call]
        self._next_backward = call + 1

    def _seed(self) -> None:
        """Seed the generators as torch does, so that one `manual_seed` gives the same numbers cold and warm."""
        with private.no_dispatch_modes():
            seeds = torch.randint(0, torch.iinfo(torch.int64).max, (len(self._devices),), device="cpu").tolist()
        defaults = [torch.cuda.default_generators[device] for device in self._devices]
        self.of_backward, self.of_forward = (
            [default.clone_state().manual_seed(seed) for default, seed in zip(defaults, seeds, strict=True)]
            for _ in range(2)
        )
