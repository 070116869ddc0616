"""Describe a call so that another process can compile it: all that a compile depends on, but not the tensors' values.

Note [The signature of a call]
A signature has the arguments, and the modes of the thread, such as grad mode and autocast. It is written with the
structure of the arguments, and with only the layout of each tensor:

    {"ids": tensor}    # becomes {"ids": int64[2, 128] on cuda:0}, and where it is read, {"ids": a placeholder}

Tensors that shared a storage share one again, and marks on their dims are kept. See Note [Placeholders].
A child in the background gets it whole, as a pickle. A record has it as JSON, without the model and the user's text.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch

from magicache.runtime.weightless import Layout, Placeholders
from magicache.torch_compat import private, tensors
from magicache.torch_compat.protocols import Frame

_AUTOCAST_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    """The modes that a program enters around a call."""

    grad: bool
    inference: bool
    autocast: dict[str, str]  # the dtype for each type of device on which it is enabled

    @classmethod
    def current(cls) -> Self:
        devices = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        autocast = {device: dtype_name(torch.get_autocast_dtype(device)) for device in devices}
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device in _AUTOCAST_DEVICES:
                if device in self.autocast:
                    stack.enter_context(torch.autocast(device, getattr(torch, self.autocast[device])))
                elif torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            yield


class CallSignature(NamedTuple):
    """The arguments of one call, and the modes in which it was made. See Note [The signature of a call]."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modes: Modes

    @classmethod
    def of(cls, frame: Frame) -> Self:
        """Describe the call that this thread is making, whose frame has not begun to run."""
        code, values = frame.f_code, frame.f_locals
        names = inspect.getargs(code)
        positional, keyword_only = names.args[: code.co_argcount], names.args[code.co_argcount :]
        args = [values[name] for name in positional] + [*values.get(names.varargs or "", ())]
        kwargs = {name: values[name] for name in keyword_only} | values.get(names.varkw or "", {})
        return cls(tuple(args), kwargs, Modes.current())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_layout(value: Any) -> bool:
    """Say whether this is a tensor that a `Layout` describes.

    Any other, such as a sparse tensor or a wrapper subclass, pickles itself by way of the tensors that it holds.
    """
    if not issubclass(type(value), torch.Tensor) or private.is_traceable_wrapper_subclass(value):
        return False
    with private.DisableTorchFunction():
        return value.layout == torch.strided and not (value.is_quantized or value.is_nested)


def placeholder(placeholders: Placeholders, layout: Layout, cls: type[torch.Tensor]) -> torch.Tensor:
    """Return a tensor of this class and layout."""
    tensor = placeholders.make(layout)
    if type(tensor) is cls:
        return tensor
    with torch.inference_mode(layout.is_inference), torch.enable_grad():
        if not layout.is_leaf:
            return tensor.as_subclass(cls)
        return tensors.leaf_of_class(cls, tensor)
