"""Read from AOTAutograd's metadata what `replay/graph/direct.py` has to do around a graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch._aot_autograd import runtime_wrappers

from magicache.artifacts.records import Plan, Training
from magicache.capture.graph.slots import records_in, slot_of, subclasses_of
from magicache.errors import Unportable
from magicache.torch_compat import private
from magicache.torch_compat.compiler import aot_autograd
from magicache.torch_compat.compiler.aot_autograd import rewrites_inputs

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
    unwrapped_idx memory_format size stride size_symbol_placeholders stride_symbol_placeholders

    maybe_subclass_meta fw_metadata grad_input_metas act_input_indices act_input_paths num_opaque_objects_saved_for_bw
    flat_tensor_start_idx arg_count included_subclass_symints attrs outer_size outer_stride meta original_subclass_type
    outer_size_from_attr outer_stride_from_attr""".split()
)
# These it supports only while they are empty, and any other field not at all.
_SUPPORTED_IF_EMPTY = frozenset(
    """backward_state_indices tokens num_backward_tokens is_rng_op_functionalized num_outputs_rng_offset
    disable_saved_tensors_hooks original_subclass""".split()
)

_FRESH_OUTPUTS = ("non_alias", "unsafe_view_alias", "custom_function_view")


def plan_of(entry: Any) -> Plan:
    """Return the plan for an AOTAutograd cache entry, or raise Unportable if it needs torch's runtime."""
    meta = entry.runtime_metadata
    if need := next(needs_of(entry), None):
        raise Unportable(f"it needs torch's runtime for {need}")
    written = [(index, meta.input_info[index]) for index in meta.mutated_inp_runtime_indices]
    outputs = list(enumerate(meta.output_info))
    return Plan(
        written_in_graph=list(meta.mutated_graph_handled_indices_seen_by_autograd),
        written_after=[(index, info.mutates_data, info.mutates_metadata, info.is_leaf) for index, info in written],
        outputs=len(outputs),
        views=[
            _view(index, info, len(outputs)) for index, info in outputs if info.output_type.name not in _FRESH_OUTPUTS
        ],
        adds_offset_of_base=aot_autograd.ADDS_OFFSET_OF_BASE,
        dynamic_dims=[(index, set(info.dynamic_dims)) for index, info in outputs if info.dynamic_dims],
        dynamic_mark=aot_autograd.DYNAMIC_MARK,
        grad_mode_after=meta.grad_enabled_mutation,
        autocast=private.is_any_autocast_on(),
        training=_training(entry) if entry.compiled_bw else None,
        subclasses=subclasses_of(entry),
    )


def _view(index: int, info: Any, outputs: int) -> tuple[int, str, int, bool, Any]:
    kinds = {
        "is_input": ("input itself", info.base_idx),
        "alias_of_input": ("input", info.base_idx),
        "alias_of_intermediate": ("result", outputs + info.base_idx),
        "alias_of_intermediate_save_as_output": ("result", outputs + info.base_idx),
        "alias_of_intermediate_base_is_user_output": ("result", info.base_idx),
    }
    if info.output_type.name not in kinds:
        raise Unportable(f"it needs torch's runtime for an output of the kind {info.output_type.name}")
    kind, base = kinds[info.output_type.name]
    steps = info.view_meta_sequence and info.view_meta_sequence.sequence
    replays = aot_autograd.config.view_replay_for_aliased_outputs and steps is not None
    is_replayed = replays and not any(step.has_symbolic_inputs for step in steps)
    return index, kind, base, info.requires_grad, steps if is_replayed else None


def _training(entry: Any) -> Training:
    meta = entry.runtime_metadata
    written = [meta.input_info[index] for index in meta.mutated_inp_runtime_indices]
    first = len(written)
    with_gradient = [index for index, info in enumerate(written) if info.mutates_data and info.requires_grad]
    with_gradient += [first + index for index, info in enumerate(meta.output_info) if _has_tangent(info)]
    with_gradient += range(first + meta.num_outputs, first + meta.num_outputs + meta.num_intermediate_bases)
    if len(with_gradient) != len(meta.subclass_tangent_meta):
        raise Unportable("its backward takes other gradients than its outputs suggest")
    objects = meta.num_opaque_objects_saved_for_bw or 0
    saved = entry.num_fw_outs_saved_for_bw - meta.num_symints_saved_for_bw - objects
    is_input = getattr(meta, "saved_tensor_is_graph_input", None)  # before torch 2.14, inputs are detached too
    takes_gradients = any(info.requires_grad for info in meta.input_info)
    return Training(
        detached=list(entry.indices_of_inps_to_detach),
        returns=meta.num_forward_returns,
        saved=meta.tensors_saved_for_backwards_with_vc_check_slice,
        saved_unchecked=meta.tensors_saved_for_backwards_no_vc_check_slice,
        saved_objects=meta.opaque_objects_saved_for_backwards_slice,
        saved_sizes=meta.symints_saved_for_backwards_slice,
        detached_if_view=[index for index in range(saved) if not (is_input and is_input[index])],
        dynamic_dims_of_saved=list(meta.dynamic_saved_tensors_idxs.items()),
        hidden=[index for index, info in enumerate(written) if info.mutates_metadata and not info.mutates_data]
        + [first + index for index in meta.aliased_out_indices],
        unsafe_views=[first + index for index in meta.unsafe_view_out_indices],
        constant=[index for index, info in enumerate([*written, *meta.output_info]) if not info.requires_grad],
        tangents=list(zip(with_gradient, map(slot_of, meta.subclass_tangent_meta), strict=True)),
        deterministic=meta.deterministic,
        backward_writes_inputs=bool(meta.indices_of_inputs_that_requires_grad_with_mutations_in_bw),
        always_refuses_double_backward=aot_autograd.ALWAYS_REFUSES_DOUBLE_BACKWARD and takes_gradients,
        generators=[meta.graphsafe_rng_state_index for _ in range(meta.num_graphsafe_rng_states)],
    )


def _has_tangent(info: Any) -> bool:
    is_fresh_tensor = info.output_type.name in _FRESH_OUTPUTS and issubclass(info.raw_type, torch.Tensor)
    return is_fresh_tensor and gets_gradient(info)


def needs_of(entry: Any) -> Iterator[str]:
    """Yield what an entry asks for that the direct loader does not do, or does not know."""
    meta, backward = entry.runtime_metadata, entry.compiled_bw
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
    inner = entry.maybe_subclass_meta
    slots = [*meta.subclass_tangent_meta, *meta.subclass_inp_meta, *meta.subclass_fw_graph_out_meta]
    slots += (inner and inner.grad_input_metas) or ()
    records = (entry, entry.compiled_fw, backward, meta, inner, *meta.input_info, *meta.output_info, *records_in(slots))
    for record in filter(None, records):
        for name, value in vars(record).items():
            if name not in _SUPPORTED and (name not in _SUPPORTED_IF_EMPTY or value):
                yield name


def gets_gradient(output_info: Any) -> bool:
    """Say whether the backward takes a gradient for this output."""
    return getattr(output_info, "requires_grad_for_backward", output_info.requires_grad)
