"""What is known to give the same answer in every process. Whatever is not listed here is taken to differ."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

import torch

from magicache.errors import Unportable

# Standard modules whose results follow from their arguments. The others may read files, clocks or chance, or as
# `decimal` does, a context of the thread.
_PURE = frozenset(
    """abc ast bisect builtins cmath collections contextlib contextvars copy dataclasses enum fractions
    functools hashlib heapq inspect itertools json logging math numbers operator pprint re reprlib string struct
    textwrap threading thread tomllib traceback types unicodedata keyword typing warnings weakref __future__""".split()
)
_IMPURE = frozenset(
    """open input eval exec globals __import__ __subclasses__ hash Thread Timer start_new_thread get_ident
    current_thread locked""".split()
)
# Functions of torch's whose answer follows from their arguments, the graph so far, the key or the thread's state.
PURE_IN_TORCH = frozenset(
    """_assert _autograd_grad _check _dispatch_keys _dispatch_tls_local_exclude_set _dispatch_tls_local_include_set
    _enter_dual_level _enter_inference_mode _get_current_dispatch_mode_stack _get_function_stack_at
    _get_tracing_state _get_group_size_by_name _get_group_tag _grad_decrement_nesting _grad_increment_nesting
    _group_tensors_by_device_and_dtype _has_torch_function _has_torch_function_unary _has_torch_function_variadic
    _infer_size _is_any_autocast_enabled _is_cow_tensor _is_fake_tensor _is_in_optimized_module _is_make_fx_tracing
    _is_torch_function_all_disabled _is_torch_function_enabled _is_torch_function_mode_enabled _is_tracing
    _jvp_decrement_nesting _jvp_increment_nesting _len_torch_function_stack _ntuple _pair _pop_torch_function_stack
    _quadruple _rank_not_in_group _resolve_group_name_by_ranks_and_tag _single _triple _vmap_decrement_nesting
    _vmap_increment_nesting are_deterministic_algorithms_enabled autocast_decrement_nesting
    autocast_increment_nesting broadcast_shapes can_cast elementwise_dtypes get_autocast_dtype get_default_dtype
    get_default_nowrap_functions get_dynamic_layer_stack_depth get_enum get_process_group_ranks get_rank
    get_world_size guard_or_false guard_or_true guard_scalar guard_size_oblivious has_free_unbacked_symbols
    has_static_value is_acceptable is_autocast_enabled is_batchedtensor is_compiling is_complex is_dynamo_compiling
    is_exporting is_floating_point is_functorch_wrapped_tensor is_fx_symbolic_tracing is_fx_tracing is_grad_enabled
    is_in_onnx_export is_inference_mode_enabled is_same_size is_scripting is_tensor is_tensor_like is_tracing numel
    parse peek_interpreter_stack promote_types result_type statically_known_false statically_known_true sym_and
    sym_float sym_int sym_ite sym_max sym_min sym_not sym_or sym_size sym_stride sym_sum _get_node_type
    tree_is_leaf""".split()
)
# Their answers follow from the model of GPU.
ABOUT_THE_GPU = frozenset(
    """get_device_properties get_device_capability can_use_flash_attention can_use_cudnn_attention
    can_use_efficient_attention _can_use_flash_attention _can_use_mem_efficient_attention""".split()
)
# Where torch's operators live, and what builds, traces or checks a graph. A fingerprint adds the rank.
_PURE_PARTS_OF_TORCH = """_C._nn _C._linalg _C._fft _C._special functional nn autograd amp library _library _ops fx func
    _functorch _higher_order_ops _prims _refs _decomp overrides utils._pytree utils.checkpoint compiler _dynamo
    distributed _tensor _subclasses _inductor _guards utils._python_dispatch utils._sympy utils._ordered_set
    utils._contextlib utils._config_module""".split()
_PURE_ELSEWHERE = ("triton", "sympy", "optree", "typing_extensions", "numpy.linalg")
_PURE_PACKAGES = (*(f"torch.{name}" for name in _PURE_PARTS_OF_TORCH), *_PURE_ELSEWHERE)
_QUESTIONS = ("is_", "get_", "are_", "has_", "current_", "device_count", "version")
SHOWING = ("torch._C._log_api_usage", "torch._logging", "torch.profiler", "torch.autograd.profiler")
# A backend may give its example inputs to these, which look at no values.
TAKE_EXAMPLES = (
    *("torch._inductor", "torch._dynamo", "torch._functorch", "torch._subclasses", "torch._guards"),
    *("torch.utils._pytree", "torch.fx.passes.fake_tensor_prop", "torch.fx.passes.regional_inductor"),
)
_PURE_OF_PATHS = frozenset(
    """Path PurePath __truediv__ basename dirname fspath join joinpath normpath split splitext with_name
    with_suffix""".split()
)
_RANDOM = re.compile(r"rand|bernoulli|multinomial|normal_?$|uniform|poisson|exponential_")
# What the premise of a tensor already says of it, and so of every tensor that is computed from it.
PURE_OF_TENSOR = frozenset(
    """shape size stride ndim dim ndimension numel nelement nbytes itemsize element_size dtype type is_floating_point
    is_complex is_signed device get_device is_cpu is_cuda is_meta is_xpu is_mps is_xla is_mtia is_ipu is_maia is_vulkan
    layout is_sparse is_sparse_csr is_mkldnn is_nested is_quantized is_contiguous is_conj is_neg is_inference
    requires_grad placements device_mesh _spec __class__ __len__ __iter__ __contains__ __getitem__ __setitem__
    __torch_function__ __torch_dispatch__ register_hook backward tolist item""".split()
)
TRAITS_OF_TENSOR = PURE_OF_TENSOR - {"__iter__", "__contains__", "__getitem__", "tolist", "item", "type"}
ASKED_OF_TENSOR = {  # where the answer itself has no fingerprint
    "grad_fn": "({0}.grad_fn is None)",
    "grad": "({0}.is_leaf and {0}.grad is None)",
    "_base": "{0}._is_view()",
    "untyped_storage": "{0}.untyped_storage().size()",
}
_NUMPY_FILES = ("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "open_memmap")


def is_pure(module: str) -> bool:
    return module.partition(".")[0].lstrip("_") in _PURE or module in _PURE


def is_pure_in_python(module: str, name: str) -> bool:
    """For a function of the standard library that untraced code calls."""
    if module.startswith(("pathlib", "posix")):
        return name in _PURE_OF_PATHS
    return is_pure(module) and not (module in ("builtins", "threading", "_thread") and name in _IMPURE)


def is_pure_in_torch(function: object, module: str, name: str) -> bool:
    """For a function of torch or numpy that untraced code calls."""
    is_operator = getattr(function, "__qualname__", "").startswith("_VariableFunctionsClass.") and name != "from_file"
    is_arithmetic = module.startswith("numpy") and "random" not in module and name not in _NUMPY_FILES
    if is_operator or is_arithmetic or module.startswith(_PURE_PACKAGES) or name.startswith(("_check", "sym_")):
        return True
    is_class = isinstance(function, type) and "random" not in module
    return is_class or name in PURE_IN_TORCH | ABOUT_THE_GPU or name in vars(torch.Tensor) | vars(torch._C.TensorBase)


def is_question(module: str, name: str) -> bool:
    """Whether a function of torch's only tells of the process, so that a load can ask it again."""
    is_answered = name in PURE_IN_TORCH | ABOUT_THE_GPU or module.startswith(_PURE_PACKAGES)
    return not is_answered and (name.lstrip("_").startswith(_QUESTIONS) or name.endswith("_enabled"))


def draws_random_numbers(name: str) -> bool:
    return bool(_RANDOM.search(name)) and not name.startswith(("torch._inductor", "torch.fx", "numpy", "sympy"))


def may_name_a_gpu(name: str, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call may read the index of a device, or spell one, as `x.to(0)` does."""
    places = [kwargs.get("device"), *(args if name in ("to", "cuda", "device") else ())]
    is_spelt = any(type(place) is int or (type(place) is str and ":" in place) for place in places)
    return is_spelt or name in ("get_device", "current_device", "current_device_index", "current_stream")


def hash_seed() -> str:
    """The source of a premise on the order of a set of strings. Only with PYTHONHASHSEED can that hold again."""
    if sys.flags.ignore_environment or not os.environ.get("PYTHONHASHSEED", "").isdigit():
        raise Unportable("it goes through a set of strings, whose order differs in each process; sort it")
    return "hash('a string')"
