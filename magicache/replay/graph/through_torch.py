"""Load a graph as torch's bundled AOTAutograd entry: for tensor subclasses, CUDA graphs and the like."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

from magicache.artifacts.records import TorchGraph
from magicache.keys.values import digest
from magicache.replay.graph.cpp_kernels import Kernel
from magicache.replay.graph.triton_kernels import TritonKernels
from magicache.torch_compat.compiler.aot_autograd import (
    FxOutput,
    deserialize_bundled_cache_entry,
    outputs_of,
    with_tokens,
)
from magicache.torch_compat.compiler.inductor import StartBuild, intercepting_builds
from magicache.torch_compat.donation import copying_if_retained
from magicache.torch_compat.patches import patched

_kernels_of_load: contextvars.ContextVar[Any] = contextvars.ContextVar("kernels")


def triton_kernel(source: str) -> Any:
    """Stored wrappers call this, by name, where Inductor's had the source of a Triton kernel."""
    return _kernels_of_load.get().find(source)


def load(graph: TorchGraph, cpp: dict[str, Kernel], triton: TritonKernels | None, program: Callable[[Any], Any]) -> Any:
    """`program` makes a callable of an FX graph."""

    def stored(source: object, build: StartBuild) -> Callable[[], Kernel]:
        return (lambda: cpp[digest(source)]) if digest(source) in cpp else build()

    token = _kernels_of_load.set(triton)
    try:
        with intercepting_builds(stored), patched("load", "tag", cudagraphs=graph.cudagraphs, cache_key_tag=graph.tag):
            run = deserialize_bundled_cache_entry(graph.entry)
    finally:
        _kernels_of_load.reset(token)
    for is_backward, output in enumerate(outputs_of(graph.entry)):
        if isinstance(output, FxOutput):
            output.run = program(output.module) if is_backward else with_tokens(program(output.module), graph.entry)
        else:
            overwritten = graph.overwritten if is_backward else []
            call = triton.saving(output.current_callable) if triton else output.current_callable
            output.current_callable = copying_if_retained(call, overwritten)
    return run
