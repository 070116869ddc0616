"""AOTAutograd's bundled cache entry, which holds a compiled forward and backward and all that runs around them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import config
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._inductor.output_code import OutputCode

# The attribute by which an output tells the frame after a graph break which of its dims are dynamic.
_PROPAGATES = hasattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices")
DYNAMIC_MARK = "_dynamo_propagated_dynamic_indices" if _PROPAGATES else "_dynamo_weak_dynamic_indices"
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


def needs_of(entry: Any) -> list[str]:
    """What an entry asks for that only torch's runtime does."""
    meta = entry.runtime_metadata
    needs = [name for name in _NEEDS_TORCH if getattr(meta, name, None)]
    needs += ["tensor subclasses"] * (entry.maybe_subclass_meta is not None)
    needs += ["merged inputs"] * rewrites_inputs(entry)
    needs += ["set_()"] * any(meta.input_info[i].mutates_storage_metadata for i in meta.mutated_inp_runtime_indices)
    needs += ["backward hooks"] * bool(entry.compiled_bw and entry.compiled_bw.backward_state_indices)
    needs += ["streams"] * any(index is not None for index in getattr(meta, "mutated_inp_stream_indices", None) or ())
    is_cuda = torch.device(getattr(meta, "graphsafe_rng_device", None) or "cuda").type == "cuda"
    needs += ["random generators"] * bool(meta.num_graphsafe_rng_states and not is_cuda)
    return needs


def gets_gradient(output_info: Any) -> bool:
    return getattr(output_info, "requires_grad_for_backward", output_info.requires_grad)


def outputs_of(entry: Any) -> list[Any]:
    """The lowered forward of a bundled entry, and its backward if it has one."""
    return [part.result for part in (entry.compiled_fw, entry.compiled_bw) if part]


@dataclasses.dataclass
class FxOutput(OutputCode):  # type: ignore[misc]
    """An aot_eager graph, in the shape that a bundled entry wants. Our pickler stores the module as it is."""

    module: torch.fx.GraphModule

    def __post_init__(self) -> None:
        self._boxed_call = True

    def __call__(self, inputs: list[Any]) -> Any:
        return self.module.forward(inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FxOutput":
        return self

    def prepare_for_serialization(self) -> None:
        """The module holds nothing of this process."""

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        """The module is ready to run."""


def aot_eager(module: torch.fx.GraphModule, inputs: list[Any], on_graph: Callable[[Any], None]) -> Any:
    """The backend of that name, but with graphs that an entry can hold. `on_graph` sees forward and backward."""
    from torch._dynamo.backends import debugging

    def compiler(graph: torch.fx.GraphModule, inputs: list[Any]) -> FxOutput:
        on_graph(graph)
        graph.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
        graph.recompile()
        return FxOutput(graph)

    return debugging.aot_eager(module, inputs, fw_compiler=compiler, bw_compiler=compiler)
