"""`torch.compile` itself: where it starts to trace, what it returns, and how to take its place.

Note [Taking the place of torch.compile]
A library may hold `torch.compile` already, to call it or to wrap it. So the function is not replaced; its code is:

    from torch import compile    # or Lightning puts a wrapper round it
    magicache.install()
    compile(model)               # the wrapper runs as before, and then magicache does
"""

from __future__ import annotations

import inspect
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from magicache.cpython.wrappers import cell_values
from magicache.torch_compat.protocols import Function
from magicache.torch_compat.releases import if_imported

# This module must import on any release of torch, so it reads no private name as it loads, nor imports `private.py`.
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
MODULE_CALL, REPLICATE = "_call_impl", "_replicate_for_data_parallel"
CALLS_OF_A_MODULE = (MODULE_CALL, "_wrapped_call_impl", "_lazy_forward")  # torch starts at the frames under these
WRAPPER_FILE = "<torch.compile>"  # in the code of the function that torch.compile returns after `install`
WRAPPER_MODULE, WRAPPER_CLASS = "torch._dynamo.eval_frame", "OptimizedModule"
# Dynamo starts at no frame of torch's own files, but for these.
_TRACED = (
    *("optim/", "nn/attention/flex_attention", "ao/quantization/stubs", "export/unflatten", "_export/db/examples"),
    *("_export/wrappers", "distributed/algorithms/_checkpoint/checkpoint_wrapper", "distributed/tensor/_api"),
    *("distributed/tensor/parallel/_data_parallel_utils", "_functorch/apis", "_functorch/deprecated"),
)
# Methods of torch's wrapper of a module. Some of them replace its `forward`.
METHODS_OF_WRAPPER = ("get_compiler_config", "_aot_compile", "_save_aot_compiled_module", "_load_aot_compiled_module")


def is_skipped(path: str) -> bool:
    """Say whether this is a file of torch's at whose frames Dynamo does not start to trace."""
    return path.startswith(_TORCH_FOLDER) and not path.removeprefix(_TORCH_FOLDER).startswith(_TRACED)


def has_torchs_forward(module: torch.nn.Module) -> bool:
    """Say whether a module's `forward` is one of torch's own, at which Dynamo does not start to trace."""
    path = getattr(getattr(module.forward, "__code__", None), "co_filename", "")
    return isinstance(module.forward, types.MethodType) and is_skipped(path)


def starts_under(call: object) -> bool:
    """Say whether `call` is that of a module, and Dynamo starts at the frames under it.

    From torch 2.14, `Module.compile` of one of torch's own layers compiles the whole call. Before, it compiles nothing.
    """
    name, module = getattr(call, "__name__", ""), getattr(call, "__self__", None)
    if name == MODULE_CALL and isinstance(module, torch.nn.Module) and torch.__version__ >= "2.14":
        return not has_torchs_forward(module)
    return name in CALLS_OF_A_MODULE


def _wrappers(function: object, depth: int = 8) -> Iterator[types.FunctionType]:
    """Yield `function`, and the functions that it wraps."""
    if isinstance(function, types.FunctionType):
        yield function
    cells = getattr(function, "__closure__", None) or ()
    for inner in (getattr(function, "__wrapped__", None), *cell_values(cells)):
        if depth and callable(inner) and not _is_torchs(function):
            yield from _wrappers(inner, depth - 1)


def _is_torchs(value: object) -> bool:
    return type(value) is types.FunctionType and value.__globals__ is vars(torch) and _is_implementation(value)


def _is_implementation(function: types.FunctionType) -> bool:
    """Tell torch.compile from its typing overloads, which have the same name and no body."""
    return function.__name__ == "compile" and bool(function.__code__.co_names)


def _candidates() -> Iterator[object]:
    """Yield the places where torch's own function may be. A library's wrapper need not lead to it."""
    yield from _wrappers(torch.compile)
    from magicache.cpython.heap import tracked_objects  # a hit seldom gets this far

    yield from tracked_objects()


_FUNCTION: Any = next(filter(_is_torchs, _candidates()))
original: Any = types.FunctionType(_FUNCTION.__code__, vars(torch), "torchs_compile", _FUNCTION.__defaults__)
original.__kwdefaults__, original.__annotations__ = _FUNCTION.__kwdefaults__, _FUNCTION.__annotations__
KEYWORDS = frozenset(original.__kwdefaults__)


def default_backend() -> Any:
    """Return the backend that `torch.compiler.set_default_backend` chose.

    That imports the registry which is read here.
    """
    return if_imported("torch._dynamo.backends.registry._default_backend") or "inductor"


def _redirected(*args: object, _magicache_compile: Function, **keywords: object) -> Any:
    return _magicache_compile(*args, **keywords)


def take_its_place(ours: Callable[..., Any]) -> None:
    """Make torch.compile call `ours`. See Note [Taking the place of torch.compile]."""
    _FUNCTION.__wrapped__ = original  # for its signature
    _FUNCTION.__kwdefaults__ = {**original.__kwdefaults__, "_magicache_compile": ours}
    _FUNCTION.__code__ = _redirected.__code__.replace(co_filename=original.__code__.co_filename, co_name="compile")


def is_replaced() -> bool:
    """Say whether torch.compile goes through the cache."""
    return "_magicache_compile" in _FUNCTION.__kwdefaults__


def caller_in_torch() -> str:
    """Return the calling module if torch is calling torch.compile for its own ends, as in torch.cond.

    Such a caller expects torch's own compile. For any other caller, return an empty string.
    """
    between = {function.__code__ for function in (*_wrappers(torch.compile), _FUNCTION)}
    frame = sys._getframe(2)
    while frame.f_code in between and frame.f_back:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    return module if module.startswith(("torch._", "torch.nn.attention", "torch.export")) else ""


def calling_package() -> str:
    """Return the package whose code calls torch.compile, be it through `Module.compile` or as a decorator."""
    between = {function.__code__ for function in _wrappers(torch.compile)}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("torch", "magicache") and frame.f_code not in between:
            return package
    return ""


def feature_called(caller: str) -> str:
    """Name the feature that the program called, if `caller` compiles for it and not inside another compile."""
    if torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None:
        return ""
    if caller.startswith("torch._higher_order_ops"):
        return "torch.cond, or another op for control flow,"
    return "flex_attention" if caller.startswith("torch.nn.attention") else ""


def optimized_module_class() -> type | None:
    """Return torch's OptimizedModule, or None as long as Dynamo is not imported."""
    return getattr(sys.modules.get(WRAPPER_MODULE), WRAPPER_CLASS, None)


def note_original(wrapper: object, function: object) -> None:
    """Record on a wrapper which function it wraps. Libraries read that from what torch.compile returns."""
    vars(wrapper).update(_torchdynamo_orig_callable=function, _torchdynamo_wrapper_id=id(wrapper))


def inline_in_outer_compiles(wrapper: object, function: object) -> None:
    """Have Dynamo trace `function` where it meets `wrapper`, as it does for its own wrappers."""
    vars(wrapper).update(_torchdynamo_inline=function, _is_torch_compile=True)


def initializing_first(module: Any, forward: Function) -> Function:
    """Return `forward`. For a lazy module, return a function that first has it make its parameters."""

    def call_lazy(*args: object, **kwargs: object) -> Any:
        if "_initialize_hook" in vars(module):
            module._infer_parameters(module, args, kwargs)
        return forward(*args, **kwargs)

    is_lazy = "_initialize_hook" in vars(module) and callable(inspect.getattr_static(module, "_infer_parameters", None))
    return call_lazy if is_lazy else forward
