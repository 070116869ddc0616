"""Judge a call of a library's function whose result gets into compiled code: it is pure, repeated at load, or refused.

This holds for a call that Dynamo answers while it traces, and for one that untraced code makes. Whatever is not listed
here is taken to give another result in another process.
"""

from __future__ import annotations

import enum
import importlib.metadata
import importlib.util
import logging
import os
import pathlib
import sys
import types
from typing import Any

import torch

from magicache.cpython.names import home
from magicache.cpython.wrappers import BOUND_NATIVELY
from magicache.errors import Unportable
from magicache.state.arguments import leaves
from magicache.state.owners import Owner, owner_of, owner_of_module

NATIVE = (*BOUND_NATIVELY, types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
# The answers of these functions may differ between processes, and asking changes nothing.
_REPEATED_AT_LOAD = (
    *(importlib.util.find_spec, importlib.metadata.version, sys.getrecursionlimit, logging.getLogger),
    *(os.path.exists, os.path.isfile, os.path.isdir, pathlib.Path.exists, pathlib.Path.is_file, pathlib.Path.is_dir),
    *(torch.get_num_threads, torch.get_device_module),
)
# Standard modules whose results follow from their arguments. The others may read files, clocks or entropy, or as
# `decimal` does, a context of the thread.
_PURE = frozenset(
    """abc ast bisect builtins cmath collections contextlib contextvars copy dataclasses enum fractions
    functools hashlib heapq inspect itertools json logging math numbers operator pprint re reprlib string struct
    textwrap threading thread tomllib traceback types unicodedata keyword typing warnings weakref __future__""".split()
)
_IMPURE_BUILTINS = frozenset("open input eval exec globals __import__ __subclasses__ hash".split())
# These modules also tell of threads, of the stack or of files. So untraced code may call only some of their functions.
_LOCKS = "Lock RLock allocate_lock lock local _local acquire release is_set __enter__ __exit__"
_PURE_PARTS_OF_PYTHON = {
    "threading": _LOCKS,
    "_thread": _LOCKS,
    "inspect": """Parameter Signature apply_defaults bind bind_partial cleandoc get_annotations getattr_static
        getclosurevars getfullargspec getmembers getmodule getmro isabstract isasyncgenfunction isbuiltin isclass iscode
        iscoroutinefunction isdatadescriptor isfunction isgenerator isgeneratorfunction ismethod ismethoddescriptor
        ismodule isroutine replace signature unwrap""",
}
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
# The answers of these functions follow from the model of GPU.
ABOUT_THE_GPU = frozenset(
    """get_device_properties get_device_capability can_use_flash_attention can_use_cudnn_attention
    can_use_efficient_attention _can_use_flash_attention _can_use_mem_efficient_attention""".split()
)
# Modules whose functions compute on their arguments, or build, trace or check a graph. Each stands for itself and the
# modules in it. A package that also measures time, reads the machine or talks to other ranks has only its parts here.
# Whether one of these draws real random numbers is observed: see Note [Real random numbers].
_PURE_PARTS_OF_TORCH = """_C._nn _C._linalg _C._fft _C._special _C._functorch _C._functionalization functional nn linalg
    fft special sparse nested signal distributions return_types amp library _library _ops fx func _functorch
    _higher_order_ops _prims _prims_common _refs _decomp _meta_registrations overrides compiler _tensor _subclasses
    _guards _utils _VF _compile _dispatch _jit_internal export _export ao storage cuda.amp cpu.amp utils._stats
    autograd.function autograd.functional autograd.grad_mode autograd.graph autograd.forward_ad
    utils._pytree utils._cxx_pytree utils.checkpoint utils._python_dispatch utils._mode_utils utils._sympy
    utils._ordered_set utils._contextlib utils._config_module utils._device utils.flop_counter utils.weak
    _dynamo.backends _dynamo.decorators _dynamo.eval_frame _dynamo.exc _dynamo.source _dynamo.external_utils
    _dynamo.code_context _dynamo.output_graph
    _inductor.compile_fx _inductor.standalone_compile _inductor.output_code _inductor.config _inductor.choices
    _inductor.codegen _inductor.constant_folding _inductor.custom_graph_pass _inductor.decomposition
    _inductor.dependencies _inductor.fx_passes _inductor.fx_utils _inductor.graph _inductor.heuristics
    _inductor.inductor_prims _inductor.ir _inductor.kernel _inductor.loop_body _inductor.lowering _inductor.ops_handler
    _inductor.pattern_matcher _inductor.scheduler _inductor.select_algorithm _inductor.sizevars
    _inductor.template_heuristics _inductor.virtualized
    distributed.tensor distributed.device_mesh distributed._functional_collectives
    distributed._mesh_layout""".split()
_PURE_ELSEWHERE = """functorch networkx.algorithms networkx.classes numpy optree sympy torchgen triton.language
    triton.runtime.autotuner triton.runtime.jit typing_extensions"""
_PURE_PACKAGES = (
    *(f"torch.{name}." for name in _PURE_PARTS_OF_TORCH),
    *(f"{name}." for name in _PURE_ELSEWHERE.split()),
)
# Pure functions of modules that also have others. They are by module, since a name alone says too little.
_PURE_FUNCTIONS = {
    "torch.autograd": "grad backward",
    "torch._dynamo.utils": """deepcopy_to_fake_tensor detect_fake_mode dynamo_timed flatten_graph_inputs get_fake_value
        is_node_meta_valid lazy_format_graph_code preserve_rng_state set_example_value to_fake_tensor""",
    "torch._inductor": "compile standalone_compile list_mode_options list_options",
    "torch._inductor.utils": """argsort ceildiv convert_shape_to_inductor convert_shape_to_symint get_dtype_size
        getvalue has_free_symbols indent is_dynamic is_gpu is_pointwise_use is_view next_power_of_2 pad_listlike splice
        sympy_dot sympy_index_symbol sympy_product sympy_subs writeline writelines""",
    "torch.distributed.distributed_c10d": """_get_default_group _get_process_group_name _resolve_process_group
        get_backend get_global_rank get_group_rank is_initialized""",
    "torch.distributed": "is_available",
    "torch._C._distributed_c10d": "name rank size",
    "torch._C": "apply _dispatch_has_kernel_for_dispatch_key _dispatch_has_kernel_for_any_dispatch_key _get_schema",
    "triton": "cdiv next_power_of_2",
}
# A function of `torch` or `torch._C` only computes on its arguments if the first is one of these, as in a method call.
_VALUES = (
    *(torch.Tensor, torch.UntypedStorage, torch.Size, torch.dtype, torch.device, torch.finfo, torch.iinfo),
    *(torch.SymInt, torch.SymFloat, torch.SymBool, torch.fx.GraphModule, torch.fx.Node, torch.DispatchKeySet),
    *(torch.FunctionSchema, torch.Argument, torch.Type, torch.autograd.function.FunctionCtx),
)
_MAKING_OR_ENTERING = ("__new__", "__init__", "__enter__", "__exit__")
_QUESTIONS = ("is_", "get_", "are_", "has_", "current_", "device_count", "version")
SHOWING = ("torch._C._log_api_usage", "torch._logging", "torch.autograd.profiler.record_function")
# A backend may give its example inputs to these, which look at no values.
TAKE_EXAMPLES = (
    *("torch._inductor", "torch._dynamo", "torch._functorch", "torch._subclasses", "torch._guards"),
    *("torch.utils._pytree", "torch.fx.passes.fake_tensor_prop", "torch.fx.passes.regional_inductor"),
)
_PURE_OF_PATHS = frozenset(
    """Path PurePath __truediv__ basename dirname fspath join joinpath normpath split splitext with_name
    with_suffix""".split()
)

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
_READ_FILES = ("from_file", "load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "open_memmap")


class Verdict(enum.Enum):
    PURE = enum.auto()  # its result follows from its arguments
    REPEAT = enum.auto()  # a load calls it again, and compares the results
    REFUSE = enum.auto()  # what it gets into is not stored


def judge(function: object, arguments: list[Any], is_folded: bool = False) -> Verdict:
    """Judge a call. It `is_folded` if Dynamo made its result a constant, where a part of torch is not trusted whole."""
    module, name = module_and_name(function)
    owner = owner_of_module(module)
    if is_question(function):
        return Verdict.REPEAT
    if owner is Owner.PYTHON:
        is_pure = _is_pure_in_python(module, name)
    elif is_folded:  # a function of the program's is either traced or fingerprinted whole
        is_pure = owner is not Owner.TORCH or name in PURE_IN_TORCH
    elif owner not in (Owner.TORCH, Owner.DEPENDENCY):
        is_pure = owner is Owner.MAGICACHE
    elif _asks_about_the_process(module, name) and not any(map(_is_torchs, leaves(arguments))):
        return Verdict.REPEAT
    else:
        is_pure = _is_pure_in_torch(function, module, name, arguments[0] if arguments else None)
    return Verdict.PURE if is_pure else Verdict.REFUSE


def refusal(function: object) -> Unportable:
    """Return the error to raise for a call that was judged `Verdict.REFUSE`."""
    return Unportable(f"it uses {'.'.join(module_and_name(function))}, whose result may differ in another process")


def is_question(function: object) -> bool:
    """Say whether this is one of the functions that are repeated at load whatever their arguments are."""
    return any(function is each for each in _REPEATED_AT_LOAD)


def module_and_name(function: object) -> tuple[str, str]:
    """Return the module and the name of a function, or of the class of a callable object."""
    if not isinstance(function, NATIVE):
        return home(function), getattr(function, "__name__", None) or type(function).__name__
    holder = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    return getattr(function, "__module__", None) or home(holder), function.__name__


def is_pure_module(module: str) -> bool:
    """Say whether this is a standard module whose results follow from their arguments."""
    return module.partition(".")[0].lstrip("_") in _PURE or module in _PURE


def _is_pure_in_python(module: str, name: str) -> bool:
    if module.startswith(("pathlib", "posix")):
        return name in _PURE_OF_PATHS
    if module in _PURE_PARTS_OF_PYTHON:
        return name in _PURE_PARTS_OF_PYTHON[module].split()
    return is_pure_module(module) and not (module == "builtins" and name in _IMPURE_BUILTINS)


def _is_pure_in_torch(function: object, module: str, name: str, first_argument: object) -> bool:
    """Say whether a function of torch's, or of a library that torch needs, only computes on its arguments."""
    if "random" in module or name in _READ_FILES:
        return False
    if _is_listed(module, name) or isinstance(function, type) or name in _MAKING_OR_ENTERING:
        return True
    if module not in ("torch", "torch._C"):
        return False
    is_operator = getattr(function, "__qualname__", "").startswith(("_VariableFunctionsClass.", "Tensor"))
    return is_operator or name.startswith(("_check", "sym_")) or isinstance(first_argument, _VALUES)


def _asks_about_the_process(module: str, name: str) -> bool:
    return not _is_listed(module, name) and (name.lstrip("_").startswith(_QUESTIONS) or name.endswith("_enabled"))


def _is_torchs(value: object) -> bool:
    """Say whether this is a tensor or another of torch's objects that a premise cannot spell."""
    is_constant = isinstance(value, torch.dtype | torch.device)
    return isinstance(value, torch.Tensor) or (owner_of(type(value)) is Owner.TORCH and not is_constant)


def _is_listed(module: str, name: str) -> bool:
    if name in PURE_IN_TORCH or name in ABOUT_THE_GPU or f"{module}.".startswith(_PURE_PACKAGES):
        return True
    return name in _PURE_FUNCTIONS.get(module, "").split()


def may_name_a_gpu(name: str, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """Say whether a call may read the index of a device, or spell one, as `x.to(0)` does."""
    places = [kwargs.get("device"), *(args if name in ("to", "cuda", "device") else ())]
    is_spelt = any(type(place) is int or (type(place) is str and ":" in place) for place in places)
    return is_spelt or name in ("get_device", "current_device", "current_device_index", "current_stream")


def hash_seed(or_else: str = "it goes through a set of strings, whose order differs in each process; sort it") -> str:
    """Return the source for a premise on the hashes of strings, and so on the order of a set of them.

    Raise Unportable with the message `or_else` if PYTHONHASHSEED is not set, as that premise then cannot hold again.
    """
    if sys.flags.ignore_environment or not os.environ.get("PYTHONHASHSEED", "").isdigit():
        raise Unportable(or_else)
    return "hash('a string')"
