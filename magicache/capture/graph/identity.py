"""Fingerprint one of Dynamo's graphs, with all that a backend will read of it.

Nodes are counted, not named, so a retrace that renames them gives the same fingerprint. torch's own
hash has the names in it, and refuses graphs with a custom autograd function or a pass without a uuid.
"""

import operator
import types
from collections.abc import Iterable
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import torch
from torch import fx

from magicache.cpython.names import home
from magicache.errors import Unportable
from magicache.fingerprint.depths import Depth, definition, fingerprint
from magicache.fingerprint.values import digest, tensor_digest
from magicache.fingerprint.walk import is_triton_kernel
from magicache.keys import machine
from magicache.keys.dtensor import fingerprints as dtensor_state
from magicache.keys.process_state import portable_state
from magicache.state import distributed, dtensor, layouts, operators
from magicache.state.devices import spelt
from magicache.torch_compat import private
from magicache.torch_compat.compiler import dynamo
from magicache.torch_compat.tensors import flatten_subclass, is_misaligned

_NODE_META = ("custom", "recompute", "ac_graph_id", "tensor_dict", "partitioner_tag", "nested_region_config")
_GRAPH_META = (private.CHECKPOINT_CONTEXT, "cudagraph_annotation", "nested_region_config", "local_map_kwargs")
_SIDE_TABLE_INDICES = ("kernel_idx", "constant_args_idx")  # counters; what they stand for is read instead
_ONLY_FOR_LOGS = frozenset(
    """val tensor_meta stack_trace nn_module_stack fwd_nn_module_stack source_fn_stack fwd_source_fn_stack torch_fn
    seq_nr from_node original_aten compile_id_str tangent_source_stack_traces""".split()
)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass
class Dependencies:
    """What a graph depends on that no guard of its frame covers."""

    digest: str = ""
    parts: list[Any] = field(default_factory=list)  # the program's objects in it. See Note [Untraced code]
    devices: list[str] = field(default_factory=list)
    uses_streams: bool = False  # or other objects that the bytecode leaves in a table of Dynamo's
    knows_ranks: bool = False  # it has a collective, a group or a DTensor
    knows_gpu: bool = False  # it spells out the index of a device
    weights: list[str] = field(default_factory=list)  # with freezing, fingerprints of the held tensors' values
    sources: list[Any] = field(default_factory=list)  # of the held tensors and then the inputs; None for the rest
    surroundings: str = ""  # a digest of all but what the graph computes
    has_dtensors: bool = False
    texts: set[str] = field(default_factory=set)  # the strings among its arguments and labels


def held_tensors(module: fx.GraphModule) -> dict[str, torch.Tensor]:
    """Return the tensors that a graph has as attributes, such as an optimizer's state.

    AOTAutograd passes them first.
    """
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def taking_held_tensors(module: fx.GraphModule) -> fx.GraphModule:
    """Return a graph that takes as its first inputs the tensors which this one has as attributes."""
    if not (held := held_tensors(module)):
        return module
    graph = fx.Graph()
    inputs = {name: graph.placeholder(f"held_{number}") for number, name in enumerate(held)}
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        is_held = node.op == "get_attr" and node.target in inputs
        copies[node] = inputs[node.target] if is_held else graph.node_copy(node, copies.__getitem__)
    taking = fx.GraphModule(module, graph)
    if held_tensors(taking):
        raise Unportable("it keeps live tensors as attributes of a module that it calls")
    return taking


def identify(module: fx.GraphModule, freezes: bool) -> Dependencies:
    """Return the fingerprint of one of Dynamo's graphs, with all else that it depends on."""
    reader = _Reader()
    held = held_tensors(module)
    parts = [reader.graph(module), [reader.example(tensor) for tensor in held.values()]]
    parts.append(misaligned_static_inputs(module, held.values()))
    devices = sorted(reader.devices - {"cpu", "meta"})
    known = dynamo.sources_of_attributes(module)
    sources = [known.get(name) for name in held]
    for node in module.graph.find_nodes(op="placeholder"):
        is_tensor = isinstance(node.meta.get("example_value"), torch.Tensor)
        sources.append(dynamo.source_of(node) if is_tensor else None)
    context: list[object] = [[machine.traits(device) for device in devices], portable_state(), reader.offsets]
    streams = reader.uses_streams or len(dynamo.graph_bytecode_inputs.index_to_external_object_weakref) > 1
    weights = [tensor_digest(tensor) for tensor in held.values()] if freezes else []
    named = {name: label for name, label in distributed.labels().items() if name in reader.texts}
    context += [weights, [distributed.default_label(), named] if reader.knows_ranks or named else None]
    context.append(dtensor_state(dtensor.modules_with_state()) if reader.has_dtensors else None)
    knows_ranks = reader.knows_ranks or bool(named)
    knows_gpu = reader.knows_gpu or any(text.startswith("cuda:") for text in reader.texts)
    inputs = [reader.target(module, node) for node in module.graph.find_nodes(op="placeholder")]
    surroundings = digest(inputs, reader.beside(module), parts[1:], context)
    found = [*reader.parts.values()]
    whole = digest(parts, context)
    uses = Dependencies(whole, found, devices, streams, knows_ranks, knows_gpu, weights, sources, surroundings)
    uses.has_dtensors, uses.texts = reader.has_dtensors, reader.texts
    return uses


