"""Observe one value portably: a tensor by its traits, anything else by its contents."""

from __future__ import annotations

import types
from collections.abc import Collection
from typing import Any

import torch

from magicache.cpython.names import class_name, home
from magicache.cpython.wrappers import functions_in
from magicache.errors import Unportable
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.values import listing
from magicache.torch_compat import tensors


def keys(mapping: Collection[object], in_any_order: object = None) -> str:
    """Fingerprint the keys of a mapping, by default in their order."""
    described = [fingerprint(key, Depth.OUTLINE) for key in mapping]
    described = sorted(described) if in_any_order else described
    return listing("[", described, "]") if len(described) > 8 else f"[{', '.join(described)}]"


def subclass_metadata(tensor: Any) -> str:
    """Fingerprint what `__tensor_flatten__` returns besides the names of the inner tensors."""
    return fingerprint(tensor.__tensor_flatten__()[1], Depth.EVERYTHING)


def context(method: types.MethodType) -> str:
    """Return the class and the mode of the context manager, such as `torch.no_grad()`, that a method is bound to."""
    return f"{class_name(type(method.__self__))}({getattr(method.__self__, 'mode', '')})"


def state_has_lr(optimizer: object) -> bool:
    """Say whether an optimizer's new state starts from the learning rate, so that it matters when it is made."""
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
