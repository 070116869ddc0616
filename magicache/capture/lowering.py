"""Run a backend on one graph so that its result can be taken whole, with torch's own graph caches out of the way."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends import debugging
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd import autograd_cache, graph_compile

from magicache.capture.cpp_kernels import Built, keeping
from magicache.capture.summary import summarize
from magicache.errors import ConfigError
from magicache.options import Options
from magicache.replay import through_torch


@dataclass(frozen=True)
class Output:
    """What Inductor made of a forward or a backward graph, as this process runs it."""

    graph: Any  # its CompiledFxGraph
    scope: dict[str, Any]  # the globals of its wrapper
    triton_cache: str  # the folder at that time: `force_disable_caches` makes a new one for each graph


@dataclass
class Lowered:
    module: fx.GraphModule
    tag: str = ""  # torch's cache_key_tag
    run: Any = None
    entry: Any = None  # AOTAutograd's bundled cache entry
    outputs: dict[str, Output] = field(default_factory=dict)  # Inductor's, by their cache key
    cpp_kernels: Built = field(default_factory=dict)
    forward: list[dict[str, Any]] = field(default_factory=list)  # nodes, as `summary` has them
    backward: list[dict[str, Any]] = field(default_factory=list)
    pieces: dict[str, tuple["Lowered", bool]] = field(default_factory=dict)  # and whether each has one output


def torch_backend(options: Options) -> Any:
    """The backend as torch.compile would make it. It rejects unknown options."""
    if options.backend == "inductor":
        try:
            return torch._TorchCompileInductorWrapper(options.mode, options.options, options.dynamic)
        except RuntimeError as error:
            raise ConfigError(f"magicache.compile: {str(error).partition(', known options')[0]}") from None
    return torch._TorchCompileWrapper(options.backend, options.mode, options.options, options.dynamic)


def lower(
    backend: Any, name: str, module: fx.GraphModule, inputs: list[Any], tag: str, starting: Callable[[], None]
) -> Lowered:
    """`name` is one of the stored backends, or empty to take nothing from the result.

    `starting` is called before any code is generated; until then the backend may ask Dynamo to start over.
    """
    lowered = Lowered(module, f"{torch.compiler.config.cache_key_tag}magicache-{tag}")

    def on_graph(graph: fx.GraphModule) -> None:
        starting()
        (lowered.backward if lowered.forward else lowered.forward).extend(summarize(graph))

    with _own_keys(lowered.tag):
        if name == "inductor":
            with _bundling(), _watching_inductor(on_graph, lowered.outputs), keeping(lowered.cpp_kernels):
                lowered.run = backend(module, inputs)
        elif name == "aot_eager":
            with _bundling():
                compiler = _fx_compiler(on_graph)
                lowered.run = debugging.aot_eager(module, inputs, fw_compiler=compiler, bw_compiler=compiler)
        else:
            on_graph(module)
            fx._lazy_graph_module._LazyGraphModule.force_recompile(module)  # else Dynamo swaps the callable
            lowered.run = backend(module, inputs)
    serialize = getattr(lowered.run, "serialize", None) if name in ("inductor", "aot_eager") else None
    lowered.entry = serialize() if serialize else None
    return lowered


@contextlib.contextmanager
def _own_keys(tag: str) -> Iterator[None]:
    """Whatever made us miss makes torch's caches miss, for the backward too, which is lowered at once.

    A backward that is lowered before its first call cannot know whether the graph will be retained,
    so it must not overwrite the tensors that were saved for it.
    """
    with (
        torch.compiler.config.patch(cache_key_tag=tag),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *args, **kwargs: []),
    ):
        yield


@contextlib.contextmanager
def _bundling() -> Iterator[None]:
    """Have AOTAutograd make a self-contained cache entry, but neither look for one nor write one."""
    cache = autograd_cache.AOTAutogradCache
    with (
        torch._functorch.config.patch(bundled_autograd_cache=True, force_autograd_cache=True),
        mock.patch.object(aot_autograd, "should_use_local_autograd_cache", lambda: True),
        mock.patch.object(autograd_cache, "autograd_cache_key", lambda *args, **kwargs: ("magicache", [])),
        mock.patch.object(cache, "_lookup", lambda *args, **kwargs: None),
        mock.patch.object(cache, "save", lambda *args, **kwargs: None),
        # Only compiled autograd reads this copy of the backward, and making it fails for some graphs.
        mock.patch.object(graph_compile, "serialize_graph_module", lambda module: None),
    ):
        yield


@contextlib.contextmanager
def _watching_inductor(on_graph: Callable[[fx.GraphModule], None], outputs: dict[str, Output]) -> Iterator[None]:
    from torch._inductor import compile_fx
    from torch._inductor.runtime.runtime_utils import triton_cache_dir

    generate = compile_fx.fx_codegen_and_compile

    def watched(graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        on_graph(graph)
        compiled = generate(graph, *args, **kwargs)
        if scope := getattr(getattr(compiled, "current_callable", None), "__globals__", None):
            outputs[compiled.cache_key] = Output(compiled, scope, triton_cache_dir(0))
        return compiled

    with mock.patch.object(compile_fx, "fx_codegen_and_compile", watched):
        yield


def _fx_compiler(on_graph: Callable[[fx.GraphModule], None]) -> Callable[..., Any]:
    def compiler(graph: fx.GraphModule, inputs: list[Any]) -> through_torch.FxOutput:
        on_graph(graph)
        graph.graph.set_codegen(fx.graph._BoxedCodeGen())
        graph.recompile()
        return through_torch.FxOutput(graph)

    return compiler
