"""Load a graph as torch's bundled AOTAutograd entry: for tensor subclasses, CUDA graphs and the like."""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._inductor.output_code import OutputCode
from torch._inductor.runtime import autotune_cache

from magicache.artifacts import TorchGraph
from magicache.replay.cpp_kernels import Build, Kernel, intercept_builds
from magicache.replay.triton_kernels import TritonKernels


@dataclasses.dataclass
class FxOutput(OutputCode):  # type: ignore[misc]
    """An aot_eager graph, in the shape that a bundled entry wants. Our pickler stores the module as it is."""

    module: torch.fx.GraphModule

    def __post_init__(self) -> None:
        self._boxed_call = True

    def __call__(self, inputs: list[Any]) -> Any:
        return self.module.forward(inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FxOutput":
        return self

    def prepare_for_serialization(self) -> None:
        """The module holds nothing of this process."""

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        """The module is ready to run."""


_kernels_of_load: contextvars.ContextVar[TritonKernels] = contextvars.ContextVar("kernels")


def triton_kernel(source: str) -> Any:
    """Stored wrappers call this, by name, where Inductor's had the source of a Triton kernel."""
    return _kernels_of_load.get().find(source)


def load(graph: TorchGraph, cpp: dict[str, Kernel], triton: TritonKernels) -> Callable[..., Any]:
    def stored(source: str, build: Build) -> Callable[[], Kernel]:
        return (lambda: cpp[source]) if source in cpp else build()

    token = _kernels_of_load.set(triton)
    try:
        with (
            intercept_builds(stored),
            torch._inductor.config.patch({"triton.cudagraphs": graph.cudagraphs}),
            torch.compiler.config.patch(cache_key_tag=graph.tag),
            # This only keys torch's remote cache of tuning results, but it starts Triton, which needs a C compiler.
            mock.patch.object(autotune_cache, "inductor_meta_from_config", dict),
        ):
            run = deserialize_bundled_cache_entry(graph.entry)
    finally:
        _kernels_of_load.reset(token)
    for output in outputs_of(graph.entry):
        if not isinstance(output, FxOutput):
            output.current_callable = triton.saving(output.current_callable)
    return run


def outputs_of(entry: Any) -> list[Any]:
    """The lowered forward of a bundled entry, and its backward if it has one."""
    return [part.result for part in (entry.compiled_fw, entry.compiled_bw) if part]
