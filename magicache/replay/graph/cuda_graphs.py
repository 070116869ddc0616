"""torch's runtime for CUDA graphs, loaded without the compiler.

Note [CUDA graphs without the compiler]
`cudagraph_trees` records and replays graphs. It imports Dynamo and Inductor, which takes seconds, for a few helpers. So
it is loaded alone, under its own name, with stand-ins for those. Each gives way once its module is imported after all:

    model(x)            # a hit: torch's module runs with our helpers
    other_model(x)      # a miss imports the compiler, which finds that module, and so shares its pool of memory
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import functools
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from magicache.errors import log
from magicache.replay.graph import launchers
from magicache.replay.graph.donation import span_of
from magicache.startup.import_hook import after_import
from magicache.torch_compat import tensors
from magicache.torch_compat.private import COMPILER_MODULES, CUDA_GRAPH_TREES, TORCH_FOLDER
from magicache.torch_compat.protocols import BoxedFunction

_LOADED_ALONE = (CUDA_GRAPH_TREES, "torch._inductor.cudagraph_utils", "torch._inductor.graph_tree_backend")
_CONDITIONAL_NODES = "torch._higher_order_ops.cudagraph_conditional_nodes"  # its modes import Dynamo at their first op


def recorded(
    program: BoxedFunction, static: list[int], keywords: dict[str, Any], defaults: dict[str, object]
) -> BoxedFunction:
    """Return `program`, run as a CUDA graph. `keywords` are for `cudagraphify_impl`; `defaults` are Inductor's."""
    trees, device, own = _trees(defaults), keywords["device_index"], threading.local()

    def run(inputs: list[Any]) -> Any:
        container = trees.get_container(device)  # each thread has one, and `torch.compiler.reset()` makes it anew
        if getattr(own, "container", None) is not container:
            own.run, own.container = trees.cudagraphify_impl(program, inputs, static, **keywords), container
        return own.run(inputs)

    return run


def ending_the_step(backward: BoxedFunction, device: int) -> BoxedFunction:
    """Wrap a backward that is no CUDA graph, although its forward is one.

    The wrapper tells the runtime that the backward has begun, which the runtime waits for to reuse memory.
    """

    def run(inputs: list[Any]) -> Any:
        if manager := sys.modules[CUDA_GRAPH_TREES].get_manager(device, create_if_none_exists=False):
            manager.set_to_running_backward()
        return backward(inputs)

    return run


def _trees(defaults: dict[str, object]) -> Any:
    for name, value in defaults.items():
        setattr(_config.triton if "." in name else _config, name.rpartition(".")[2], value)
    try:
        return _load_alone(CUDA_GRAPH_TREES)
    except ImportError:
        log.debug("CUDA graphs need the compiler in this release of torch", exc_info=True)
        return importlib.import_module(CUDA_GRAPH_TREES)


def _load_alone(name: str) -> ModuleType:
    """Import one module of Inductor without its package, and with stand-ins for what it imports from the compiler."""
    bootstrap: Any = importlib._bootstrap  # type: ignore[attr-defined]
    with bootstrap._ModuleLockManager(name):  # another thread may be importing the compiler
        if name in sys.modules:
            return sys.modules[name]
        leaf = name.rpartition(".")[2]
        spec: Any = importlib.util.spec_from_file_location(name, f"{TORCH_FOLDER}_inductor/{leaf}.py")
        spec.loader.create_module = lambda _: _module(name, __builtins__=vars(builtins) | {"__import__": _import})
        module = bootstrap._load_unlocked(spec)
    _once_imported("torch._inductor", lambda: setattr(sys.modules["torch._inductor"], leaf, module))
    return module


def _import(name: str, scope: Any = None, local_names: Any = None, members: Any = (), level: int = 0) -> Any:
    """Act as `__import__` for a module that was loaded alone."""
    name = importlib.util.resolve_name("." * level + name, "torch._inductor")
    awaited = "torch._dynamo" if name == _CONDITIONAL_NODES else name
    if name in _LOADED_ALONE:
        module = _load_alone(name)
    elif not (members and awaited.startswith(COMPILER_MODULES)) or awaited in sys.modules:
        module = __import__(name, fromlist=members)
    else:
        module = _module(name, **STAND_INS.get(name, {}))
        if local_names is scope:
            _once_imported(awaited, functools.partial(_give_way, scope, name, members))
    return _torch if name.partition(".")[0] == "torch" and not members else module


def _give_way(scope: dict[str, Any], name: str, members: Sequence[str]) -> None:
    """Replace the stand-ins in `scope` with the real members of a module that has now been imported."""
    module = __import__(name, fromlist=members)
    if "GenerationTracker" in members:  # this may be in the middle of a step, whose outputs must stay valid
        module.GenerationTracker.generation = _tracker.generation
    scope.update({member: getattr(module, member) for member in members})


