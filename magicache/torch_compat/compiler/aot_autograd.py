"""AOTAutograd's bundled cache entry, which holds a compiled forward and backward and all that runs around them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._functorch import aot_autograd, config
from torch._functorch._aot_autograd import functional_utils, runtime_wrappers
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler, make_boxed_func
from torch._inductor.output_code import OutputCode

from magicache.torch_compat.patches import patched
from magicache.torch_compat.protocols import Function

# The attribute by which an output tells the frame after a graph break which of its dims are dynamic.
_PROPAGATES = hasattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices")
DYNAMIC_MARK = "_dynamo_propagated_dynamic_indices" if _PROPAGATES else "_dynamo_weak_dynamic_indices"
_COMPILERS = ("fw_compiler", "bw_compiler", "inference_compiler")
_SETTINGS = ("num_params_buffers", "keep_inference_input_mutations", "dynamic_shapes", "static_input_indices")
_BOXES = ("boxed_nop.", "make_boxed_func.")
# Where the releases of torch differ in what runs around a graph.
ADDS_OFFSET_OF_BASE = "untyped_storage" in functional_utils.gen_alias_from_base.__code__.co_names
ALWAYS_REFUSES_DOUBLE_BACKWARD = torch.__version__ >= "2.13"

# The fields of an entry, and of the records in it, that the direct loader follows or that have no effect on a call.
_SUPPORTED = frozenset(
    """compiled_fw compiled_bw result aot_joint_graph_str aot_forward_graph_str aot_backward_graph_str min_cut_info_str
    runtime_metadata dispatch_wrappers num_fw_outs_saved_for_bw indices_of_inps_to_detach forward_time_taken_ns
    backward_time_taken_ns sanitized_aot_config guards_expr serialized_bw_module num_symints_saved_for_bw_

    input_info output_info output_types is_train keep_input_mutations grad_enabled_mutation deterministic
    traced_tangents traced_tangents_descs traced_tangent_metas tangent_source_stack_traces compile_id_str
    subclass_inp_meta subclass_fw_graph_out_meta subclass_tangent_meta static_input_indices bw_donated_idxs
    saved_tensor_is_graph_input dynamic_saved_tensors_idxs dynamic_outputs aliased_out_indices unsafe_view_out_indices
    indices_of_inputs_that_requires_grad_with_mutations_in_bw mutated_inp_runtime_indices mutated_inp_stream_indices
    mutated_graph_handled_indices mutated_graph_handled_indices_seen_by_autograd graphsafe_rng_state_index
    graphsafe_rng_device num_graphsafe_rng_states num_intermediate_bases num_symints_saved_for_bw num_forward
    num_tensors_saved_with_no_vc_check num_forward_returns num_mutated_inp_runtime_indices num_unsafe_view_outputs
    num_mutated_graph_handled_indices num_mutated_graph_handled_indices_seen_by_autograd num_outputs
    num_outputs_aliased num_outputs_aliased_to_inputs num_outputs_aliased_to_intermediates num_outputs_non_aliased

    is_leaf requires_grad mutates_data mutates_metadata mutates_storage_metadata mutation_is_shallow_copy_data
    mutations_hidden_from_autograd mutations_under_no_grad_or_inference_mode mutation_inductor_storage_resize
    mutation_type output_type raw_type base_idx dynamic_dims requires_grad_for_backward view_meta_sequence
    unwrapped_idx memory_format size stride size_symbol_placeholders stride_symbol_placeholders""".split()
)
# These it supports only while they are empty, and any other field not at all.
_SUPPORTED_IF_EMPTY = frozenset(
    """maybe_subclass_meta backward_state_indices tokens num_backward_tokens is_rng_op_functionalized
    num_outputs_rng_offset num_opaque_objects_saved_for_bw act_input_indices act_input_paths
    disable_saved_tensors_hooks""".split()
)


def rewrites_inputs(entry: Any) -> bool:
    """Whether duplicated or overlapping inputs were merged, so that the metadata counts other inputs."""
    return any(getattr(wrapper, "needs_post_compile", True) for wrapper in entry.dispatch_wrappers)


def needs_of(entry: Any) -> Iterator[str]:
    """What an entry asks for that the direct loader does not do, or does not know."""
    meta, backward = entry.runtime_metadata, entry.compiled_bw
    if entry.maybe_subclass_meta is not None:
        yield "tensor subclasses"
    if rewrites_inputs(entry):
        yield "merged inputs"
    if backward and runtime_wrappers._should_disable_saved_tensors_hooks():
        yield "saved-tensor hooks that are compiled into the graph"
    if any(meta.input_info[index].mutates_storage_metadata for index in meta.mutated_inp_runtime_indices):
        yield "set_()"
    if any(index is not None for index in meta.mutated_inp_stream_indices or ()):
        yield "streams"
    if meta.num_graphsafe_rng_states and torch.device(getattr(meta, "graphsafe_rng_device", "cuda")).type != "cuda":
        yield "random generators"
    tangents = [part for tangent in meta.subclass_tangent_meta for part in (tangent, tangent.memory_format)]
    records = (entry, entry.compiled_fw, backward, meta, *meta.input_info, *meta.output_info, *tangents)
    for record in filter(None, records):
        for name, value in vars(record).items():
            if name not in _SUPPORTED and (name not in _SUPPORTED_IF_EMPTY or value):
                yield name


def gets_gradient(output_info: Any) -> bool:
    return getattr(output_info, "requires_grad_for_backward", output_info.requires_grad)


def outputs_of(entry: Any) -> list[Any]:
    """The lowered forward of a bundled entry, and its backward if it has one."""
    return [part.result for part in (entry.compiled_fw, entry.compiled_bw) if part]


def with_tokens(forward: Function, entry: Any) -> Any:
    """An FX graph with ordered side effects takes and returns a token for each kind. torch's loader forgets that."""
    count = len(entry.runtime_metadata.tokens)

    def run(inputs: list[Any]) -> Any:
        inputs[:0] = [None] * count
        return forward(inputs)[count:]

    return run if count else forward


