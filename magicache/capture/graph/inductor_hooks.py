"""Hooks into Inductor, which take each graph that it compiles and note how it runs that graph."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from types import SimpleNamespace
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.runtime.runtime_utils import triton_cache_dir

from magicache.keys import cpu
from magicache.replay.graph import cuda_graphs
from magicache.replay.graph.donation import copying_if_retained
from magicache.state import settings
from magicache.torch_compat.patches import patched
from magicache.torch_compat.private import CUDA_GRAPH_TREES
from magicache.torch_compat.protocols import Function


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
        """Note a function that is to run as a CUDA graph. Inductor sets that up right after it generates the code."""
        run = record(function, *args, **kwargs)
        held = inspect.getclosurevars(run).nonlocals
        is_of_trees = getattr(held["cudagraphify_fn"], "func", record).__module__ == CUDA_GRAPH_TREES
        keywords = _without_compiler(held["cudagraphify_fn"].keywords) if is_of_trees else None
        if latest:
            is_partition = function.__name__.startswith("partition_")
            latest.recordings.append(Recording(is_partition, held["static_input_idxs"], keywords))
        return run

    def on_no_recording(_: Any, graph: Any, forwards_device: Any) -> None:
        """Have a backward with no CUDA graph end the step.

        This replaces torch's own function, which before 2.16 fails unless the forward has run.
        """
        device = forwards_device and forwards_device.value
        if graph.fx_kwargs["is_backward"] and config.triton.cudagraph_trees and device is not None:
            graph.current_callable = cuda_graphs.ending_the_step(graph.current_callable, device)
            if latest:
                latest.ends_step_on.append(device)

    hooks = {
        "torch._inductor.compile_fx:fx_codegen_and_compile": hook,
        "torch._inductor.graph:get_donated_idxs": lambda _: [*donated],  # see Note [Donated buffers]
        "torch._inductor.compile_fx:cudagraphify": on_recording,
        "torch._inductor.output_code:maybe_handle_backward_generation": on_no_recording,
    }
    with patched(hooks):
        yield


def _without_compiler(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return these keywords with no object whose class is Inductor's or Dynamo's."""

    def plain(place: Any) -> SimpleNamespace:
        values = {part.name: getattr(place, part.name) for part in fields(place)}
        return SimpleNamespace(**values | {"users": [*map(plain, place.users)]})

    return keywords | {"placeholders": tuple(map(plain, keywords["placeholders"])), "compile_id": None}


def defaults_of_cuda_graphs() -> dict[str, object]:
    """Return the defaults of the settings that the runtime of CUDA graphs reads on each call.

    A program that changes one has imported Inductor.
    """
    names = [name for name in config._config if re.fullmatch(r"triton\..*cudagraph.*|assume_aligned_inputs", name)]
    return {name: settings.default_of(config._config[name]) for name in names}


def _reused(wrapper: str, donated: list[int]) -> list[int]:
    """Return the donated inputs that a wrapper makes another buffer of, or all if it is not written as expected."""
    unpacked = re.findall(r"^ +(\w+(?:, \w+)*),? *= args$", wrapper, re.MULTILINE)
    if len(unpacked) != 1 or max(donated, default=0) >= len(names := unpacked[0].split(", ")):
        return [*donated]
    aliased = set(re.findall(r"^ +\w+ = (?:reinterpret_tensor\()?(\w+)[,;\n ]", wrapper, re.MULTILINE))
    return [index for index in donated if names[index] in aliased]


@contextlib.contextmanager
def noting_packed_weights(recipes: dict[int, tuple[Any, ...]]) -> Iterator[None]:
    """Note in `recipes`, by address, how freezing packs each weight for MKL, as the result cannot be pickled."""

    def hook(call: Function, folder: object, op: object, args: object, kwargs: object) -> Any:
        result = call(folder, op, args, kwargs)
        if type(result) is torch.Tensor and result.is_mkldnn:
            recipes[torch.ops.mkldnn.data_ptr(result)] = (result, op, args, kwargs)
        return result

    with patched({"torch._inductor.constant_folding:ConstantFolder.call_function": hook}):
        yield


def building_for(level: str) -> contextlib.AbstractContextManager[None]:
    """Build C++ kernels for a level of x86-64, in place of the CPU at hand. An empty level changes nothing."""
    if not level:
        return contextlib.nullcontext()

    def flags(original: Function, *args: object, **kwargs: object) -> Any:
        compiling, linking = original(*args, **kwargs)
        return [flag for flag in compiling if not flag.startswith("march=")] + [f"march={level}"], linking

    patches = {
        "torch._inductor.config:cpp.simdlen": cpu.LEVELS[level][1],
        "torch._inductor.cpp_builder:_get_optimization_cflags": flags,
    }
    return patched(patches)
