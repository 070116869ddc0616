"""Turn a stored graph into a callable."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from magicache.artifacts import unpickling
from magicache.artifacts.records import (
    FORMS,
    BackendsGraph,
    CudaGraph,
    CudaGraphs,
    DirectGraph,
    Form,
    FxGraph,
    JoinedGraph,
    StoredGraph,
    TorchGraph,
    Wiring,
    Wrapper,
    piece_role,
)
from magicache.config import Settings
from magicache.replay.graph import autograd, direct
from magicache.replay.graph.cpp_kernels import Kernel, load_cpp_kernel
from magicache.replay.graph.donation import copying_if_retained
from magicache.replay.graph.launchers import aligning
from magicache.replay.stand_ins import without_prims
from magicache.state import operators
from magicache.state.as_if_imported import raise_recursion_limit
from magicache.store import Store, Variant
from magicache.torch_compat import private
from magicache.torch_compat.protocols import BoxedFunction

if TYPE_CHECKING:
    from magicache.replay.graph.triton_kernels import TritonKernels


def load_graph(store: Store, settings: Settings, variant: Variant) -> Callable[..., Any]:
    """Return a callable that takes the tensors that the graph holds on to, and then its inputs."""
    stored = _read(store, settings, variant)
    if not isinstance(stored, JoinedGraph):
        return _callable(stored.form, *_kernels(store, settings, variant, stored))
    if stored.wiring and (chained := load_chain(store, settings, variant, stored.wiring)):
        return chained
    loaded = {number: load_graph(store, settings, _piece(variant, number)) for number in {*stored.pieces.values()}}
    pieces = types.SimpleNamespace(**{name: loaded[number] for name, number in stored.pieces.items()})
    return types.MethodType(stored.forward, pieces)


def load_chain(store: Store, settings: Settings, variant: Variant, wiring: Wiring) -> Callable[..., Any] | None:
    """Return a callable that runs the variant's pieces as one graph, or None. See Note [Chaining pieces]."""
    from magicache.replay.graph import chain

    if not settings.direct_load or variant.details.indirect:
        return None
    variants = {number: _piece(variant, number) for number, _, _ in wiring.calls}
    graphs = {number: _read(store, settings, piece) for number, piece in variants.items()}
    if not all(isinstance(each.form, DirectGraph) and chain.can_be_chained(each.form.plan) for each in graphs.values()):
        return None
    pieces = {}
    for number, graph in graphs.items():
        forward, backward = _programs(graph.form, *_kernels(store, settings, variants[number], graph))
        pieces[number] = chain.Lowered(graph.form.plan, forward, backward, graph.form.backward_graph)
    return chain.runtime(wiring, pieces)


def _read(store: Store, settings: Settings, variant: Variant) -> Any:
    """Return the variant's StoredGraph or JoinedGraph."""
    role = "torch graph" if not settings.direct_load and "torch graph" in variant.blobs else "graph"
    with private.DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
        return unpickling.loads(store.read(variant, role))


def _kernels(
    store: Store, settings: Settings, variant: Variant, stored: StoredGraph
) -> tuple[dict[str, Kernel], TritonKernels | None]:
    cpp = {source: load_cpp_kernel(store, variant, source, entry) for source, entry in stored.cpp_kernels.items()}
    if not stored.triton_kernels:
        return cpp, None
    from magicache.replay.graph.triton_kernels import TritonKernels

    return cpp, TritonKernels(store, settings, variant, stored.triton_kernels)


def _piece(variant: Variant, number: int) -> Variant:
    forms = {role: blob for role in FORMS if (blob := variant.blobs.get(piece_role(role, number) or ""))}
    return variant.replace(blobs=variant.blobs | forms)


def _callable(form: Form, cpp: dict[str, Kernel], triton: TritonKernels | None) -> Callable[..., Any]:
    match form:
        case DirectGraph(plan, backward_graph=backward_graph):
            return direct.runtime(plan, *_programs(form, cpp, triton), backward_graph)
        case TorchGraph(entry):
            from magicache.replay.graph import through_torch

            raise_recursion_limit()
            if entry.compiled_bw and entry.serialized_bw_module is None:
                autograd.keep_compiled_autograd_off()
            return through_torch.load(form, cpp, triton, lambda stored: _program(stored, cpp, triton))
        case FxGraph(module, pieces):
            for name, (piece, has_one_output) in pieces.items():
                run = _callable(piece, cpp, triton)
                vars(module)[name] = _only_output(run) if has_one_output else run
            return module.forward
        case BackendsGraph(pickled, forms):
            return unpickling.loads(
                pickled, {number: _callable(each, cpp, triton) for number, each in enumerate(forms)}
            )


def _programs(
    form: DirectGraph, cpp: dict[str, Kernel], triton: TritonKernels | None
) -> tuple[BoxedFunction, BoxedFunction | None]:
    """Return the forward of a graph, and its backward if it has one."""
    backward = None if form.backward is None else _program(form.backward, cpp, triton)
    if backward and form.backward_graph is None:
        autograd.keep_compiled_autograd_off()
    return _program(form.forward, cpp, triton), backward


def _only_output(run: Callable[..., Any]) -> Callable[..., Any]:
    def first(*inputs: object) -> Any:
        outputs = run(*inputs)
        return outputs[0] if isinstance(outputs, tuple | list) else outputs

    return first


def _program(stored: Any, cpp: dict[str, Kernel], triton: TritonKernels | None) -> BoxedFunction:
    """Return the callable for one lowered graph, forward or backward."""
    if not isinstance(stored, Wrapper):
        return _callable(stored, cpp, triton) if isinstance(stored, FxGraph) else without_prims(stored).forward
    raise_recursion_limit()
    for name in stored.operators:
        operators.load(name)
    find = triton.find if triton else cpp.__getitem__
    scope: dict[str, Any] = {name: cpp.get(source) or find(source) for name, source in stored.kernels.items()}
    scope |= stored.helpers
    scope |= {"__name__": "magicache_graph", "extern_kernels": types.SimpleNamespace(**stored.extern_kernels)}
    exec(stored.code, scope)
    scope.update(stored.constants)
    call = _with_cuda_graphs(stored.cuda_graphs, scope) if stored.cuda_graphs else scope["call"]
    call = aligning(triton.saving(call) if triton else call, stored.aligned, stored.mutated)
    call = copying_if_retained(call, stored.overwritten)
    return call if stored.kept is None else _only_with_inputs(call, stored.kept)


def _with_cuda_graphs(stored: CudaGraphs, scope: dict[str, Any]) -> BoxedFunction:
    """Return the `call` of the wrapper whose globals are `scope`, set up to run as CUDA graphs."""
    from magicache.replay.graph import cuda_graphs

    def record(graph: CudaGraph, program: BoxedFunction) -> BoxedFunction:
        given = {"device_index": graph.device.index, "constants": tuple(scope[name] for name in graph.constants)}
        return cuda_graphs.recorded(program, graph.static, graph.keywords | given, stored.defaults)

    if stored.ends_step_on:
        return cuda_graphs.ending_the_step(scope["call"], stored.ends_step_on.index)
    if not stored.are_partitions:
        return record(stored.graphs[0], scope["call"])
    scope["runner"].recursively_apply_fns([functools.partial(record, graph) for graph in stored.graphs])
    return scope["call"]


def _only_with_inputs(call: BoxedFunction, kept: list[int]) -> BoxedFunction:
    def run(inputs: list[Any]) -> Any:
        inputs[:] = [inputs[index] for index in kept]
        return call(inputs)

    return run
