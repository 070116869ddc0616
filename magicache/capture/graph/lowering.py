"""Run a backend on one graph so that its result can be taken whole, with torch's own graph caches out of the way."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from magicache.capture.graph import aot_hooks, inductor_hooks
from magicache.capture.graph.cpp_kernels import Built
from magicache.capture.graph.summary import summarize
from magicache.torch_compat.compiler import aot_autograd, dynamo
from magicache.torch_compat.patches import Patches, patched
from magicache.torch_compat.protocols import Backend, Function

# AOTAutograd compiles the backward at once and makes a self-contained cache entry, but neither reads nor writes one.
_MAKING_AN_ENTRY: dict[str, object] = {
    "torch._functorch.config:force_non_lazy_backward_lowering": True,
    "torch._functorch.config:bundled_autograd_cache": True,
    "torch._functorch.config:force_autograd_cache": True,
    "torch._functorch.aot_autograd:should_use_local_autograd_cache": lambda *args: True,
    "torch._functorch._aot_autograd.autograd_cache:autograd_cache_key": lambda *args, **kwargs: ("magicache", []),
    "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._lookup": lambda *args, **kwargs: None,
    "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.save": lambda *args, **kwargs: None,
    # We pickle the backward graph ourselves. See Note [Compiled autograd].
    "torch._functorch._aot_autograd.graph_compile:serialize_graph_module": lambda _, module: module,
}
NO_AUTOGRAD_CACHE = {
    "torch._functorch.config:enable_autograd_cache": False,
    "torch._functorch.config:enable_remote_autograd_cache": False,
}
NO_GRAPH_CACHE = {"torch._inductor.config:fx_graph_cache": False, "torch._inductor.config:fx_graph_remote_cache": False}
IN_BACKWARD = "magicache was compiling the backward together with the forward."


@dataclass
class Lowered:
    """What a backend made of one graph."""

    module: fx.GraphModule
    tag: str = ""  # torch's cache_key_tag
    run: Any = None
    is_plain: bool = False  # `module` itself runs, as with the backend `eager`
    packed: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # how freezing made each of its opaque tensors
    entry: Any = None  # AOTAutograd's bundled cache entry
    entries: list[Any] = field(default_factory=list)  # all that the backend had made, of which it may return any
    outputs: dict[str, inductor_hooks.Output] = field(default_factory=dict)  # Inductor's, by their cache key
    cpp_kernels: Built = field(default_factory=dict)
    forward: list[dict[str, Any]] = field(default_factory=list)  # nodes, as `summary` has them
    backward: list[dict[str, Any]] = field(default_factory=list)
    pieces: dict[str, tuple["Lowered", bool]] = field(default_factory=dict)  # and whether each has one output


def lower(
    backend: Backend,
    freezes: bool,
    supplying: Callable[[Built], contextlib.AbstractContextManager[None]],
    is_known: Callable[[fx.GraphModule, object], bool] | None,
    module: fx.GraphModule,
    inputs: list[Any],
    tag: str,
    starting: Callable[[], None],
) -> Lowered:
    """Run a backend on a graph, and take all that is needed to store the result.

    `starting` is called before any code is generated; until then the backend may ask Dynamo to start over.

    If the graph `is_known` once it is in ATen, the result has no `run`.
    """
    lowered, name = Lowered(module, _tagged(tag)), backend.builtin
    donated: list[int] = []
    is_inside = has_stopped = has_forward = False
    results: list[Any] = []

    def on_aten(graph: fx.GraphModule, around: object) -> bool:
        nonlocal has_stopped
        has_stopped = bool(is_known and is_known(graph, around))
        return has_stopped

    def on_graph(graph: fx.GraphModule) -> None:
        nonlocal has_forward
        if not is_inside:  # a compiler may hand its graph, or regions of it, on to Inductor
            starting()
            (lowered.backward if has_forward else lowered.forward).extend(summarize(graph))
            has_forward = True

    def on_aot_autograd(*args: object, **kwargs: object) -> Any:
        """Take the result of one call of AOTAutograd. A backend may make one for each piece."""
        nonlocal has_forward
        is_region = has_forward
        result = taking_results(*args, **kwargs)
        if not is_region:
            has_forward, donated[:] = False, []
            results.append(result)
        return result

    @contextlib.contextmanager
    def in_compiler(graph: fx.GraphModule) -> Iterator[None]:
        nonlocal is_inside
        on_graph(graph)
        is_inside = True
        try:
            yield
        finally:
            is_inside = False

    def keep_donated(collect: Function, *args: object) -> list[int]:
        """Note the donated buffers and report none.

        Only Inductor is told of them, so that torch's runtime does not refuse to retain the graph.
        """
        if not has_forward:
            donated[:] = collect(*args)
        return []

    if name == "eager":
        on_graph(module)
        dynamo.recompile(module)  # else Dynamo swaps the callable
        lowered.run, lowered.is_plain = backend(module, inputs), True
        return lowered
    taking_results = aot_hooks.taking_results(in_compiler, freezes)
    hooks = {
        "torch.compiler.config:cache_key_tag": lowered.tag,
        "torch._functorch._aot_autograd.graph_compile:collect_bw_donated_buffer_idxs": keep_donated,
        "torch._dynamo.backends.common:AotAutograd.__call__": on_aot_autograd,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(_MAKING_AN_ENTRY | hooks))
        if name != "aot_eager":
            stack.enter_context(inductor_hooks.watching(on_graph, lowered.outputs, donated))
            stack.enter_context(supplying(lowered.cpp_kernels))
            stack.enter_context(inductor_hooks.noting_packed_weights(lowered.packed))
            stack.enter_context(inductor_hooks.building_for(backend.level))
        if is_known:
            stack.enter_context(aot_hooks.stopping_at_aten(on_aten))
        try:
            run = backend(module, inputs)
        except Exception as error:
            if lowered.backward:
                error.add_note(IN_BACKWARD)
            raise
    if not has_stopped:
        starting()
        lowered.run, lowered.entry = run, aot_autograd.entry_of(run)
        lowered.entries = [entry for result in results if (entry := aot_autograd.entry_of(result))]
    return lowered


def lower_plainly(
    backend: Backend,
    caches_off: Patches,
    module: fx.GraphModule,
    inputs: list[Any],
    tag: str,
    starting: Callable[[], None],
) -> Lowered:
    """Run a backend as torch.compile does, with the patches `caches_off`, for a graph that will not be stored."""
    starting()
    with patched({"torch.compiler.config:cache_key_tag": _tagged(tag), **caches_off}):
        return Lowered(module, run=backend(module, inputs))


def _tagged(tag: str) -> str:
    """Return torch's `cache_key_tag` with our key in it, so that what made us miss makes torch's caches miss too."""
    return f"{torch.compiler.config.cache_key_tag}magicache-{tag}"
