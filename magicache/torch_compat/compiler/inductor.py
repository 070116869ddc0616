"""Inductor as a backend, and the compiled graphs that it gives."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.runtime.runtime_utils import triton_cache_dir

from magicache.errors import ConfigError
from magicache.torch_compat.patches import patched

Build = Callable[[], Callable[[], Any]]  # starts to build a C++ kernel, and gives a function that waits for it
NAMESPACE_ALIASES = {"aten": "aten", "inductor_ops": "inductor", "_quantized": "_quantized"}  # in a wrapper


@dataclass(frozen=True)
class Output:
    """What Inductor made of a forward or a backward graph, as this process runs it."""

    graph: Any  # its CompiledFxGraph
    scope: dict[str, Any]  # the globals of its wrapper
    triton_cache: str  # the folder at that time: `force_disable_caches` makes a new one for each graph


def torch_backend(options: Any) -> Any:
    """The backend as torch.compile would make it. It rejects unknown options."""
    if options.backend == "inductor":
        try:
            return torch._TorchCompileInductorWrapper(options.mode, options.options, options.dynamic)
        except RuntimeError as error:
            raise ConfigError(f"magicache.compile: {str(error).partition(', known options')[0]}") from None
    return torch._TorchCompileWrapper(options.backend, options.mode, options.options, options.dynamic)


def watching(on_graph: Callable[[Any], None], outputs: dict[str, Output]) -> contextlib.AbstractContextManager[None]:
    """Show `on_graph` each graph before code is generated for it, and add the result to `outputs` by its cache key."""

    def hook(generate: Any, graph: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        on_graph(graph)
        compiled = generate(graph, *args, **kwargs)
        if scope := getattr(getattr(compiled, "current_callable", None), "__globals__", None):
            outputs[compiled.cache_key] = Output(compiled, scope, triton_cache_dir(0))
        return compiled

    return patched("inductor's graphs", fx_codegen_and_compile=hook)


def intercepting_builds(handle: Callable[[Any, Build], Any]) -> contextlib.AbstractContextManager[None]:
    """Send each C++ kernel that a wrapper asks for to `handle`, with its `cpp_source`."""

    def hook(load: Any, cls: type, argtypes: Any, main_code: str, *args: Any, **kwargs: Any) -> Any:
        source = cpp_source(argtypes, main_code, kwargs.get("kernel_code"))
        return handle(source, lambda: load(cls, argtypes, main_code, *args, **kwargs))

    return patched("C++ builds", load_pybinding_async=hook)


def cpp_source(argtypes: Any, code: str, kernel_code: str | None = None) -> object:
    return list(argtypes), code, kernel_code


def extern_kernel(name: str) -> Any:
    return getattr(importlib.import_module("torch._inductor.select_algorithm").extern_kernels, name)


def separate_kernels(graph: Any) -> dict[str, tuple[str, str]]:
    """From torch 2.16, the names and sources of Triton kernels are kept beside the wrapper, by their variable."""
    return dict(getattr(graph, "kernel_sources", {}))


def inputs_to_align(graph: Any) -> list[int]:
    """From torch 2.13, the wrapper itself aligns the inputs that it only reads."""
    aligns_itself = getattr(graph, "_defers_input_alignment", False)
    return [index for index in graph.inputs_to_check if index in graph.mutated_input_idxs or not aligns_itself]


def is_region(graph: Any) -> bool:
    return getattr(graph, "_wrap_compiled_regions", False)


def replace_wrapper(graph: Any, source: str, needs_triton: bool) -> None:
    from torch._inductor.codecache import get_hash

    graph.source_code, graph.cache_key, graph.cache_linemap, graph.kernel_sources = source, get_hash(source), [], {}
    # torch's copy of Triton's cache files saves a compile only where Triton has to launch a kernel.
    bundle = graph._triton_bundle
    graph._triton_bundle = type(bundle)(bundle.kernel_artifacts, []) if bundle and needs_triton else None
