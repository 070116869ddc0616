"""Observe one value portably: a tensor by its traits, anything else by its contents."""

from typing import Any

import torch

from magicache.errors import Unportable
from magicache.keys import distributed
from magicache.keys.behaviour import behaviour
from magicache.keys.names import class_name
from magicache.keys.values import describe, describe_class


def fingerprint(value: Any) -> str:
    """Fingerprint an object that Dynamo guards by identity or equality, and may then read freely."""
    if isinstance(value, torch.Tensor):
        return f"tensor {tensor_traits(value, None)}"
    try:
        return describe(value)
    except Unportable:
        return f"a {class_name(type(value))} #{behaviour(value)}"


def tensor_traits(tensor: torch.Tensor, static: list[list[int | None]] | None) -> dict[str, Any]:
    """`static` has the sizes and strides that were traced, with None for the dynamic ones."""
    sizes, strides = list(tensor.shape), list(tensor.stride())
    if static is not None and len(sizes) == len(static[0]):
        sizes = [None if fixed is None else size for size, fixed in zip(sizes, static[0], strict=True)]
        strides = [None if fixed is None else stride for stride, fixed in zip(strides, static[1], strict=True)]
    return {
        "type": _tensor_type(tensor),
        "dtype": str(tensor.dtype),
        "device": str(tensor.device),
        "requires_grad": tensor.requires_grad,
        "placements": distributed.layout(tensor),
        "size": sizes,
        "stride": strides,
        "dispatch keys": torch._C._dispatch_keys(tensor).raw_repr(),
    }


def _tensor_type(tensor: torch.Tensor) -> str:
    cls = type(tensor)
    name = cls.__name__ if cls in (torch.Tensor, torch.nn.Parameter) else describe_class(cls)
    hiding = [own for own in vars(tensor) if own == "_is_param" or hasattr(torch.Tensor, own)]
    return f"{name} with its own {', '.join(sorted(hiding))}" if hiding else name
