"""Inductor as a backend, and the compiled graphs that it gives."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from types import SimpleNamespace
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.runtime.runtime_utils import triton_cache_dir
from torch._inductor.utils import _unstable_customized_partition_wrapper

from magicache.errors import ConfigError
from magicache.torch_compat import cuda_graphs, settings
from magicache.torch_compat.donation import copying_if_retained
from magicache.torch_compat.patches import patched
from magicache.torch_compat.private import CUDA_GRAPH_TREES
from magicache.torch_compat.protocols import Backend, Function

StartBuild = Callable[[], Callable[[], Any]]  # starts to build a C++ kernel, and gives a function that waits for it
CPP_ENTRY_POINT = "kernel"
TAKE_A_DEVICE_INDEX = ("cuda._DeviceGuard", "cuda.set_device", "get_raw_stream", "cuda.current_stream")
NAMESPACE_ALIASES = {"aten": "aten", "inductor_ops": "inductor", "_quantized": "_quantized"}  # in a wrapper


@dataclass(frozen=True)
class Recording:
    """One function of a wrapper that runs as a CUDA graph."""

    is_partition: bool
    static: Sequence[int]
    keywords: dict[str, Any] | None  # for `cudagraphify_impl`, if that is what records it


@dataclass(frozen=True)
class Output:
    """What Inductor made of a forward or a backward graph, as this process runs it."""

    graph: Any  # its CompiledFxGraph
    scope: dict[str, Any]  # the globals of its wrapper
    overwritten: list[int]  # inputs of a backward whose memory it reuses. See Note [Donated buffers]
    triton_cache: str  # the folder at that time: `force_disable_caches` makes a new one for each graph
    recordings: list[Recording] = field(default_factory=list)
    ends_step_on: list[int] = field(default_factory=list)  # the device, if only its forward is a CUDA graph


def torch_backend(options: Any) -> Backend:
    """The backend as torch.compile would make it. It rejects unknown options."""
    if options.backend == "inductor":
        try:
            return torch._TorchCompileInductorWrapper(options.mode, options.options, options.dynamic)
        except RuntimeError as error:
            raise ConfigError(f"magicache.compile: {str(error).partition(', known options')[0]}") from None
    return torch._TorchCompileWrapper(options.backend, options.mode, options.options, options.dynamic)


@contextlib.contextmanager
def watching(on_graph: Callable[[Any], None], outputs: dict[str, Output], donated: list[int]) -> Iterator[None]:
    """Show `on_graph` each graph before code is generated for it, and add the result to `outputs` by its cache key.

    `donated` is filled before the backward is compiled.
    """
    latest: Output | None = None

    def hook(generate: Function, graph: torch.fx.GraphModule, *args: object, **kwargs: object) -> Any:
        nonlocal latest
        on_graph(graph)
        compiled, latest = generate(graph, *args, **kwargs), None
        if scope := getattr(getattr(compiled, "current_callable", None), "__globals__", None):
            overwritten = _reused(compiled.source_code, donated) if kwargs.get("is_backward") else []
            latest = outputs[compiled.cache_key] = Output(compiled, scope, overwritten, triton_cache_dir(0))
            compiled.current_callable = copying_if_retained(compiled.current_callable, overwritten)
        return compiled

    def on_recording(record: Function, function: Any, *args: object, **kwargs: object) -> Any:
        """Inductor does this right after it has generated the code."""
        run = record(function, *args, **kwargs)
        held = inspect.getclosurevars(run).nonlocals
        is_of_trees = getattr(held["cudagraphify_fn"], "func", record).__module__ == CUDA_GRAPH_TREES
        keywords = _without_compiler(held["cudagraphify_fn"].keywords) if is_of_trees else None
        if latest:
            is_partition = function.__name__.startswith("partition_")
            latest.recordings.append(Recording(is_partition, held["static_input_idxs"], keywords))
        return run

    def on_no_recording(_: Any, graph: Any, forwards_device: Any) -> None:
        """In place of torch's own, which before 2.16 fails unless the forward has run."""
        device = forwards_device and forwards_device.value
        if graph.fx_kwargs["is_backward"] and config.triton.cudagraph_trees and device is not None:
            graph.current_callable = cuda_graphs.ending_the_step(graph.current_callable, device)
            if latest:
                latest.ends_step_on.append(device)

    hooks = {"cudagraphify": on_recording, "maybe_handle_backward_generation": on_no_recording}
    hooks |= {"fx_codegen_and_compile": hook, "get_donated_idxs": lambda _: [*donated]}
    with patched("inductor's graphs", "donation", "CUDA graphs", **hooks):
        yield


def _without_compiler(keywords: dict[str, Any]) -> dict[str, Any]:
    """The same, with no object whose class is Inductor's or Dynamo's."""

    def plain(place: Any) -> SimpleNamespace:
        values = {part.name: getattr(place, part.name) for part in fields(place)}
        return SimpleNamespace(**values | {"users": [*map(plain, place.users)]})

    return keywords | {"placeholders": tuple(map(plain, keywords["placeholders"])), "compile_id": None}


