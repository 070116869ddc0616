"""Add premises on a frame's rank, its groups, DTensor's state and its GPU's index, if the frame may depend on them."""

import re
import sys
import types
from collections.abc import Iterator

import torch

from magicache.capture.graph import Graph
from magicache.capture.graph.premises import ran_dtensors_untraced
from magicache.capture.trace.builder import TableBuilder
from magicache.capture.trace.reads import native_method, real_object, realized
from magicache.capture.trace.trace import Trace
from magicache.cpython.names import codes_in, home
from magicache.premises import kinds
from magicache.state import distributed, dtensor
from magicache.state.devices import is_current_gpu
from magicache.state.owners import is_library
from magicache.store.records import Table
from magicache.torch_compat.compiler.protocols import Variable

_NEED_NO_RANK = ("is_available", "is_initialized")  # these are asked again at load
_SPELT_GPU = re.compile(r"cuda(:|', index=)\d")


def require_ranks(
    table: TableBuilder, trace: Trace, untraced: Table, bytecode: types.CodeType, graphs: list[Graph]
) -> str:
    """Require the rank and the groups if the frame may use them.

    Return the rank, or "" if it is no premise. See Note [Group labels].
    """
    stored = [needed for graph in graphs for needed in graph.arguments_of(kinds.GROUPS)]
    used = {label for needed in stored for label in needed["groups"]}
    is_asked = any(kind == kinds.ALL_GROUPS for _, kind, _, _ in untraced.premises)
    is_asked |= any(graph.arguments_of(kinds.ALL_GROUPS) or (graph.uses and graph.uses.knows_ranks) for graph in graphs)
    if not (used or is_asked or _asks_for_ranks(trace)):
        return ""
    # A name may differ only where the group came from an object, whose premise has its label.
    labels, values = distributed.labels(), [value for value, _ in trace.reads.values.values()]
    of_objects = {*list(labels)[:1], *(name for value in values for name in distributed.group_names_of(value))}
    fixed = {name for needed in stored for name in needed["names"]}
    fixed |= {name for name, label in labels.items() if label in used and name not in of_objects}
    fixed |= labels.keys() & set(_texts(trace, bytecode))
    if any("group_name" in code.co_names and not is_library(code) for code in trace.code):
        fixed |= of_objects
    table.require_here(kinds.RANKS, {"groups": sorted(used), "names": sorted(fixed)})
    return distributed.rank()


def require_dtensor_state(table: TableBuilder, untraced: Table, graphs: list[Graph]) -> None:
    """Require DTensor's state if a graph or untraced code used DTensors. See Note [The state of DTensor]."""
    if any(graph.uses and graph.uses.has_dtensors for graph in graphs) or ran_dtensors_untraced(untraced):
        with table.refuse_on_error("the state of DTensor"):
            table.require_here(kinds.DTENSOR_STATE, dtensor.modules_with_state())


def _asks_for_ranks(trace: Trace) -> bool:
    reads = trace.reads
    files = {
        getattr(module, "__file__", "") for name, module in [*sys.modules.items()] if distributed.knows_ranks(name)
    }
    if any(code.co_filename in files and code.co_name not in _NEED_NO_RANK for code in trace.code):
        return True
    if any(distributed.group_names_of(value) for value, _ in reads.values.values()):
        return True
    asked = [*(call.callee for call in reads.calls), *(attribute.owner for attribute in reads.attributes)]
    return any(map(_is_of_distributed, asked))


def _is_of_distributed(variable: Variable) -> bool:
    value = real_object(variable)
    if isinstance(value, torch.nn.Module | types.ModuleType) or getattr(value, "__name__", "") in _NEED_NO_RANK:
        return False
    is_model_class = isinstance(value, type) and issubclass(value, torch.nn.Module)  # as FSDP2 makes one
    modules = (home(realized(variable)), "" if is_model_class else home(value))
    return any(map(distributed.knows_ranks, modules))


def _texts(trace: Trace, bytecode: types.CodeType) -> Iterator[str]:
    """Yield the program's strings that the trace saw, but for the names that it read from a group."""
    for source, (value, _) in trace.reads.values.items():
        if type(value) is str and getattr(source, "member", "") != "group_name" and not source.is_dict_key():
            yield value
    users = (code for traced in trace.code if not is_library(traced) for code in codes_in(traced))
    for constant in (constant for code in (bytecode, *users) for constant in code.co_consts):
        yield from (text for text in (constant if type(constant) is tuple else [constant]) if type(text) is str)


def require_gpu_index(table: TableBuilder, trace: Trace, graphs: list[Graph]) -> None:
    """Require the index of the current GPU if the frame may depend on it.

    See Note [The current GPU]. This must come last, when all sources are known.
    """
    values = [tensor.device for _, tensor in table.instances(torch.Tensor)]
    values += [device for _, device in table.instances(torch.device)]
    if any(g.uses and "cuda" in g.uses.devices for g in graphs) or any(map(is_current_gpu, values)):
        in_graph = any(g.uses and (g.uses.knows_gpu or g.uses.uses_streams) for g in graphs)
        if in_graph or table.spells("index=") or _reads_an_index(trace):
            table.require_here(kinds.GPU_INDEX)


def _reads_an_index(trace: Trace) -> bool:
    results = (real_object(call.result) for call in trace.reads.calls if call.result is not None)
    if any(type(text) is str and _SPELT_GPU.search(text) for text in (*trace.reads.texts, *results)):
        return True
    for owner, name, *_ in trace.reads.attributes:
        if name == "get_device" or (_is_gpu(owner) and name != "type"):
            return True
    for call in trace.reads.calls:
        function = real_object(call.callee)
        result = real_object(call.result) if call.result is not None else None
        owner, method = native_method(call) or (call.callee, getattr(function, "__name__", ""))
        if method == "get_device" or (function is torch.device and call.result is not None and _is_gpu(call.result)):
            return True
        may_hold_index = not call.is_traced and type(result) in (int, str) and result != "cuda"
        if may_hold_index and any(map(_is_gpu, (owner, *call.args, *call.kwargs.values()))):
            return True
    return False


def _is_gpu(variable: Variable) -> bool:
    value = real_object(variable)
    return isinstance(value, torch.device) and value.type == "cuda" and value.index is not None
