"""Inductor as a backend, and the compiled graphs that it gives."""

from __future__ import annotations

import contextlib
import importlib
import shlex
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.runtime.runtime_utils import triton_cache_dir
from torch._inductor.utils import _unstable_customized_partition_wrapper

from magicache.errors import ConfigError
from magicache.torch_compat.patches import patched
from magicache.torch_compat.private import CUDA_GRAPH_TREES
from magicache.torch_compat.protocols import Backend, Function

StartBuild = Callable[[], Callable[[], Any]]  # starts to build a C++ kernel, and gives a function that waits for it
CPP_ENTRY_POINT = "kernel"
TAKE_A_DEVICE_INDEX = ("cuda._DeviceGuard", "cuda.set_device", "get_raw_stream", "cuda.current_stream")
PASSES = "torch._inductor.fx_passes"
NAMESPACE_ALIASES = {"aten": "aten", "inductor_ops": "inductor", "_quantized": "_quantized"}  # in a wrapper


def torch_backend(options: Any) -> Backend:
    """Return the backend as torch.compile would make it. Raise ConfigError for an option that Inductor rejects."""
    if options.backend == "inductor":
        try:
            return torch._TorchCompileInductorWrapper(options.mode, options.options, options.dynamic)
        except RuntimeError as error:
            raise ConfigError(f"magicache.compile: {str(error).partition(', known options')[0]}") from None
    return torch._TorchCompileWrapper(options.backend, options.mode, options.options, options.dynamic)


def intercepting_builds(handle: Callable[[Any, StartBuild], Any]) -> contextlib.AbstractContextManager[None]:
    """Send each C++ kernel that a wrapper asks for to `handle`, with its `cpp_source`."""

    def hook(load: Function, cls: type, argtypes: Any, main_code: str, *args: object, **kwargs: Any) -> Any:
        source = cpp_source(argtypes, main_code, kwargs.get("kernel_code"))
        return handle(source, lambda: load(cls, argtypes, main_code, *args, **kwargs))

    return patched({"torch._inductor.codecache:CppPythonBindingsCodeCache.load_pybinding_async": hook})


def cpp_source(argtypes: Any, code: str, kernel_code: str | None = None) -> object:
    """Return the value that identifies the source of a C++ kernel."""
    return list(argtypes), code, kernel_code


def cpp_command(instructions: object = None) -> list[str]:
    """Return the compiler's version, and the flags that would build a wrapper's kernel now, without any paths.

    `instructions` is one of Inductor's sets of vector instructions, in place of the one that it picks.
    """
    from torch._inductor import codecache, cpp_builder, cpu_vec_isa

    flags = codecache.CppPythonBindingsCodeCache.cpp_compile_command_flags
    instructions = cpu_vec_isa.pick_vec_isa() if instructions is None else instructions
    options = cpp_builder.CppTorchDeviceOptions(vec_isa=instructions, device_type="cpu", **flags)
    words = cpp_builder.CppBuilder("o", "i", options).get_command_line().split()
    version = cpp_builder.get_compiler_version_info(options.get_compiler())
    return [version, *(word for word in words[1:] if "/" not in word)]


def tests_to_come() -> list[tuple[Any, str]]:
    """Return each set of vector instructions that Inductor has yet to test, with the source of its slowest test."""
    from torch._inductor import cpu_vec_isa

    if cpu_vec_isa.valid_vec_isa_list.cache_info().currsize or config.cpp.vec_isa_ok is not None:
        return []
    of_this_cpu = set(cpu_vec_isa.x86_isa_checker())
    candidates = [each for each in cpu_vec_isa.supported_vec_isa_list if of_this_cpu.issuperset(str(each).split())]
    return [(each, cpu_vec_isa.VecISA._avx_code) for each in candidates]


def build_of_test(instructions: Any, code: str) -> tuple[list[str], str]:
    """Return the command by which Inductor would build a test, and the file that it writes. Nothing is built."""
    builds = []

    def stop(get_path: Function, builder: Any) -> None:
        builds.append((shlex.split(builder.get_command_line()), get_path(builder)))
        raise InterruptedError  # which `check_build` takes for a failed test, and does not remember

    with patched({"torch._inductor.cpp_builder:CppBuilder.get_target_file_path": stop}):
        instructions.check_build(code)
    return builds[0]


def is_generating_code() -> bool:
    from torch._inductor.virtualized import V

    return bool(getattr(V.graph, "scheduler", None))


def extern_kernel(name: str) -> Any:
    return getattr(importlib.import_module("torch._inductor.select_algorithm").extern_kernels, name)


def separate_kernels(graph: object) -> dict[str, tuple[str, str]]:
    """Return the name and the source of each Triton kernel that is kept beside the wrapper, by its variable.

    torch keeps them there from 2.16.
    """
    return dict(getattr(graph, "kernel_sources", {}))


def inputs_to_align(graph: Any) -> list[int]:
    """Return the inputs to align before a call. From torch 2.13, the wrapper itself aligns those that it only reads."""
    aligns_itself = getattr(graph, "_defers_input_alignment", False)
    return [index for index in graph.inputs_to_check if index in graph.mutated_input_idxs or not aligns_itself]


def is_wrapped_after_compiling(graph: object) -> bool:
    """Say whether torch puts something around Inductor's wrapper, or around its partitions, as it loads a graph."""
    of_partitions = config.graph_partition and _unstable_customized_partition_wrapper.wrapper
    return bool(getattr(graph, "_wrap_compiled_regions", 0) or of_partitions or getattr(config, "cudagraph_policy", 0))


def replace_wrapper(graph: Any, source: str, needs_triton: bool) -> None:
    """Give a compiled graph another Python wrapper, and drop what torch keeps for the old one."""
    from torch._inductor.codecache import get_hash

    graph.source_code, graph.cache_key, graph.cache_linemap, graph.kernel_sources = source, get_hash(source), [], {}
    # torch's copy of Triton's cache files saves a compile only where Triton has to launch a kernel.
    bundle = graph._triton_bundle
    graph._triton_bundle = type(bundle)(bundle.kernel_artifacts, []) if bundle and needs_triton else None