def identify_aten(module: fx.GraphModule, around: object, traced: Dependencies) -> str:
    """Fingerprint what AOTAutograd made of the graph `traced`. `around` has all that it knows besides the nodes."""
    reader = _AtenReader()
    return digest("ATen", reader.graph(module), reader.value(around, {}), reader.offsets, traced.surroundings)


class _Reader:
    """Turns a graph into plain data to hash, and notes on the way what the graph depends on."""

    def __init__(self) -> None:
        self.parts: dict[int, object] = {}
        self.devices: set[str] = set()
        self.offsets: list[object] = []
        self.texts: set[str] = set()
        self.uses_streams = self.knows_ranks = self.knows_gpu = self.has_dtensors = False
        self._objects: dict[int, tuple[object, str]] = {}

    def graph(self, module: fx.GraphModule) -> list[object]:
        numbers = {node: number for number, node in enumerate(module.graph.nodes)}
        parts = self.beside(module)
        for node in numbers:
            meta = [(name, self.value(node.meta[name], numbers)) for name in self.meta_of(node)]
            args, kwargs = operators.with_group_replaced(node, self.group)
            keywords = {name: value for name, value in kwargs.items() if name not in _SIDE_TABLE_INDICES}
            parts.append((node.op, self.target(module, node), self.value((args, keywords), numbers), meta))
            if isinstance(example := node.meta.get("example_value"), torch.Tensor):
                self.devices.add(spelt(example.device))
            for result in private.tree_leaves(example):
                self.note_layout(result)
        return parts

    def group(self, name: object) -> object:
        """Return the group for its name, so that it counts by its label. See Note [Group labels]."""
        label = distributed.labels().get(name) if type(name) is str else None
        self.knows_ranks |= label is not None
        return name if label is None else distributed.group_of(label)

    def note_layout(self, value: object) -> None:
        self.has_dtensors |= dtensor.is_dtensor(value)
        self.knows_ranks |= self.has_dtensors or (isinstance(value, torch.Tensor) and layouts.has_spmd_types(value))

    def beside(self, module: fx.GraphModule) -> list[object]:
        """Return what a backend reads of a module besides its nodes: its `meta` and its saved-tensor hooks."""
        hooks = [getattr(module, f"saved_tensors_hooks_{way}_0", None) for way in ("pack", "unpack")]
        meta = [self.value(module.meta.get(name), {}) for name in _GRAPH_META]
        return meta + [self.graph(hook) for hook in hooks if hook]

    def meta_of(self, node: fx.Node) -> list[str]:
        return [name for name in _NODE_META if node.meta.get(name)]

    def target(self, module: fx.GraphModule, node: fx.Node) -> object:
        if node.op == "placeholder":
            source = dynamo.source_of(node)  # says whether Inductor takes its address as fixed
            return self.example(node.meta.get("example_value")), source and source.guard_source.name
        if node.op in ("get_attr", "call_module"):
            value = operator.attrgetter(node.target)(module)
            if isinstance(value, fx.GraphModule):
                return self.graph(value)
            is_held = isinstance(value, torch.Tensor)
            return list(held_tensors(module)).index(node.target) if is_held else self.object(value)
        self.uses_streams |= _is_about_streams(node)
        self.knows_gpu |= _spells_a_gpu(node)
        if node.op == "call_function":
            return self.object(node.target), self.triton_kernel(node)
        return node.target

    def triton_kernel(self, node: fx.Node) -> object:
        if "kernel_idx" not in node.kwargs:
            return None
        constants = dynamo.kernel_side_table.get_constant_args(node.kwargs["constant_args_idx"])
        kernel = dynamo.kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
        return self.object(kernel), {name: repr(value) for name, value in constants.items()}

    def value(self, value: object, numbers: dict[fx.Node, int]) -> object:
        if isinstance(value, fx.Node):
            return ("node", numbers[value])
        if isinstance(value, list | tuple):
            return [type(value).__name__, *(self.value(item, numbers) for item in value)]
        if isinstance(value, dict):
            return [(self.value(key, numbers), self.value(item, numbers)) for key, item in value.items()]
        if isinstance(value, slice):
            return ("slice", self.value((value.start, value.stop, value.step), numbers))
        if isinstance(value, _SYMBOLS):
            # Inductor picks index types by a size's bounds, and tunes for a hint that the user gave.
            env, symbols = value.node.shape_env, sorted(value.node.expr.free_symbols, key=str)
            known = [(str(env.var_to_range.get(symbol)), env.var_to_hint_override.get(symbol)) for symbol in symbols]
            return f"{value.node.expr} {known}"
        if type(value) is str:
            self.texts.add(value)
        return value if value is None or type(value) in (bool, int, float, str) else self.object(value)

    def example(self, value: object) -> object:
        if isinstance(value, _SYMBOLS):
            return type(value).__name__, self.value(value, {})
        if hasattr(value, "real_obj") and not layouts.describe(value.real_obj):
            return self.object(type(value.real_obj))  # an opaque object, which the graph only hands to ops
        if not isinstance(value, torch.Tensor):
            return self.value(value, {})
        if value.layout != torch.strided or value.is_nested:
            raise Unportable("it takes a sparse or nested tensor")
        self.devices.add(spelt(value.device))
        self.note_layout(value)
        geometry = [self.value(part, {}) for part in (tuple(value.shape), value.stride())]
        offset = self.value(value.storage_offset(), {})
        self.offsets.append(offset if isinstance(offset, str) else 0)  # a fixed one is a premise, if the graph uses it
        flags = (value.requires_grad, value.is_leaf, value.is_conj(), value.is_neg(), value.is_inference())
        is_parameter = isinstance(value, torch.nn.Parameter)
        traits = [str(value.dtype), spelt(value.device), is_parameter, layouts.layout(value)]
        if private.is_traceable_wrapper_subclass(value):
            parts, context = flatten_subclass(value)
            traits += [self.object(type(value)), [self.example(part) for part in parts.values()]]
            traits.append(self.value(context, {}))
        return geometry, flags, private.is_view(value) and private.base_of(value).requires_grad, traits

    def object(self, value: object) -> str:
        value = getattr(value, "real_obj", value)  # behind a fake process group or mesh
        value = private.function_in_spec(value)
        if id(value) not in self._objects:
            is_collective = isinstance(value, operators.OPERATORS) and "c10d" in operators.name_of(value)
            self.knows_ranks |= is_collective or distributed.knows_ranks(home(value))
            self._objects[id(value)] = (value, self._fingerprint(value))
        return self._objects[id(value)][1]

    def _fingerprint(self, value: Any) -> str:
        try:
            if not (callable(value) or is_triton_kernel(value)):
                return fingerprint(value, Depth.EVERYTHING)
            found = definition([value])
            self.parts |= {id(part): part for part in found.parts}
            return digest(found.digest, [[*self.parts].index(id(part)) for part in found.parts])
        except Unportable as error:
            is_named = isinstance(value, type | types.FunctionType)
            name = value.__qualname__ if is_named else fingerprint(value, Depth.OUTLINE).removeprefix("operator ")
            raise Unportable(f"the compiler runs {name}, and {error}") from None


