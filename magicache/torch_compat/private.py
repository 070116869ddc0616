"""Single private names of torch that a hit may use, under the names that the rest of magicache knows them by."""

from __future__ import annotations

import os
import re
from operator import attrgetter
from types import CodeType
from typing import Any

import torch
from torch._C import DisableTorchFunction, DisableTorchFunctionSubclass, TensorBase
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import TreeSpec, tree_leaves, tree_map

COMPILER_MODULES = ("torch._dynamo", "torch._inductor", "sympy", "triton")
CUDA_GRAPH_TREES = "torch._inductor.cudagraph_trees"  # the runtime of CUDA graphs
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
MODULE_CALL, WRAPPED_MODULE_CALL = "_call_impl", "_wrapped_call_impl"  # `Module.compile` compiles the first
PYTREE_NODES = "torch.utils._pytree.SUPPORTED_NODES"
CHECKPOINT_CONTEXT = "_checkpoint_context_fn"  # in the `meta` of a graph
# What Dynamo leaves on the functions, classes and modules that it has met.
MARKS_OF_DYNAMO = (
    *("___needs_generation_tag_patch", "___needs_mutation_patch", "_dynamo_marked_constant", "_dynamo_forbidden"),
    *("_torchdynamo_orig_callable", "_torchdynamo_inline", "_torchdynamo_wrapper_id", "__dynamo_disable"),
)

CONFIGS_ARE_PER_THREAD = hasattr(torch.utils._config_module, "ContextVar")  # not in torch 2.11
TENSOR_PRINTING = torch._tensor_str.PRINT_OPTS
OpNamespace = torch._ops._OpNamespace
DecoratorContext = torch.utils._contextlib._DecoratorContextManager
TensorGuards = torch._C._dynamo.guards.TensorGuards
dict_version = torch._C._dynamo.guards.dict_version
no_autocast = torch._C._DisableAutocast
no_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
original_view_tracking = torch.autograd._force_original_view_tracking
is_any_autocast_on = torch._C._is_any_autocast_enabled
current_transform = torch._C._functorch.peek_interpreter_stack
function_mode_count = torch._C._len_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
push_function_mode = torch._C._push_on_torch_function_stack
apply_view_steps = torch._C._functionalization.apply_view_meta_sequence
unsafe_view = torch.ops.aten._unsafe_view
is_view = torch._C.TensorBase._is_view
view_again = torch._C.TensorBase._view_func
base_of = attrgetter("_base")
codegen_of = attrgetter("graph._codegen")


def is_dynamo(module: str) -> bool:
    return module.startswith("torch._dynamo")


def is_dynamo_file(path: str) -> bool:
    return path.startswith(f"{TORCH_FOLDER}_dynamo{os.sep}")


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_plain_fake(value: object) -> bool:
    """Say whether this is a fake tensor, and no subclass or transform's wrapper around one."""
    return type(value) is FakeTensor and not torch._C._functorch.is_functorch_wrapped_tensor(value)


def computes_for_real(arguments: list[Any]) -> bool:
    """Say whether an op would run its kernel on these. torch does so for fake tensors that are all known constants."""
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    if tensors and all(isinstance(tensor, FakeTensor) and tensor.constant is not None for tensor in tensors):
        return True
    return not has_fake_mode() and all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors)


def wrapped_by_dynamo(function: object) -> Any:
    """Return the callable that a wrapper of Dynamo's wraps, or None for any other value."""
    return getattr(function, "_torchdynamo_orig_callable", None)


def function_in_spec(value: object) -> object:
    """Unwrap the function that torch 2.11 packs into a TreeSpec; return any other value unchanged.

    That is how it puts a `nonstrict_trace` or a leaf function into a graph.
    """
    is_packed = isinstance(value, TreeSpec) and getattr(value.type, "__name__", "") == "_ConstantFunction"
    return value.context.value.func if is_packed else value  # type: ignore[attr-defined]


def name_of_code(code: CodeType) -> str:
    """Return the qualified name of a code object, without the line number that Dynamo puts into a resume function's."""
    return re.sub(r"torch_dynamo_resume_in_(.+?)_at_\d+", r"\1 after a graph break", code.co_qualname)


def leave_gradients_undefined(ctx: Any) -> None:
    """Have autograd pass None, not zeros, for the outputs of a custom function that have no gradient."""
    ctx._materialize_non_diff_grads = False
