"""Read from AOTAutograd's metadata what replay.direct has to do, where that is all there is to do."""

from typing import Any

import torch
from torch._functorch._aot_autograd import runtime_wrappers

from magicache.artifacts import Plan, Training
from magicache.errors import Unportable

_FRESH_OUTPUTS = ("non_alias", "unsafe_view_alias", "custom_function_view")
# Metadata that asks for something that only torch's runtime does.
_NEEDS_TORCH = (
    "is_rng_op_functionalized",
    "num_opaque_objects_saved_for_bw",
    "num_backward_tokens",
    "act_input_indices",
    "act_input_paths",
    "disable_saved_tensors_hooks",
)


def rewrites_inputs(entry: Any) -> bool:
    """Whether duplicated or overlapping inputs were merged, so that the metadata counts other inputs."""
    return any(getattr(wrapper, "needs_post_compile", True) for wrapper in entry.dispatch_wrappers)


def plan_of(entry: Any) -> Plan:
    meta = entry.runtime_metadata
    needs = [name for name in _NEEDS_TORCH if getattr(meta, name, None)]
    needs += ["tensor subclasses"] * (entry.maybe_subclass_meta is not None)
    needs += ["merged inputs"] * rewrites_inputs(entry)
    needs += ["set_()"] * any(meta.input_info[i].mutates_storage_metadata for i in meta.mutated_inp_runtime_indices)
    needs += ["backward hooks"] * bool(entry.compiled_bw and entry.compiled_bw.backward_state_indices)
    needs += ["streams"] * any(index is not None for index in getattr(meta, "mutated_inp_stream_indices", None) or ())
    is_cuda = torch.device(getattr(meta, "graphsafe_rng_device", None) or "cuda").type == "cuda"
    needs += ["random generators"] * bool(meta.num_graphsafe_rng_states and not is_cuda)
    if needs:
        raise Unportable(f"it needs torch's runtime for {needs[0]}")
    written = [(index, meta.input_info[index]) for index in meta.mutated_inp_runtime_indices]
    outputs = list(enumerate(meta.output_info))
    propagates = hasattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices")
    return Plan(
        written_in_graph=list(meta.mutated_graph_handled_indices_seen_by_autograd),
        written_after=[(index, info.mutates_data, info.mutates_metadata, info.is_leaf) for index, info in written],
        outputs=len(outputs),
        views=[
            _view(index, info, len(outputs)) for index, info in outputs if info.output_type.name not in _FRESH_OUTPUTS
        ],
        dynamic_dims=[(index, set(info.dynamic_dims)) for index, info in outputs if info.dynamic_dims],
        dynamic_mark="_dynamo_propagated_dynamic_indices" if propagates else "_dynamo_weak_dynamic_indices",
        grad_mode_after=meta.grad_enabled_mutation,
        autocast=torch._C._is_any_autocast_enabled(),
        training=_training(entry) if entry.compiled_bw else None,
    )


def _view(index: int, info: Any, outputs: int) -> tuple[int, str, int, bool, Any]:
    kind, base = {
        "is_input": ("input itself", info.base_idx),
        "alias_of_input": ("input", info.base_idx),
        "alias_of_intermediate": ("result", outputs + info.base_idx),
        "alias_of_intermediate_save_as_output": ("result", outputs + info.base_idx),
        "alias_of_intermediate_base_is_user_output": ("result", info.base_idx),
    }[info.output_type.name]
    steps = info.view_meta_sequence and info.view_meta_sequence.sequence
    replays = torch._functorch.config.view_replay_for_aliased_outputs and steps is not None
    return (
        index,
        kind,
        base,
        info.requires_grad,
        steps if replays and not any(s.has_symbolic_inputs for s in steps) else None,
    )


def _training(entry: Any) -> Training:
    meta = entry.runtime_metadata
    written = [meta.input_info[index] for index in meta.mutated_inp_runtime_indices]
    first = len(written)
    with_gradient = [index for index, info in enumerate(written) if info.mutates_data and info.requires_grad]
    with_gradient += [first + index for index, info in enumerate(meta.output_info) if _has_tangent(info)]
    with_gradient += range(first + meta.num_outputs, first + meta.num_outputs + meta.num_intermediate_bases)
    if len(with_gradient) != len(meta.subclass_tangent_meta):
        raise Unportable("its backward takes other gradients than its outputs suggest")
    layouts = [tangent.memory_format for tangent in meta.subclass_tangent_meta]
    return Training(
        detached=list(entry.indices_of_inps_to_detach),
        returns=meta.num_forward_returns,
        saved=meta.tensors_saved_for_backwards_with_vc_check_slice,
        saved_unchecked=meta.tensors_saved_for_backwards_no_vc_check_slice,
        saved_sizes=meta.symints_saved_for_backwards_slice,
        hidden=[index for index, info in enumerate(written) if info.mutates_metadata and not info.mutates_data]
        + [first + index for index in meta.aliased_out_indices],
        unsafe_views=[first + index for index in meta.unsafe_view_out_indices],
        constant=[index for index, info in enumerate([*written, *meta.output_info]) if not info.requires_grad],
        tangents=[
            (index, layout.memory_format, tuple(layout.size or ()), tuple(layout.stride or ()))
            for index, layout in zip(with_gradient, layouts, strict=True)
        ],
        deterministic=meta.deterministic,
        backward_writes_inputs=bool(meta.indices_of_inputs_that_requires_grad_with_mutations_in_bw),
        generators=[meta.graphsafe_rng_state_index] * meta.num_graphsafe_rng_states,
    )


def _has_tangent(info: Any) -> bool:
    is_fresh_tensor = info.output_type.name in _FRESH_OUTPUTS and issubclass(info.raw_type, torch.Tensor)
    return is_fresh_tensor and getattr(info, "requires_grad_for_backward", info.requires_grad)
