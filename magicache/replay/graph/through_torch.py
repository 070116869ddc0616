"""Load a graph as torch's bundled AOTAutograd entry: for tensor subclasses, CUDA graphs and the like."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

from magicache.artifacts.records import TorchGraph
from magicache.fingerprint.values import digest
from magicache.replay.graph.cpp_kernels import Kernel
from magicache.replay.graph.donation import copying_if_retained
from magicache.replay.graph.triton_kernels import TritonKernels
from magicache.torch_compat.compiler.aot_autograd import (
    FxOutput,
    deserialize_bundled_cache_entry,
    outputs_of,
    with_tokens,
)
from magicache.torch_compat.compiler.inductor import StartBuild, intercepting_builds
from magicache.torch_compat.patches import patched

_kernels_of_load: contextvars.ContextVar[Any] = contextvars.ContextVar("kernels")


def triton_kernel(source: str) -> Any:
    """Return a loaded Triton kernel. Stored wrappers call this by name, where Inductor's had the kernel's source."""
    return _kernels_of_load.get().find(source)


def load(graph: TorchGraph, cpp: dict[str, Kernel], triton: TritonKernels | None, program: Callable[[Any], Any]) -> Any:
    """Return the callable for a graph that runs on torch's runtime. `program` makes a callable of an FX graph."""

    def stored(source: object, build: StartBuild) -> Callable[[], Kernel]:
        return (lambda: cpp[digest(source)]) if digest(source) in cpp else build()

    patches = {
        "torch._inductor.config:triton.cudagraphs": graph.cudagraphs,
        "torch.compiler.config:cache_key_tag": graph.tag,
        # This only keys torch's remote cache of tuning results, but it starts Triton, which needs a C compiler.
        "torch._inductor.runtime.autotune_cache:inductor_meta_from_config": lambda *args: {},
    }
    token = _kernels_of_load.set(triton)
    try:
        with intercepting_builds(stored), patched(patches):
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
