"""Hooks into AOTAutograd, which stop it at a graph that is stored, and take what its compilers return."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch._functorch import config
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler, make_boxed_func
from torch._inductor.output_code import OutputCode

from magicache.torch_compat.compiler.aot_autograd import CallableOutput, FrozenOutput, FxOutput
from magicache.torch_compat.patches import patched
from magicache.torch_compat.protocols import Function

_COMPILERS = ("fw_compiler", "bw_compiler", "inference_compiler")
_SETTINGS = ("num_params_buffers", "keep_inference_input_mutations", "dynamic_shapes", "static_input_indices")
_BOXES = ("boxed_nop.", "make_boxed_func.")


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

    return patched({"torch._functorch.aot_autograd:aot_stage2_compile": hook})


def _graph_behind(result: object) -> Any:
    """Return the FX graph behind a compiler's result, or None.

    The result may be the graph itself, its `forward`, or either in one of torch's boxed functions.
    """
    if isinstance(result, FunctionType) and result.__qualname__.startswith(_BOXES) and result.__closure__:
        is_torchs = result.__globals__["__name__"].startswith("torch.")
        return next(filter(None, (_graph_behind(cell.cell_contents) for cell in result.__closure__ if is_torchs)), None)
    if isinstance(result, MethodType) and result.__name__ in ("forward", "_lazy_forward"):
        result = result.__self__
    return result if isinstance(result, torch.fx.GraphModule) else None


def taking_results(around: Callable[[Any], AbstractContextManager[None]], freezes: bool) -> Any:
    """Return a hook for `AotAutograd.__call__`, by which a cache entry can hold what the backend's compilers return.

    Each compiler runs inside `around(graph)`.
    """
    as_the_user_set_them = {
        "torch._functorch.config:bundled_autograd_cache": config.bundled_autograd_cache,
        "torch._functorch.config:force_autograd_cache": config.force_autograd_cache,
    }

    def taking(compiler: Function) -> Any:
        def compile_graph(graph: torch.fx.GraphModule, *args: object, **kwargs: object) -> Any:
            with around(graph), patched(as_the_user_set_them):
                result = compiler(graph, *args, **kwargs)
            if (module := _graph_behind(result)) is not None:
                return FxOutput(module)
            is_boxed = getattr(result, "_boxed_call", False)
            if isinstance(result, OutputCode):
                return result
            return CallableOutput(result if is_boxed else make_boxed_func(result))

        return compile_graph

    def hook(call: Function, backend: Any, *args: object, **kwargs: object) -> Any:
        given = backend.kwargs
        if not isinstance(given["fw_compiler"], SerializableAOTDispatchCompiler):  # which Inductor's is
            given = given | {name: taking(given.get(name) or given["fw_compiler"]) for name in _COMPILERS}
        elif freezes and isinstance(freezing := given.get("inference_compiler"), functools.partial):
            given = given | {"inference_compiler": lambda *a, **k: FrozenOutput(freezing(*a, **k))}
        return call(type(backend)(**given), *args, **kwargs)

    return hook