def _once_imported(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        after_import(name, action)


def _module(name: str, /, **members: object) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(members)
    return module


def _nothing(*args: object, **kwargs: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def _check(holds: bool, message: Callable[[], str] = lambda: "a check of the CUDA graphs failed") -> None:
    if not holds:
        raise RuntimeError(message())


def _keeping_random_state(device_type: str = "cuda", device_index: int | None = None) -> Any:
    return torch.random.fork_rng([torch.cuda.current_device() if device_index is None else device_index])


def _inputs_to_check(inputs: Sequence[Any], static: Collection[int]) -> list[int]:
    """Return the inputs that kernels assume to be aligned, and for which a later call may bring a misaligned tensor."""
    assumes_all, static = _torch._inductor.config.assume_aligned_inputs, set(static)
    on_gpu = ((index, value) for index, value in enumerate(inputs) if torch.is_tensor(value) and value.is_cuda)
    return [index for index, value in on_gpu if (assumes_all if tensors.is_misaligned(value) else index not in static)]


def _aligned_among(inputs: Sequence[Any], indices: Sequence[int]) -> list[int]:
    return [i for i in indices if torch.is_tensor(inputs[i]) and inputs[i].data_ptr() % tensors.ALIGNMENT == 0]


def _expanded_dims(value: Any) -> list[int] | None:
    steps = zip(value.shape, value.stride(), strict=True) if torch.is_tensor(value) else None
    return steps and [dim for dim, (size, stride) in enumerate(steps) if stride == 0 and size != 1]  # type: ignore[return-value]


def _copy_memory(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy the bytes between two tensors of the same layout, in which several elements may share one address."""
    size = source.element_size()
    starts = (target.storage_offset() * size, source.storage_offset() * size)
    length = span_of(source) * size
    target_bytes, source_bytes = (
        tensor.untyped_storage()[start : start + length] for tensor, start in zip((target, source), starts, strict=True)
    )
    target_bytes.copy_(source_bytes)


_config, _tracker = SimpleNamespace(triton=SimpleNamespace()), SimpleNamespace(generation=0)
_PACKAGES = {
    "_inductor": _module("torch._inductor", config=_config),
    "_dynamo": SimpleNamespace(
        config=SimpleNamespace(inline_inbuilt_nn_modules=True),
        callback_handler=SimpleNamespace(install_callbacks=_nothing),
    ),
}
# This acts as torch, except that naming one of those two packages does not import it.
_torch: Any = _module(
    "torch",
    **{name: value for name, value in vars(torch).items() if not name.startswith("__") and name not in _PACKAGES},
    __getattr__=lambda name: vars(torch).get(name) or _PACKAGES.get(name) or getattr(torch, name),
)
_torch._check = _check  # torch's own imports sympy
# Names that only a compile or an annotation uses stand as `object`.
STAND_INS: dict[str, dict[str, Any]] = {
    _CONDITIONAL_NODES: dict.fromkeys(
        ("ControlFlowOpWarmupDispatchMode", "CUDAGraphCaptureControlFlowOpDispatchMode"), _nothing
    ),
    "torch._dynamo.callback": {"CallbackTrigger": SimpleNamespace(CUDAGRAPH_RECORDING=None)},
    "torch._dynamo.graph_bytecode_inputs": {"CURRENT_STREAM_INDEX": 0, "set_external_object_by_index": _nothing},
    "torch._dynamo.mutation_guard": {"GenerationTracker": _tracker},
    "torch._dynamo.utils": {
        "counters": collections.defaultdict(collections.Counter),
        "dynamo_timed": _nothing,
        "get_metrics_context": lambda: SimpleNamespace(in_progress=bool),
        "preserve_rng_state": _keeping_random_state,
    },
    "torch._inductor": {"config": _config},
    "torch._inductor.utils": dict.fromkeys(
        ("GraphPartitionMap", "InputType", "get_first_incompatible_cudagraph_node", "is_using_cudagraph_partition"),
        object,
    ),
    "torch._inductor.compile_fx": {
        "align_inputs_from_check_idxs": launchers.aligning,
        "copy_misaligned_inputs": launchers.align,
        "copy_strided_storage_": _copy_memory,
        "get_expanded_dims": _expanded_dims,
        "get_input_idxs_to_check": _inputs_to_check,
        "index_expanded_dims": lambda tensor, dims: functools.reduce(lambda t, dim: t.narrow(dim, 0, 1), dims, tensor),
        "remove_unaligned_input_idxs": _aligned_among,
        "static_input": lambda like: like.new_empty_strided(like.shape, like.stride()),
    },
}
