"""Run a backend on one graph so that its result can be taken whole, with torch's own graph caches out of the way."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from magicache.capture.graph.cpp_kernels import Built, keeping
from magicache.capture.graph.summary import summarize
from magicache.torch_compat.compiler import aot_autograd, dynamo, inductor
from magicache.torch_compat.patches import patched


@dataclass
class Lowered:
    module: fx.GraphModule
    tag: str = ""  # torch's cache_key_tag
    run: Any = None
    entry: Any = None  # AOTAutograd's bundled cache entry
    outputs: dict[str, inductor.Output] = field(default_factory=dict)  # Inductor's, by their cache key
    cpp_kernels: Built = field(default_factory=dict)
    forward: list[dict[str, Any]] = field(default_factory=list)  # nodes, as `summary` has them
    backward: list[dict[str, Any]] = field(default_factory=list)
    pieces: dict[str, tuple["Lowered", bool]] = field(default_factory=dict)  # and whether each has one output


def lower(
    backend: Any, name: str, module: fx.GraphModule, inputs: list[Any], tag: str, starting: Callable[[], None]
) -> Lowered:
    """`name` is one of the stored backends, or empty to take nothing from the result.

    `starting` is called before any code is generated; until then the backend may ask Dynamo to start over.
    """
    lowered = Lowered(module, f"{torch.compiler.config.cache_key_tag}magicache-{tag}")
    is_bundled = name in ("inductor", "aot_eager")

    def on_graph(graph: fx.GraphModule) -> None:
        starting()
        (lowered.backward if lowered.forward else lowered.forward).extend(summarize(graph))

    with patched("tag", "backward at once", *["bundled entry"] * is_bundled, cache_key_tag=lowered.tag):
        if name == "inductor":
            with inductor.watching(on_graph, lowered.outputs), keeping(lowered.cpp_kernels):
                lowered.run = backend(module, inputs)
        elif name == "aot_eager":
            lowered.run = aot_autograd.aot_eager(module, inputs, on_graph)
        else:
            on_graph(module)
            dynamo.recompile(module)  # else Dynamo swaps the callable
            lowered.run = backend(module, inputs)
    serialize = getattr(lowered.run, "serialize", None) if is_bundled else None
    lowered.entry = serialize() if serialize else None
    return lowered
