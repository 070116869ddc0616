"""Pickle a signature whole, for a child process. See Note [The signature of a call]."""

from __future__ import annotations

from typing import Any

import cloudpickle
import torch

from magicache.runtime.calls.signature import has_layout, placeholder
from magicache.runtime.weightless import Layout, Placeholders
from magicache.torch_compat import private, tensors

Reduced = tuple[Any, ...]  # as `__reduce__` returns it
placeholders = Placeholders()  # of all signatures that this process unpickles


class SignaturePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles each tensor as its layout, from which loading makes a placeholder."""

    def reducer_override(self, value: Any) -> Any:
        return self.reduce_tensor(value) if has_layout(value) else super().reducer_override(value)

    def reduce_tensor(self, tensor: torch.Tensor) -> Reduced:
        """Return the recipe for a tensor's placeholder, with the tensor's class, attributes and gradient."""
        with private.DisableTorchFunction():
            layout = Layout.of(tensor, tensor.device)
            gradient = tensor.grad if tensor.is_leaf else None
        state = (tensors.own_attributes(tensor), gradient)
        return _placeholder, (layout, type(tensor)), state, None, None, _set_state


def _placeholder(layout: Layout, cls: type[torch.Tensor]) -> torch.Tensor:
    return placeholder(placeholders, layout, cls)


def _set_state(tensor: torch.Tensor, state: tuple[dict[str, Any], torch.Tensor | None]) -> None:
    attributes, gradient = state
    vars(tensor).update(attributes)
    if gradient is not None:
        tensor.grad = gradient
