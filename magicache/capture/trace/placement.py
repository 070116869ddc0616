"""Add premises on a frame's rank, its groups, DTensor's state and its GPU's index, if the frame may depend on them."""

import re
import sys
import types

import torch

from magicache.capture import rank_reads
from magicache.capture.graph import Graph
from magicache.capture.graph.premises import ran_dtensors_untraced, require_answers
from magicache.capture.trace import group_names
from magicache.capture.trace.builder import TableBuilder
from magicache.capture.trace.reads import native_method, real_object, realized
from magicache.capture.trace.trace import Trace
from magicache.cpython.names import home
from magicache.premises import kinds
from magicache.state import distributed, dtensor, meshes
from magicache.state.devices import is_current_gpu
from magicache.state.distributed import Question
from magicache.store.records import Table
from magicache.torch_compat.compiler.protocols import Variable

_NEED_NO_RANK = ("is_available", "is_initialized")  # these are asked again at load
_SPELT_GPU = re.compile(r"cuda(:|', index=)\d")


def require_job(
    table: TableBuilder, trace: Trace, untraced: Table, bytecode: types.CodeType, graphs: list[Graph]
) -> None:
    """Require the size of the job and the groups if the frame may use them. See Note [Group labels]."""
    stored = [needed for graph in graphs for needed in graph.arguments_of(kinds.GROUPS)]
    used = {label for needed in stored for label in needed["groups"]}
    in_graph = any(graph.uses and graph.uses.knows_ranks for graph in graphs)
    holds_groups = any(meshes.group_names_of(value) for value, _ in trace.reads.values.values())
    if not (used or in_graph or holds_groups or _distributed_modules(trace) or _asks_untraced(untraced, graphs)):
        return
    fixed = {name for needed in stored for name in needed["names"]} | group_names.fixed_names(trace, bytecode, used)
    table.require_here(kinds.JOB, {"groups": sorted(used), "names": sorted(fixed)})


def require_rank(
    table: TableBuilder, trace: Trace, untraced: Table, graphs: list[Graph], asked: set[Question]
) -> set[Question]:
    """Require the answers to all that the compile has asked about the rank, and return those questions.

    `asked` lacks the questions of graphs that were loaded. See Note [What tells ranks apart].
    """
    asked = asked | {Question(*question) for graph in graphs for question in graph.arguments_of(kinds.RANK)}
    is_unwatched = not all(map(rank_reads.is_watched, _distributed_modules(trace)))
    owners = (real_object(owner) for owner, name, *_ in trace.reads.attributes if name in meshes.OF_ONE_RANK)
    is_unwatched |= any(meshes.real_mesh_or_group(owner) is not None for owner in owners)
    if distributed.has_ranks() and (is_unwatched or _asks_untraced(untraced, graphs)):
        asked.add(Question(distributed.default_label()))
    require_answers(table, asked)
    return asked


def finest_group(asked: set[Question]) -> str:
    """Return the label of the largest group in which the rank's place was asked for, or an empty string."""
    groups = sorted(label for label, size in asked if size is None)
    return max(groups, key=lambda label: distributed.group_of(label).size(), default="")


def ranks_served(asked: set[Question]) -> str:
    """Say which ranks have the same places as this one, or return an empty string if no place was asked for."""
    groups = sorted(label for label, size in asked if size is None)
    if groups and distributed.group_of(finest_group(asked)).size() == torch.distributed.get_world_size():
        return distributed.rank()
    return " and ".join(f"{distributed.place_in(label)} in each {label}" for label in groups)


def _asks_untraced(untraced: Table, graphs: list[Graph]) -> bool:
    """Say whether code of the program's that Dynamo does not trace has called torch.distributed."""
    in_trace = any(kind == kinds.ALL_GROUPS for _, kind, _, _ in untraced.premises)
    return in_trace or any(graph.arguments_of(kinds.ALL_GROUPS) for graph in graphs)


def require_dtensor_state(table: TableBuilder, untraced: Table, graphs: list[Graph]) -> None:
    """Require DTensor's state if a graph or untraced code used DTensors. See Note [The state of DTensor]."""
    if any(graph.uses and graph.uses.has_dtensors for graph in graphs) or ran_dtensors_untraced(untraced):
        with table.refuse_on_error("the state of DTensor"):
            table.require_here(kinds.DTENSOR_STATE, dtensor.modules_with_state())


def _distributed_modules(trace: Trace) -> set[str]:
    """Return the modules of torch.distributed whose code or objects the trace has used."""
    modules = [*sys.modules.items()]
    by_file = {getattr(module, "__file__", ""): name for name, module in modules if distributed.knows_ranks(name)}
    used = {by_file.get(code.co_filename, "") for code in trace.code if code.co_name not in _NEED_NO_RANK}
    asked = [*(call.callee for call in trace.reads.calls), *(attribute.owner for attribute in trace.reads.attributes)]
    used.update(module for variable in asked for module in _homes(variable))
    return set(filter(distributed.knows_ranks, used))


def _homes(variable: Variable) -> tuple[str, ...]:
    """Return the modules of a variable's class and of the object that it stands for."""
    value = real_object(variable)
    if isinstance(value, torch.nn.Module | types.ModuleType) or getattr(value, "__name__", "") in _NEED_NO_RANK:
        return ()
    is_model_class = isinstance(value, type) and issubclass(value, torch.nn.Module)  # as FSDP2 makes one
    return home(realized(variable)), "" if is_model_class else home(value)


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