class _AtenReader(_Reader):
    """Reads all of a node's meta but what only serves logs, and AOTAutograd's records field by field."""

    def meta_of(self, node: fx.Node) -> list[str]:
        return sorted(node.meta.keys() - _ONLY_FOR_LOGS)

    def target(self, module: fx.GraphModule, node: fx.Node) -> object:
        if node.op == "placeholder":
            return self.value(node.meta.get("val"), {})
        if node.op == "get_attr" and isinstance(constant := operator.attrgetter(node.target)(module), torch.Tensor):
            return self.example(constant), tensor_digest(constant)
        return super().target(module, node)

    def value(self, value: object, numbers: dict[fx.Node, int]) -> object:
        if isinstance(value, torch.Tensor):
            return self.example(value)
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if is_dataclass(value) and not isinstance(value, type):
            fields = {name: item for name, item in vars(value).items() if name not in _ONLY_FOR_LOGS}
            return type(value).__name__, self.value(fields, numbers)
        return super().value(value, numbers)


def _is_about_streams(node: fx.Node) -> bool:
    is_stream = isinstance(node.meta.get("example_value"), torch.Stream | torch.Event)
    is_operator = isinstance(node.target, operators.OPERATORS) and str(node.target).startswith("streams.")
    is_lookup = home(node.target) in dynamo.STREAM_MODULES
    return is_stream or is_operator or is_lookup or "stream" in (node.meta.get("custom") or ())


def _spells_a_gpu(node: fx.Node) -> bool:
    """Say whether a node names a GPU by its index, as `x.to(0)` does, or may switch the device."""
    devices = [node.kwargs.get("device"), *(node.args[1:2] if node.target in ("to", "cuda") else ())]
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return any(type(device) is int for device in devices) or "device" in name


def misaligned_static_inputs(graph: torch.fx.GraphModule, held: Iterable[torch.Tensor]) -> list[Any]:
    """Return `is_misaligned` for each tensor that one of Dynamo's graphs holds, and for each of its static inputs."""
    metas = (node.meta for node in graph.graph.find_nodes(op="placeholder"))
    static = (meta["example_value"] for meta in metas if "_dynamo_static_input_type" in meta.get("tensor_dict", ()))
    return [is_misaligned(tensor) for tensor in (*held, *static)]