def entry_of(result: Any) -> Any:
    """The bundled entry of what a backend returned, if that is AOTAutograd's own result with nothing around it."""
    if type(result).__module__ == "torch._inductor.standalone_compile":
        result = result.inner_fn.compiled_fn if hasattr(result, "inner_fn") else getattr(result, "_compiled_fn", None)
    while isinstance(result, FunctionType) and result.__globals__ is vars(eval_frame):  # Dynamo's `disable`
        result = result.__wrapped__  # type: ignore[attr-defined]
    is_its_own = isinstance(result, FunctionType) and result.__globals__ is vars(aot_autograd)
    return result.serialize() if is_its_own and getattr(result, "serialize", None) else None


def entry_of_region(target: object) -> Any:
    """Of a node that regional Inductor has put in place of the nodes that it compiled."""
    artifact = getattr(target, "__wrapped__", None)
    return entry_of(artifact) if type(artifact).__name__ == "AOTCompiledArtifact" else None


def stopping_at_aten(is_known: Callable[[torch.fx.GraphModule, object], bool]) -> AbstractContextManager[None]:
    """Compile nothing if the graph in ATen `is_known`, together with all else that AOTAutograd would go on with."""
    is_first = True

    def hook(go_on: Function, state: Any, capture: Any, *args: object, **kwargs: object) -> Any:
        nonlocal is_first
        may_stop, is_first = is_first, False  # a later graph is a region of the first
        may_stop &= not any(getattr(wrapper, "needs_post_compile", True) for wrapper in capture.wrappers)
        settings = {name: getattr(state.aot_config, name) for name in _SETTINGS}
        around = [state.needs_autograd, state.fw_metadata, capture.maybe_subclass_meta, settings]
        if may_stop and is_known(capture.graph_module, around):
            return (lambda inputs: None), state.fw_metadata
        return go_on(state, capture, *args, **kwargs)

    return patched("graph in ATen", aot_stage2_compile=hook)


class _Output(OutputCode):  # type: ignore[misc]
    """What a compiler returned, in the shape that a bundled entry wants."""

    def __init__(self, run: Any) -> None:
        super().__init__()
        self.run, self._boxed_call = run, True

    def __call__(self, inputs: list[Any]) -> Any:
        return self.run(inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self

    def prepare_for_serialization(self) -> None:
        """Nothing to do: `capture/graph/artifact.py` takes out what cannot be pickled."""

    def post_compile(self, *args: object, **kwargs: object) -> None:
        """Nothing to do: it is ready to run."""


class FxOutput(_Output):
    """A graph that runs as it is, as aot_eager's does."""

    def __init__(self, module: Any) -> None:
        module.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
        module.recompile()
        super().__init__(module.forward)
        self.module = module


class FrozenOutput(_Output):
    """Inductor's graph with the weights as constants, which takes only the `kept` inputs."""

    def __init__(self, run: Any) -> None:
        super().__init__(run)
        held = inspect.getclosurevars(run).nonlocals
        offsets, last = held["unwrapped_args_offsets"], held["max_offset_idx"]
        self.graph = held["optimized_function"]
        self.kept = [index - offsets[min(index, last)] for index in held["preserved_arg_indices"]]


def _graph_behind(result: object) -> Any:
    """The FX graph that a compiler returned: itself, its `forward`, or either in one of torch's boxes."""
    if isinstance(result, FunctionType) and result.__qualname__.startswith(_BOXES) and result.__closure__:
        is_torchs = result.__globals__["__name__"].startswith("torch.")
        return next(filter(None, (_graph_behind(cell.cell_contents) for cell in result.__closure__ if is_torchs)), None)
    if isinstance(result, MethodType) and result.__name__ in ("forward", "_lazy_forward"):
        result = result.__self__
    return result if isinstance(result, torch.fx.GraphModule) else None


def taking_results(around: Callable[[Any], AbstractContextManager[None]], freezes: bool) -> Any:
    """A hook for the patch `compilers`, so that an entry can hold their results. Each runs in `around(graph)`."""
    users = {name: getattr(config, name) for name in ("bundled_autograd_cache", "force_autograd_cache")}

    def taking(compiler: Function) -> Any:
        def compile_graph(graph: torch.fx.GraphModule, *args: object, **kwargs: object) -> Any:
            with around(graph), patched("as the user set it", **users):
                result = compiler(graph, *args, **kwargs)
            if (module := _graph_behind(result)) is not None:
                return FxOutput(module)
            is_boxed = getattr(result, "_boxed_call", False)
            return (
                result if isinstance(result, OutputCode) else _Output(result if is_boxed else make_boxed_func(result))
            )

        return compile_graph

    def hook(call: Function, backend: Any, *args: object, **kwargs: object) -> Any:
        given = backend.kwargs
        if not isinstance(given["fw_compiler"], SerializableAOTDispatchCompiler):  # which Inductor's is
            given = given | {name: taking(given.get(name) or given["fw_compiler"]) for name in _COMPILERS}
        elif freezes and isinstance(freezing := given.get("inference_compiler"), functools.partial):
            given = given | {"inference_compiler": lambda *a, **k: FrozenOutput(freezing(*a, **k))}
        return call(type(backend)(**given), *args, **kwargs)

    return hook
