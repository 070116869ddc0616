"""Tell what the nodes of Dynamo's graphs stand for, and make graphs that a backend takes for Dynamo's."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from magicache.torch_compat.compiler import dynamo
from magicache.torch_compat.tensors import inner_tensors

SET_GRAD_MODE = torch._C._set_grad_enabled
CLOSE_AUTOCAST = torch.amp.autocast_mode._exit_autocast
_OPEN_AUTOCAST = torch.amp.autocast_mode._enter_autocast
_CHANGES_NO_STATE = re.compile(r"_?(check|assert|sym_|constrain|log_api_usage|lazy_load).*")
_RESHAPING = frozenset(
    """resize_ resize_as_ as_strided_ squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ set_ detach_ requires_grad_
    resize_storage_bytes_ retain_grad setattr""".split()
)


def example(node: object) -> Any:
    """Return the fake value that Dynamo computed for a node, or None."""
    return getattr(node, "meta", {}).get("example_value")


def storage(node: fx.Node) -> int | None:
    """Return a number that identifies the storage of a node's example, or None if it has no storage."""
    value = example(node)
    while parts := inner_tensors(value):
        value = next(iter(parts.values()))
    return value.untyped_storage()._cdata if _has_storage(value) else None


def _has_storage(value: object) -> bool:
    """Say whether this is a tensor with a storage.

    A sparse tensor has none, and neither has the wrapper that a torch.func transform puts around a tensor.
    """
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and not torch._C._functorch.is_functorch_wrapped_tensor(value)


def requires_grad(node: fx.Node) -> bool:
    return isinstance(value := example(node), torch.Tensor) and value.requires_grad


def values_read_by(node: fx.Node) -> list[fx.Node]:
    """Return the arguments on whose values the node's result may depend."""
    if node.op == "output" or node.target in ("size", "stride", "numel"):
        return []
    is_batch_norm = node.target is torch.nn.functional.batch_norm and len(node.args) > 5
    statistics = node.args[1:3] if is_batch_norm and node.args[5] is True else ()  # which training only updates
    return [argument for argument in node.all_input_nodes if argument not in statistics]


def results_of(node: fx.Node) -> list[fx.Node]:
    """Return the tensors into which a node may put what it computes. One that gives no tensor may write to any."""
    if isinstance(example(node), torch.Tensor):
        return [node]
    return node.all_input_nodes[:1] if node.target is operator.setitem else node.all_input_nodes


def is_transformed() -> bool:
    """Say whether the frame runs under a torch.func transform or forward-mode AD."""
    return torch._C._functorch.peek_interpreter_stack() is not None or torch.autograd.forward_ad._current_level >= 0


def is_known_in_advance(value: object, is_view_of_input: bool) -> bool:
    """Say whether a compiled graph that returns this value gives just what the example shows."""
    if isinstance(value, torch.Tensor):
        if not _has_storage(value) or value.is_nested or free_unbacked_symbols(value):
            return False
        if value.requires_grad and value.is_leaf:  # such as a view that was taken under no_grad
            return False
        offset = value.storage_offset()
        return is_view_of_input or (type(offset) is int and offset == 0)
    return isinstance(value, torch.SymInt) and not free_unbacked_symbols(value)


def changes_examples(node: fx.Node) -> bool:
    """Say whether the node changes a tensor's traits in place. The examples of earlier nodes then show the new ones."""
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    return node.op.startswith("call_") and (name in _RESHAPING or node.kwargs.get("out") is not None)


def reads_a_float_argument(node: fx.Node) -> bool:
    is_float = node.target == "item" and isinstance(example(node), torch.SymFloat)
    return is_float and all(arg.op == "placeholder" for arg in node.all_input_nodes)


def bake_fixed_floats(module: fx.GraphModule) -> bool:
    """Put in the value of each float argument that a guard has fixed since the trace. Return whether there was one."""
    fixed = [node for node in module.graph.nodes if reads_a_float_argument(node) and example(node).node.expr.is_number]
    values = {node: float(example(node).node.expr) for node in fixed}
    for user in {user for node in fixed for user in node.users}:
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda node: values.get(node, node))
    for node in fixed:
        module.graph.erase_node(node)
    if fixed:
        module.recompile()
    return bool(fixed)


def opens_autocast(node: fx.Node) -> bool:
    return node.target is _OPEN_AUTOCAST


def is_for_effect(node: fx.Node) -> bool:
    """Say whether a node takes no tensor and gives no value."""
    takes_tensor = any(isinstance(example(argument), torch.Tensor) for argument in node.all_input_nodes)
    return not takes_tensor and not isinstance(example(node), torch.Tensor | torch.SymInt | torch.SymFloat | tuple)


def step_of_state(node: fx.Node) -> int | None:
    """Return 1 if a node enters a mode, -1 if it leaves one, None if it may set anything, and else 0.

    Autocast and grad mode give 0, as each piece sets them up again.
    """
    name = getattr(node.target, "__name__", str(node.target))
    is_followed = node.target in (SET_GRAD_MODE, _OPEN_AUTOCAST, CLOSE_AUTOCAST)
    is_arithmetic = isinstance(example(node), torch.SymBool | bool | int | float) and node.all_input_nodes
    found = re.search(r"(increment|enter|push)|decrement|exit|pop", name) if node.op == "call_function" else None
    if is_followed:
        return 0
    if found:
        return 1 if found[1] else -1
    return 0 if is_arithmetic or not is_for_effect(node) or _CHANGES_NO_STATE.fullmatch(name) else None


def add_input(graph: fx.Graph, like: fx.Node) -> fx.Node:
    """Add and return a placeholder for the value of a node of another graph."""
    node, is_input = graph.placeholder(like.name), like.op == "placeholder"
    node.meta = dict(like.meta) if is_input else {"example_value": example(like)}
    node._dynamo_source = getattr(like, "_dynamo_source", None) if is_input else None
    return node


def as_part_of(whole: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """Return a module for `graph` that has the attributes and the `meta` that it needs from `whole`.

    Its Python code is written only when needed, since most pieces equal an earlier one and are never run.
    """
    module = dynamo.LazyGraphModule(whole, graph)
    module.meta.update(whole.meta)
    module._param_name_to_source = {}
    return module


def input_for_backend(value: object) -> Any:
    """Return an example in the fake mode that Dynamo has made for the backend."""
    mode = torch._guards.TracingContext.get().fake_mode
    return mode.from_tensor(value) if isinstance(value, torch.Tensor) else value
