"""Find the tensors that `dynamic_arg_dims` names in a call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from magicache.errors import ConfigError
from magicache.state.arguments import leaves_of


def check_names(function: Callable[..., Any], declared: Mapping[str, object]) -> None:
    """Raise ConfigError if `dynamic_arg_dims` names an argument that the function does not take."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for path in declared:
        if path.partition(".")[0] not in parameters:
            names = ", ".join(name for name in parameters if name != "self")
            raise ConfigError(f"dynamic_arg_dims names {path!r}, but the arguments are: {names}")


def declared_dims(
    function: Callable[..., Any], declared: Mapping[str, tuple[int, ...]], args: Any, kwargs: Any
) -> list[tuple[torch.Tensor, int]]:
    """Return each tensor and dim of this call that is declared dynamic.

    An argument that is left out or None has none.
    """
    arguments = {**kwargs, **inspect.signature(function).bind_partial(*args, **kwargs).arguments}
    found = []
    for path, dims in declared.items():
        name, *steps = path.split(".")
        value = arguments.get(name)
        for step in steps:
            value = _step(value, step, path)
        tensors = list(_tensors(value))
        if not tensors and value is not None and not isinstance(value, list | tuple | Mapping):
            raise ConfigError(f"dynamic_arg_dims names {path!r}, whose type is {type(value).__name__}, not Tensor")
        for tensor in tensors:
            for dim in dims:
                if not -tensor.dim() <= dim < tensor.dim():
                    raise ConfigError(
                        f"dynamic_arg_dims[{path!r}] has dim {dim}, but its shape is {list(tensor.shape)}"
                    )
                found.append((tensor, dim % tensor.dim()))
    return found


def _step(value: Any, step: str, path: str) -> Any:
    try:
        if value is None:
            return None
        if isinstance(value, Mapping):
            return value[step]
        return value[int(step)] if step.lstrip("-").isdigit() else getattr(value, step)
    except (LookupError, AttributeError, TypeError):
        raise ConfigError(f"dynamic_arg_dims names {path!r}, but the {type(value).__name__} has no {step!r}") from None


def _tensors(value: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in an argument, also through a mapping that is no dict, such as a tokenizer's output."""
    for _, leaf in leaves_of(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, Mapping):
            yield from _tensors(list(leaf.values()))
