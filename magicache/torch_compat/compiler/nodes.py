"""What the nodes of Dynamo's graphs stand for, and how to make a graph that a backend takes for one of Dynamo's."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import fx
from torch._ops import OperatorBase, OpOverloadPacket
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

ANY_OPERATOR = (OperatorBase, OpOverloadPacket)
SET_GRAD_MODE = torch._C._set_grad_enabled
CLOSE_AUTOCAST = torch.amp.autocast_mode._exit_autocast
_OPEN_AUTOCAST = torch.amp.autocast_mode._enter_autocast
_CHANGES_NO_STATE = re.compile(r"_?(check|assert|sym_|constrain|log_api_usage|lazy_load).*")
_RESHAPING = frozenset(
    """resize_ resize_as_ as_strided_ squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ set_ detach_ requires_grad_
    resize_storage_bytes_ retain_grad setattr""".split()
)


def example(node: object) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def storage(node: fx.Node) -> int | None:
    value = example(node)
    while torch.utils._python_dispatch.is_traceable_wrapper_subclass(value):
        value = getattr(value, value.__tensor_flatten__()[0][0])
    return value.untyped_storage()._cdata if isinstance(value, torch.Tensor) and value.layout == torch.strided else None


def was_written(value: torch.Tensor) -> bool:
    return value.is_inference() or value._version > 0


def is_known_in_advance(value: object, is_view_of_input: bool) -> bool:
    """Whether a compiled graph that returns this value gives just what the example shows."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or free_unbacked_symbols(value):
            return False
        offset = value.storage_offset()
        return is_view_of_input or (type(offset) is int and offset == 0)
    return isinstance(value, torch.SymInt) and not free_unbacked_symbols(value)


def changes_examples(node: fx.Node) -> bool:
    """Whether the node changes a tensor's traits in place. The examples of earlier nodes then show the new ones."""
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    return node.op.startswith("call_") and (name in _RESHAPING or node.kwargs.get("out") is not None)


def reads_a_float_argument(node: fx.Node) -> bool:
    return isinstance(example(node), torch.SymFloat) and all(arg.op == "placeholder" for arg in node.all_input_nodes)


def opens_autocast(node: fx.Node) -> bool:
    return node.target is _OPEN_AUTOCAST


def is_for_effect(node: fx.Node) -> bool:
    """Whether it takes no tensor and gives no value."""
    takes_tensor = any(isinstance(example(argument), torch.Tensor) for argument in node.all_input_nodes)
    return not takes_tensor and not isinstance(example(node), torch.Tensor | torch.SymInt | torch.SymFloat | tuple)


def step_of_state(node: fx.Node) -> int | None:
    """1 if it enters a mode, -1 if it leaves one, and None if it may set anything. Autocast and grad mode give 0."""
    name = getattr(node.target, "__name__", str(node.target))
    is_followed = node.target in (SET_GRAD_MODE, _OPEN_AUTOCAST, CLOSE_AUTOCAST)
    is_arithmetic = isinstance(example(node), torch.SymBool | bool | int | float) and node.all_input_nodes
    if found := re.search(r"(increment|enter|push)|decrement|exit|pop", name) if node.op == "call_function" else None:
        return 0 if is_followed else 1 if found[1] else -1
    return 0 if is_followed or is_arithmetic or not is_for_effect(node) or _CHANGES_NO_STATE.fullmatch(name) else None


def add_input(graph: fx.Graph, like: fx.Node) -> fx.Node:
    """A placeholder for the value of a node of another graph."""
    node, is_input = graph.placeholder(like.name), like.op == "placeholder"
    node.meta = dict(like.meta) if is_input else {"example_value": example(like)}
    node._dynamo_source = getattr(like, "_dynamo_source", None) if is_input else None
    return node


def as_part_of(whole: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    module = fx.GraphModule(whole, graph)
    module.meta.update(whole.meta)
    module._param_name_to_source = {}
    return module


def input_for_backend(value: object) -> Any:
    """An example, in the fake mode that Dynamo has made for the backend."""
    mode = torch._guards.TracingContext.get().fake_mode
    return mode.from_tensor(value) if isinstance(value, torch.Tensor) else value
