"""Describe the traits of a tensor that a trace depends on, which are all but its values."""

from __future__ import annotations

from typing import Any

import torch

from magicache.fingerprint.values import describe_class
from magicache.state import devices, layouts
from magicache.torch_compat import tensors


def tensor_traits(tensor: torch.Tensor, static: list[list[int | None]] | None) -> dict[str, Any]:
    """Return a tensor's traits as JSON. `static` has the traced sizes and strides, with None for the dynamic ones."""
    sizes, strides = list(tensor.shape), list(tensor.stride())
    if static is not None and [sizes, strides] != static and len(sizes) == len(static[0]):
        sizes = [None if fixed is None else size for size, fixed in zip(sizes, static[0], strict=True)]
        strides = [None if fixed is None else stride for stride, fixed in zip(strides, static[1], strict=True)]
    return {
        "type": _tensor_type(tensor),
        "dtype": str(tensor.dtype),
        "device": devices.spelt(tensor.device),
        "requires_grad": tensor.requires_grad,
        "placements": layouts.layout(tensor),
        "size": sizes,
        "stride": strides,
        "dispatch keys": tensors.dispatch_keys(tensor),
    }


def _tensor_type(tensor: torch.Tensor) -> str:
    cls = type(tensor)
    name = cls.__name__ if cls in (torch.Tensor, torch.nn.Parameter) else describe_class(cls)
    hiding = tensors.hiding_attributes(tensor)
    return f"{name} with its own {', '.join(sorted(hiding))}" if hiding else name