def defaults_of_cuda_graphs() -> dict[str, object]:
    """Of the settings that their runtime reads on each call. A program that changes one has imported Inductor."""
    names = [name for name in config._config if re.fullmatch(r"triton\..*cudagraph.*|assume_aligned_inputs", name)]
    return {name: settings.default_of(config._config[name]) for name in names}


def _reused(wrapper: str, donated: list[int]) -> list[int]:
    """The donated inputs that a wrapper makes another buffer of. All of them, if it is not written as expected."""
    unpacked = re.findall(r"^ +(\w+(?:, \w+)*),? *= args$", wrapper, re.MULTILINE)
    if len(unpacked) != 1 or max(donated, default=0) >= len(names := unpacked[0].split(", ")):
        return [*donated]
    aliased = set(re.findall(r"^ +\w+ = (?:reinterpret_tensor\()?(\w+)[,;\n ]", wrapper, re.MULTILINE))
    return [index for index in donated if names[index] in aliased]


@contextlib.contextmanager
def noting_packed_weights(recipes: dict[int, tuple[Any, ...]]) -> Iterator[None]:
    """Freezing packs weights for MKL, into tensors that cannot be pickled. This notes how, by their address."""

    def hook(call: Function, folder: object, op: object, args: object, kwargs: object) -> Any:
        result = call(folder, op, args, kwargs)
        if type(result) is torch.Tensor and result.is_mkldnn:
            recipes[torch.ops.mkldnn.data_ptr(result)] = (result, op, args, kwargs)
        return result

    with patched("constant folding", call_function=hook):
        yield


def building_for(level: str, vector_bits: int) -> contextlib.AbstractContextManager[None]:
    """Build C++ kernels for a level of x86-64, in place of the CPU at hand."""

    def flags(original: Function, *args: object, **kwargs: object) -> Any:
        compiling, linking = original(*args, **kwargs)
        return [flag for flag in compiling if not flag.startswith("march=")] + [f"march={level}"], linking

    return patched("a level of CPU", _get_optimization_cflags=flags, simdlen=vector_bits)


def intercepting_builds(handle: Callable[[Any, StartBuild], Any]) -> contextlib.AbstractContextManager[None]:
    """Send each C++ kernel that a wrapper asks for to `handle`, with its `cpp_source`."""

    def hook(load: Function, cls: type, argtypes: Any, main_code: str, *args: object, **kwargs: Any) -> Any:
        source = cpp_source(argtypes, main_code, kwargs.get("kernel_code"))
        return handle(source, lambda: load(cls, argtypes, main_code, *args, **kwargs))

    return patched("C++ builds", load_pybinding_async=hook)


def cpp_source(argtypes: Any, code: str, kernel_code: str | None = None) -> object:
    return list(argtypes), code, kernel_code


def cpp_command(instructions: object = None) -> list[str]:
    """The compiler's version, and how a wrapper's kernel would be built now, but for the folders of headers.

    `instructions` is one of Inductor's sets of vector instructions, in place of the one that it picks.
    """
    from torch._inductor import codecache, cpp_builder, cpu_vec_isa

    flags = codecache.CppPythonBindingsCodeCache.cpp_compile_command_flags
    instructions = cpu_vec_isa.pick_vec_isa() if instructions is None else instructions
    options = cpp_builder.CppTorchDeviceOptions(vec_isa=instructions, device_type="cpu", **flags)
    words = cpp_builder.CppBuilder("o", "i", options).get_command_line().split()
    version = cpp_builder.get_compiler_version_info(options.get_compiler())
    return [version, *(word for word in words[1:] if "/" not in word)]


def is_generating_code() -> bool:
    from torch._inductor.virtualized import V

    return bool(getattr(V.graph, "scheduler", None))


def extern_kernel(name: str) -> Any:
    return getattr(importlib.import_module("torch._inductor.select_algorithm").extern_kernels, name)


def separate_kernels(graph: object) -> dict[str, tuple[str, str]]:
    """From torch 2.16, the names and sources of Triton kernels are kept beside the wrapper, by their variable."""
    return dict(getattr(graph, "kernel_sources", {}))


def inputs_to_align(graph: Any) -> list[int]:
    """From torch 2.13, the wrapper itself aligns the inputs that it only reads."""
    aligns_itself = getattr(graph, "_defers_input_alignment", False)
    return [index for index in graph.inputs_to_check if index in graph.mutated_input_idxs or not aligns_itself]


def is_wrapped_after_compiling(graph: object) -> bool:
    """Whether torch puts something around Inductor's wrapper, or around its partitions, when it loads this graph."""
    of_partitions = config.graph_partition and _unstable_customized_partition_wrapper.wrapper
    return bool(getattr(graph, "_wrap_compiled_regions", 0) or of_partitions or getattr(config, "cudagraph_policy", 0))


def replace_wrapper(graph: Any, source: str, needs_triton: bool) -> None:
    from torch._inductor.codecache import get_hash

    graph.source_code, graph.cache_key, graph.cache_linemap, graph.kernel_sources = source, get_hash(source), [], {}
    # torch's copy of Triton's cache files saves a compile only where Triton has to launch a kernel.
    bundle = graph._triton_bundle
    graph._triton_bundle = type(bundle)(bundle.kernel_artifacts, []) if bundle and needs_triton else None
