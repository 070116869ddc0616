"""Describe a call so that another process can compile it: all that a compile depends on, but not the tensors' values.

Note [The signature of a call]
A signature has the arguments as they are, and the thread's state, such as grad mode and autocast. Pickling it keeps the
structure of the arguments, and writes only the layout of each tensor:

    SignaturePickler(file).dump(CallSignature.of(frame))    # {"ids": tensor}  becomes  {"ids": int64[2, 128] on cuda:0}
    signature = pickle.load(file)                           # in another process: {"ids": a placeholder}
    signature.enter_state()
    function(*signature.args, **signature.kwargs)           # compiles the variant that the real call will load

Tensors that shared a storage share one again, and marks on their dims are kept. See Note [Placeholders].
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Self

import cloudpickle
import torch

from magicache.keys import process_state
from magicache.record import Record
from magicache.runtime.weightless import Layout, Placeholders
from magicache.torch_compat import private, tensors
from magicache.torch_compat.protocols import Frame

Reduced = tuple[Any, ...]  # as `__reduce__` returns it
placeholders = Placeholders()  # of all signatures that this process loads


class CallSignature(Record):
    """The arguments of one call, and the state in which it was made. See Note [The signature of a call]."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: list[Callable[[], object]]

    @classmethod
    def of(cls, frame: Frame) -> Self:
        """Describe the call that this thread is making, whose frame has not begun to run."""
        code, values = frame.f_code, frame.f_locals
        names = inspect.getargs(code)
        positional, keyword_only = names.args[: code.co_argcount], names.args[code.co_argcount :]
        args = [values[name] for name in positional] + [*values.get(names.varargs or "", ())]
        kwargs = {name: values[name] for name in keyword_only} | values.get(names.varkw or "", {})
        return cls(tuple(args), kwargs, process_state.setters())

    def enter_state(self) -> None:
        """Give this process and thread the state of the call, for good."""
        for setter in self.state:
            setter()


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


def has_layout(value: Any) -> bool:
    """Say whether this is a tensor that a `Layout` describes.

    Any other, such as a sparse tensor or a wrapper subclass, pickles itself by way of the tensors that it holds.
    """
    if not issubclass(type(value), torch.Tensor) or private.is_traceable_wrapper_subclass(value):
        return False
    with private.DisableTorchFunction():
        return value.layout == torch.strided and not (value.is_quantized or value.is_nested)


def _placeholder(layout: Layout, cls: type[torch.Tensor]) -> torch.Tensor:
    tensor = placeholders.make(layout)
    if type(tensor) is cls:
        return tensor
    with torch.inference_mode(layout.is_inference), torch.enable_grad():
        if not layout.is_leaf:
            return tensor.as_subclass(cls)
        return tensors.leaf_of_class(cls, tensor)


def _set_state(tensor: torch.Tensor, state: tuple[dict[str, Any], torch.Tensor | None]) -> None:
    attributes, gradient = state
    vars(tensor).update(attributes)
    if gradient is not None:
        tensor.grad = gradient
