"""AOTAutograd's bundled cache entry, which holds a compiled forward and backward and all that runs around them."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._functorch import aot_autograd, config
from torch._functorch._aot_autograd import functional_utils, runtime_wrappers
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler, make_boxed_func
from torch._inductor.output_code import OutputCode

from magicache.torch_compat.protocols import Function

# The attribute by which an output tells the frame after a graph break which of its dims are dynamic.
_PROPAGATES = hasattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices")
DYNAMIC_MARK = "_dynamo_propagated_dynamic_indices" if _PROPAGATES else "_dynamo_weak_dynamic_indices"
# Where the releases of torch differ in what runs around a graph.
ADDS_OFFSET_OF_BASE = "untyped_storage" in functional_utils.gen_alias_from_base.__code__.co_names
ALWAYS_REFUSES_DOUBLE_BACKWARD = torch.__version__ >= "2.13"


def rewrites_inputs(entry: Any) -> bool:
    """Say whether duplicated or overlapping inputs were merged, so that the metadata counts other inputs."""
    return any(getattr(wrapper, "needs_post_compile", True) for wrapper in entry.dispatch_wrappers)


def outputs_of(entry: Any) -> list[Any]:
    """Return the lowered forward of a bundled entry, and its backward if it has one."""
    return [part.result for part in (entry.compiled_fw, entry.compiled_bw) if part]


def with_tokens(forward: Function, entry: Any) -> Any:
    """Wrap an FX graph with ordered side effects, which takes and returns a token for each kind of effect.

    torch's loader forgets those tokens.
    """
    count = len(entry.runtime_metadata.tokens)

    def run(inputs: list[Any]) -> Any:
        inputs[:0] = [None] * count
        return forward(inputs)[count:]

    return run if count else forward


def entry_of(result: Any) -> Any:
    """Return the bundled entry of a backend's result, if that is AOTAutograd's own with nothing around it."""
    if type(result).__module__ == "torch._inductor.standalone_compile":
        result = result.inner_fn.compiled_fn if hasattr(result, "inner_fn") else getattr(result, "_compiled_fn", None)
    while isinstance(result, FunctionType) and result.__globals__ is vars(eval_frame):  # Dynamo's `disable`
        result = result.__wrapped__  # type: ignore[attr-defined]
    is_its_own = isinstance(result, FunctionType) and result.__globals__ is vars(aot_autograd)
    return result.serialize() if is_its_own and getattr(result, "serialize", None) else None


def entry_of_region(target: object) -> Any:
    """Return the bundled entry of a node's target, if regional Inductor put it in place of nodes that it compiled."""
    artifact = getattr(target, "__wrapped__", None)
    return entry_of(artifact) if type(artifact).__name__ == "AOTCompiledArtifact" else None


class CallableOutput(OutputCode):  # type: ignore[misc]
    """What a compiler returned, in the shape that a bundled entry wants."""

    def __init__(self, run: Any) -> None:
        super().__init__()
        self.run, self._boxed_call = run, True

    def __call__(self, inputs: list[Any]) -> Any:
        return self.run(inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self

    def prepare_for_serialization(self) -> None:
        """Do nothing, as `capture/graph/artifact.py` takes out what cannot be pickled."""

    def post_compile(self, *args: object, **kwargs: object) -> None:
        """Do nothing, as the output is ready to run."""


class FxOutput(CallableOutput):
    """A graph that runs as it is, as aot_eager's does."""

    def __init__(self, module: Any) -> None:
        module.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
        module.recompile()
        super().__init__(module.forward)
        self.module = module


class FrozenOutput(CallableOutput):
    """Inductor's graph with the weights as constants, which takes only the `kept` inputs."""

    def __init__(self, run: Any) -> None:
        super().__init__(run)
        held = inspect.getclosurevars(run).nonlocals
        offsets, last = held["unwrapped_args_offsets"], held["max_offset_idx"]
        self.graph = held["optimized_function"]
        self.kept = [index - offsets[min(index, last)] for index in held["preserved_arg_indices"]]
