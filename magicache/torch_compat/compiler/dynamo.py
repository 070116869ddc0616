"""Dynamo as `capture/` uses it: its guards, and the bytecode and globals that it makes."""

from __future__ import annotations

import contextlib
import inspect
import logging
import re
import sys
from collections.abc import Iterator
from operator import attrgetter
from types import CodeType
from typing import Any, NoReturn

import torch
from torch._dynamo import config, graph_bytecode_inputs, optimize, trace_rules, variables
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.convert_frame import always_optimize_code_objects, compile_lock
from torch._dynamo.eval_frame import innermost_fn
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import guards_log, match_on_id_for_tensor
from torch._dynamo.mutation_guard import GenerationTracker
from torch._dynamo.utils import get_optimize_ddp_mode
from torch._dynamo.variables.torch import constant_fold_functions
from torch._guards import ChainedSource, Source
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

from magicache.errors import Unportable
from magicache.torch_compat.compiler import protocols
from magicache.torch_compat.patches import patched
from magicache.torch_compat.private import CUDA_GRAPH_TREES
from magicache.torch_compat.protocols import DynamosState

# These start the names of the globals that Dynamo installs for a frame.
GRAPH, RESUME, IMPORT, OPTIMIZER = "__compiled_fn", "__resume_at", "__import_", "__optimizer_"
COMPREHENSION = "__comprehension_"  # from Python 3.12, where a comprehension is no function of its own
BUILTINS, RANDOM_VALUES, OTHER = "__builtins_dict__", "__gen_rand_values", "___"
IN_DYNAMO = re.compile(r"G\['__import_torch_dot__dynamo|__import__\('torch\._dynamo")  # the source of a guard
ITS_NAME_IN_TORCH = "_dynamo"
STREAM_MODULES = (graph_bytecode_inputs.__name__, "torch._dynamo.variables.streams")
_SETTING = re.compile(r"config(?:'])?\.(?:_config\[')?(\w+)")  # from torch 2.14, a config's `__getattr__` is traced
_WRAPPERS = {
    "_tf_disabled_wrapper": "subclasses",
    "_tf_subclass_disabled_wrapper": "subclasses",
    "_clear_modes_wrapper": "modes",
}

template_of = attrgetter("_name_template")  # of a source: an expression with `{0}` for its base
LazyGraphModule = torch.fx._lazy_graph_module._LazyGraphModule  # which writes its Python code only when asked
recompile = LazyGraphModule.force_recompile


def not_timing_guards() -> contextlib.AbstractContextManager[None]:
    """Keep Dynamo from timing a frame's guards, unless its log of guards is on.

    It flushes the CPU's caches for that, which takes a tenth of a small frame's compile, and only logs the result.
    """
    is_logged = guards_log.isEnabledFor(logging.DEBUG)
    return patched({} if is_logged else {"torch._dynamo.guards:profile_guard_manager": lambda *args: 0.0})


@contextlib.contextmanager
def entered(context: Any) -> Iterator[None]:
    """Do what torch does around a compiled call, for the compile of one frame in the middle of that call."""
    with contextlib.ExitStack() as stack:
        step = GenerationTracker.generation
        for enter in context.enter_exit_hooks:
            stack.callback(enter())
        if CUDA_GRAPH_TREES in sys.modules:  # a new step would free the outputs of earlier frames
            GenerationTracker.generation = step
        yield


def forget_attempt(dynamos_state: DynamosState) -> None:
    """Take back Dynamo's count of one attempt. It counts each, and leaves a frame to Python after 256."""
    torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER[dynamos_state[-1]["_id"]] -= 1


def start_over(tx: protocols.Translator, reason: str) -> NoReturn:
    """Have Dynamo trace the frame again from its start, where it need not take the same steps as this time."""
    tx.speculation_log.clear()
    raise RestartAnalysis(restart_reason=reason)


def has_nested_graph_breaks() -> bool:
    """Say whether Dynamo may end a graph in the middle of a function that it inlines."""
    return bool(config.nested_graph_breaks)


def has_dispatch_modes() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def keywords_of(guard: protocols.Guard) -> dict[str, Any]:
    return getattr(guard.create_fn, "keywords", {})


def attribute_asked_for(guard: protocols.Guard) -> tuple[protocols.Source, str]:
    """Return the source of the owner, and the name, that a HASATTR guard is about.

    torch 2.11 has the name in the source, and later releases in the guard's keywords.
    """
    source, name = guard.originating_source, keywords_of(guard).get("attr")
    while name is None and not hasattr(source, "member"):
        source = source.base
    return (source, name) if name else (source.base, source.member)


def settings_read_by(source: protocols.Source) -> list[str]:
    """Return the names of the compiler's settings that a source goes through."""
    return _SETTING.findall(source.name)


def has_guard_function(opaque_class: type) -> bool:
    return bool(getattr(torch._library.opaque_object.get_opaque_obj_info(opaque_class), "guard_fn", None))


def source_of(placeholder: torch.fx.Node) -> protocols.Source | None:
    return getattr(placeholder, "_dynamo_source", None)


def sources_of_attributes(module: torch.fx.GraphModule) -> dict[str, protocols.Source]:
    return getattr(module, "_param_name_to_source", None) or {}


def resume_parts(installed: Any, frame_globals: dict[str, Any]) -> tuple[CodeType, str, dict[str, Any]]:
    """Return a resume function's code, the form in which the bytecode wants it, and its globals."""
    if isinstance(installed, CodeType):
        return installed, "code", frame_globals
    if installed.__code__.co_name == "_make_fn":  # makes the function once its closure is known
        captured = inspect.getclosurevars(installed).nonlocals
        return captured["code"], "factory", captured["f_globals"]
    return installed.__code__, "function", installed.__globals__


def inlined_torch_functions(installed: object, graph: object) -> list[str]:
    """Return the kinds of __torch_function__ that the graph already holds, going by the wrappers that turn them off."""
    inner = innermost_fn(installed)
    if inner is innermost_fn(graph):
        return []
    if getattr(inner, "__name__", "") not in _WRAPPERS:
        raise Unportable("Dynamo wraps its graph, as it does for `specialize_on`")
    (wrapped,) = (cell.cell_contents for cell in inner.__closure__)
    return [*inlined_torch_functions(wrapped, graph), _WRAPPERS[inner.__name__]]
