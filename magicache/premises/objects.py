"""Observe one value portably: a tensor by its traits, anything else by its contents."""

from __future__ import annotations

import types
from collections.abc import Collection
from typing import Any

import torch

from magicache.errors import Unportable
from magicache.keys import devices, hidden
from magicache.keys.contents import contents
from magicache.keys.names import class_name, functions_in, home
from magicache.keys.values import describe, describe_class, digest, outline
from magicache.torch_compat import distributed, private, tensors


def fingerprint(value: object) -> str:
    """Fingerprint an object that Dynamo guards by identity or equality, and may then read freely."""
    if isinstance(value, torch.Tensor):
        return f"tensor {tensor_traits(value, None)}"
    try:
        return describe(value)
    except Unportable:
        return f"a {class_name(type(value))} #{contents(value)}"


def of_constant(value: object) -> str:
    """For what Dynamo reads with no source. Of a tensor, this has all that a trace may have asked."""
    if not isinstance(value, torch.Tensor):
        return fingerprint(value)
    facts = (
        private.is_view(value),
        value.is_leaf and value.grad is None,
        value.grad_fn is None,
        value.storage_offset(),
    )
    return f"a tensor #{digest(fingerprint(value), facts, value.untyped_storage().size())}"


def hashed(value: object) -> str:
    """For text that may be a secret. See Note [Hidden text]."""
    if isinstance(value, str | bytes):
        hidden.remember(value)
    return "unset" if value is None else f"#{digest(fingerprint(value))}"


def keys(mapping: Collection[object]) -> str:
    return describe([outline(key) for key in mapping]) if len(mapping) > 8 else f"[{', '.join(map(outline, mapping))}]"


def context(method: types.MethodType) -> str:
    """For a bound method of a context manager such as `torch.no_grad()`."""
    return f"{class_name(type(method.__self__))}({getattr(method.__self__, 'mode', '')})"


def has_tensors(value: object, depth: int = 8) -> bool:
    if isinstance(value, torch.Tensor | torch.nn.Module) or home(value).partition(".")[0] == "numpy":
        return True
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return depth > 0 and any(has_tensors(item, depth - 1) for item in items)


def tensor_traits(tensor: torch.Tensor, static: list[list[int | None]] | None) -> dict[str, Any]:
    """`static` has the sizes and strides that were traced, with None for the dynamic ones."""
    sizes, strides = list(tensor.shape), list(tensor.stride())
    if static is not None and len(sizes) == len(static[0]):
        sizes = [None if fixed is None else size for size, fixed in zip(sizes, static[0], strict=True)]
        strides = [None if fixed is None else stride for stride, fixed in zip(strides, static[1], strict=True)]
    return {
        "type": _tensor_type(tensor),
        "dtype": str(tensor.dtype),
        "device": devices.spelt(tensor.device),
        "requires_grad": tensor.requires_grad,
        "placements": distributed.layout(tensor),
        "size": sizes,
        "stride": strides,
        "dispatch keys": tensors.dispatch_keys(tensor),
    }


def _tensor_type(tensor: torch.Tensor) -> str:
    cls = type(tensor)
    name = cls.__name__ if cls in (torch.Tensor, torch.nn.Parameter) else describe_class(cls)
    hiding = tensors.hiding_attributes(tensor)
    return f"{name} with its own {', '.join(sorted(hiding))}" if hiding else name


def state_has_lr(optimizer: object) -> bool:
    """Whether new state starts from the learning rate, so that it matters when it is made."""
    return "lr" in next(functions_in(tensors.state_initializer(optimizer))).__code__.co_consts


def prepare_state(optimizer: object) -> bool:
    """Make an optimizer's missing state, on its parameters' device. Dynamo does so while it traces `step`."""
    initialize = next(functions_in(tensors.state_initializer(optimizer)))
    if not isinstance(optimizer, torch.optim.Optimizer) or not home(initialize).startswith("torch.optim."):
        raise Unportable("its state is made by code that is not torch's")
    for group in optimizer.param_groups:
        is_new_on_gpu = all((each.is_cuda or each.is_xpu) and each not in optimizer.state for each in group["params"])
        if "capturable" in group and is_new_on_gpu:
            group["capturable"] = True
    for parameter, state in optimizer.state.items():
        if "step" in state and state["step"].is_cpu:
            state["step"] = state["step"].to(parameter.device)
    for group in optimizer.param_groups:
        initialize(optimizer, group, *([] for _ in range(initialize.__code__.co_argcount - 2)))
    return True
