"""Run one of Dynamo's graphs on fake tensors, forward and backward, and see what AOTAutograd would see."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._functorch._aot_autograd.functional_utils import has_data_mutation, has_metadata_mutation, to_fun
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from magicache.capture.graph import nodes

RESTART = RestartAnalysis  # which a backend raises to have Dynamo trace the frame again


@dataclass(frozen=True)
class Effects:
    """What a graph does. Inputs and outputs are given by their positions."""

    written: frozenset[int]  # inputs whose values it changes
    connected: frozenset[int]  # inputs that autograd's graph leads to
    inputs_with_gradient: frozenset[int]
    outputs_with_gradient: frozenset[int]
    reshapes_an_input: bool
    calls_autograd: bool  # in its forward, and not through a torch.func transform


def dry_run(module: fx.GraphModule, examples: list[Any], differentiated: Collection[int]) -> Effects:
    """Run the graph, and then a backward from the `differentiated` outputs."""
    with _keeping_meta(module), _as_in_aot_autograd():
        inputs = [to_fun(example) for example in examples]
        input_edges = _edges(inputs)
        with _AutogradCalls() as calls:
            outputs = fx.Interpreter(module).run(*inputs, initial_env=_float_arguments(module))
        output_edges = _edges(outputs)
        roots = [outputs[index] for index in output_edges if index in differentiated]
        below = _edges_below(roots)
        reached = _edges_with_gradient(roots, [*input_edges.values(), *output_edges.values()])
        pairs = zip(inputs, examples, strict=True)
        return Effects(
            written=frozenset(index for index, value in enumerate(inputs) if has_data_mutation(value)),
            connected=_positions(input_edges, below),
            inputs_with_gradient=_positions(input_edges, reached),
            outputs_with_gradient=_positions(output_edges, reached),
            reshapes_an_input=any(has_metadata_mutation(*pair, check_only_storage_mutation=False) for pair in pairs),
            calls_autograd=calls.has_seen_one,
        )


def restore_thread_state() -> None:
    """Put back the grad mode and autocast of the backend's call, which a graph that raised has left changed."""
    context = torch._guards.TracingContext.get().global_context
    context.restore_graphstate(context.copy_graphstate())


def _float_arguments(module: fx.GraphModule) -> dict[fx.Node, Any]:
    """Return the symbol of each float argument, by the node that reads it back.

    A float enters a graph as a tensor, and only that node knows its symbol.
    """
    return {node: nodes.example(node) for node in module.graph.nodes if nodes.reads_a_float_argument(node)}


@contextlib.contextmanager
def _keeping_meta(module: fx.GraphModule) -> Iterator[None]:
    """Restore the `meta` of all nodes after the block.

    A checkpoint may number the nodes of its subgraph as it runs, which would make equal pieces differ.
    """
    graphs = (child.graph for child in module.modules() if isinstance(child, fx.GraphModule))
    before = {node: dict(node.meta) for graph in graphs for node in graph.nodes}
    try:
        yield
    finally:
        for node, meta in before.items():
            node.meta = meta


@contextlib.contextmanager
def _as_in_aot_autograd() -> Iterator[None]:
    fake_mode = torch._guards.TracingContext.get().fake_mode
    functionalize = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
    with (
        torch.set_grad_enabled(torch.is_grad_enabled()),
        torch.autograd.set_multithreading_enabled(False),
        _disable_saved_tensors_hooks_during_tracing(),
        torch._dynamo.utils.preserve_rng_state(),
        fake_mode,
        fake_mode.shape_env.ignore_fresh_unbacked_symbols(),
        enable_python_dispatcher(),
        torch._C._ExcludeDispatchKeyGuard(functionalize),
        FunctionalTensorMode(_allow_token_discovery=True),
    ):
        try:
            yield
        finally:
            fake_mode.epoch += 1  # so that no later trace is given this run's symbols for data-dependent sizes
            torch.clear_autocast_cache()


class _AutogradCalls(TorchFunctionMode):  # type: ignore[misc]
    has_seen_one = False

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            self.has_seen_one |= torch._C._functorch.peek_interpreter_stack() is None
        return function(*args, **(kwargs or {}))


_Place = tuple[object, int]  # a node of autograd's graph, and which of its gradients


def _edges(values: Sequence[Any]) -> dict[int, GradientEdge]:
    """Return where the gradient of each value that requires one would arrive, by the value's position."""
    tensors = {index: value for index, value in enumerate(values) if isinstance(value, torch.Tensor)}
    return {index: get_gradient_edge(tensor) for index, tensor in tensors.items() if tensor.requires_grad}


def _positions(edges: dict[int, GradientEdge], places: set[_Place]) -> frozenset[int]:
    return frozenset(index for index, edge in edges.items() if (edge.node, edge.output_nr) in places)


def _edges_below(roots: list[torch.Tensor]) -> set[_Place]:
    pending: list[Any] = [(edge.node, edge.output_nr) for edge in _edges(roots).values()]
    found: set[_Place] = set()
    while pending:
        node, _ = place = pending.pop()
        if node is not None and place not in found:
            found.add(place)
            pending += node.next_functions
    return found


def _edges_with_gradient(roots: list[torch.Tensor], edges: list[GradientEdge]) -> set[_Place]:
    if not roots:
        return set()
    tangents = [torch.empty_like(root) for root in roots]
    gradients = torch.autograd.grad(roots, edges, tangents, allow_unused=True)
    pairs = zip(edges, gradients, strict=True)
    return {(edge.node, edge.output_nr) for edge, gradient in pairs if gradient is not None}
