"""Write a lowered graph as the blobs that `replay/graph/` loads."""

import copy
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from magicache.artifacts import pickling
from magicache.artifacts.backward import BackwardGraph
from magicache.artifacts.records import BackendsGraph, DirectGraph, Form, FxGraph, StoredGraph, TorchGraph
from magicache.artifacts.tuning import Tuners
from magicache.capture.graph import host
from magicache.capture.graph.callables import copy_of
from magicache.capture.graph.identity import held_tensors, taking_held_tensors
from magicache.capture.graph.inductor_hooks import Output
from magicache.capture.graph.lowering import Lowered
from magicache.capture.graph.plan import plan_of
from magicache.capture.graph.summary import summary_blob
from magicache.capture.graph.triton_kernels import Collected
from magicache.capture.graph.wrapper import ParsedWrapper
from magicache.capture.untraced.uses import Uses
from magicache.cpython.names import load_module
from magicache.errors import Unportable
from magicache.fingerprint.values import digest
from magicache.state import distributed, late_operators, meshes, operators
from magicache.torch_compat.compiler import inductor
from magicache.torch_compat.compiler.aot_autograd import (
    FrozenOutput,
    FxOutput,
    entry_of_region,
    outputs_of,
    rewrites_inputs,
)
from magicache.torch_compat.protocols import Backend

_PATHS = {DirectGraph: "direct", TorchGraph: "torch", FxGraph: "fx", BackendsGraph: "backend"}
# Text that torch keeps only for its debug logs.
_LOGS = ("runnable_graph_str", "inductor_post_grad_graph_str")
_ENTRY_LOGS = ("aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str")


@dataclass(frozen=True)
class Artifact:
    """The blobs of one graph, and the facts about it from which its premises are made."""

    contents: dict[str, bytes]  # by role, without the C++ kernels, which may not be built yet
    path: str  # how it loads
    indirect: str  # why it loads through torch
    mutated: list[int]  # inputs that it writes to
    host: list[str]  # the traits of this machine that its code relies on
    groups: list[str]  # the labels of those that its collectives run on
    fixed_names: list[str]  # of groups, where it cannot be told that they stand for a group
    is_movable: bool  # to another GPU of the machine
    tuners: dict[str, tuple[Any, str]]  # of its Triton kernels, by their source, each with Triton's cache folder
    untuned: list[tuple[Output, Tuners]]  # Triton kernels that will choose a configuration when they first run


def artifact_of(lowered: Lowered, backend: Backend, inputs: int, uses: Uses, secrets: set[str]) -> Artifact:
    """Write a lowered graph as blobs, or raise Unportable. `secrets` are stored as hashes. See Note [Hidden text]."""
    writer = _Writer(backend, uses, secrets)
    best, for_torch = writer.forms(lowered)
    cpp = {source: kernel.entry_point for source, kernel in lowered.cpp_kernels.items()}
    contents = writer.triton.cubins | {"summary": summary_blob(lowered.forward, lowered.backward, secrets)}
    forms = {"graph": best} if for_torch is best else {"graph": best, "torch graph": for_torch}
    for role, form in forms.items():
        needed = _needed_first(writer.sources, is_direct=form is best and not writer.indirect)
        stored = pickling.LoadedAfter(needed, StoredGraph(form, cpp, writer.triton.kernels))
        pickler = pickling.Pickler(None, secrets, live=uses.reads.kept, packed=lowered.packed)
        contents[role] = pickler.dumps(stored)
        for text in sorted(pickler.hashed, key=repr):
            uses.reads.require_text(text)
    labels, rows = distributed.labels(), lowered.forward + lowered.backward
    names = {row["collective"]["group"] for row in rows if "collective" in row} & labels.keys()
    groups = sorted({*map(labels.__getitem__, names), *writer.groups})
    traits = host.needs(writer.sources, bool(cpp), bool(backend.level))
    is_movable = writer.is_movable and not writer.indirect
    path = "buckets" if lowered.pieces else _PATHS[type(best)]
    placement = (traits, groups, sorted(writer.fixed_names), is_movable)
    triton = (writer.triton.tuners, writer.untuned)
    return Artifact(contents, path, writer.indirect, _mutated(lowered, inputs), *placement, *triton)


class _Writer:
    def __init__(self, backend: Backend, uses: Uses, secrets: set[str]) -> None:
        self.backend, self.uses, self.secrets = backend, uses, secrets
        self.triton = Collected()
        self.untuned: list[tuple[Output, Tuners]] = []
        self.indirect = ""
        self.sources: list[str] = []
        self.groups: set[str] = set()
        self.fixed_names: set[str] = set()
        self.is_movable = True

    def forms(self, lowered: Lowered) -> tuple[Form, Form]:
        """Return the form that loads quickest, and the one that loads through torch. They may be one object."""
        entry = lowered.entry
        if lowered.pieces and held_tensors(lowered.module):
            raise Unportable("it keeps live tensors as attributes")
        if lowered.pieces:
            return self._bucketed(lowered)
        if lowered.is_plain:
            plain = FxGraph(self._checked(taking_held_tensors(lowered.module)), {})
            return plain, plain
        if entry is None:
            return self._backends_own(lowered)
        entry.serialized_bw_module = self._backward_graph(entry)
        entry.pre_save()  # from here on it holds copies of the graphs that this process runs
        for name in _ENTRY_LOGS:
            setattr(entry, name, None)
        entry.runtime_metadata.tokens = dict.fromkeys(entry.runtime_metadata.tokens)  # a call only counts them
        # Only tracing needs the inputs' sources, which spell out the keys of the dicts that they came from.
        entry.sanitized_aot_config = replace(entry.sanitized_aot_config, aot_autograd_arg_pos_to_source=None)
        outputs = outputs_of(entry)
        parts = [self._parse(lowered, output) for output in outputs]
        self.is_movable &= not entry.runtime_metadata.num_graphsafe_rng_states
        settings = getattr(self.backend, "config", {})
        cudagraphs = settings.get("triton.cudagraphs", inductor.config.triton.cudagraphs)
        if isinstance(outputs[0], FrozenOutput):  # which torch's loader cannot load
            frozen = self._direct(entry, parts)
            return frozen, frozen
        overwritten = parts[-1].overwritten if isinstance(parts[-1], ParsedWrapper) else []
        for_torch = TorchGraph(entry, cudagraphs, lowered.tag, overwritten)
        try:
            return self._direct(entry, parts), for_torch
        except Unportable as error:
            self.indirect = self.indirect or str(error)
            return for_torch, for_torch

    def _backends_own(self, lowered: Lowered) -> tuple[Form, Form]:
        if not lowered.entries:
            raise Unportable("its backend compiles nothing with AOTAutograd or Inductor")
        pickled = copy_of(lowered.run, lowered.entries, self.uses, self._checked, self.secrets)
        best, for_torch = zip(*(self.forms(replace(lowered, entry=entry)) for entry in lowered.entries), strict=True)
        return BackendsGraph(pickled, [*best]), BackendsGraph(pickled, [*for_torch])

    def _bucketed(self, lowered: Lowered) -> tuple[Form, Form]:
        both = {name: self.forms(piece) for name, (piece, _) in lowered.pieces.items()}
        children = dict(lowered.module.named_children()) | dict.fromkeys(both, torch.nn.Identity())
        module = fx.GraphModule(children, copy.deepcopy(lowered.module.graph))
        best, for_torch = ({name: (both[name][i], one) for name, (_, one) in lowered.pieces.items()} for i in (0, 1))
        return FxGraph(module, best), FxGraph(module, for_torch)

    def _parse(self, lowered: Lowered, graph: Any) -> fx.GraphModule | FxGraph | ParsedWrapper | Unportable:
        """Collect the kernels of a forward or a backward, and take them out of the copy that torch would load."""
        if isinstance(graph, FxOutput):
            best, graph.module = self._with_regions(lowered, graph.module)
            graph.run = None
            return best
        kept, graph = (graph.kept, graph.graph) if isinstance(graph, FrozenOutput) else (None, graph)
        if not hasattr(graph, "source_code"):
            raise Unportable("its compiler returns neither an FX graph nor one of Inductor's")
        self.sources.append(graph.source_code)
        vars(graph).update(dict.fromkeys(_LOGS, ""))
        _keep_opaque_constants(graph)
        output = lowered.outputs.get(graph.cache_key)
        try:
            wrapper = ParsedWrapper(graph, output, kept)
        except Unportable as error:  # torch will run the whole wrapper, and build whatever that builds
            if output and output.overwritten:
                raise
            self.sources.append(host.UNKNOWN_CODE)
            self.fixed_names.update(distributed.labels())
            return error
        self.groups |= wrapper.relocation.groups
        self.fixed_names |= wrapper.relocation.fixed_names
        self.is_movable &= not any(torch.is_tensor(value) and value.is_cuda for value in wrapper.constants.values())
        if not set(wrapper.cpp.values()) <= lowered.cpp_kernels.keys():
            raise Unportable("its wrapper has a C++ kernel whose build was not seen")
        if output and (wrapper.triton or wrapper.relocation.groups):
            self._take_triton_kernels(wrapper, output)
        return wrapper

    def _with_regions(self, lowered: Lowered, module: fx.GraphModule) -> tuple[Any, Any]:
        """Return both forms of an FX graph, in which regional Inductor may have compiled some parts."""
        entries = {node.name: entry for node in module.graph.nodes if (entry := entry_of_region(node.target))}
        if not entries:
            return self._checked(module), module
        graph = copy.deepcopy(module.graph)
        for node in (node for node in graph.nodes if node.name in entries):
            node.op, node.target = "call_module", f"region_{node.name}"
        both = {f"region_{name}": self.forms(replace(lowered, entry=entry)) for name, entry in entries.items()}
        held = {node.target: attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
        outer = self._checked(fx.GraphModule(held | dict.fromkeys(both, torch.nn.Identity()), graph))
        best, for_torch = ({name: (forms[i], False) for name, forms in both.items()} for i in (0, 1))
        return FxGraph(outer, best), FxGraph(outer, for_torch)

    def _checked(self, module: fx.GraphModule) -> fx.GraphModule:
        """Note what an FX graph relies on, and return it. Raise Unportable if it calls a Triton kernel."""
        self.sources.append(module.code)
        self.is_movable &= not any(tensor.is_cuda for tensor in module.buffers())
        labels = distributed.labels()
        for node in _all_nodes(module):
            if "kernel_idx" in node.kwargs:
                raise Unportable("only the inductor backend can store a Triton kernel")
            if labels and operators.group_position(node.target) is None:
                texts = (value for value in (*node.args, *node.kwargs.values()) if type(value) is str)
                self.fixed_names |= labels.keys() & set(texts)
        return module

    def _take_triton_kernels(self, wrapper: ParsedWrapper, output: Output) -> None:
        tuners = {}
        for variable, (name, source) in wrapper.triton.items():
            tuners[source] = output.scope[variable]
            self.triton.add(name, source, output.scope[variable], output.triton_cache)
        kernels = self.triton.kernels
        untuned = {source: tuner for source, tuner in tuners.items() if kernels[digest(source)].needs_tuning}
        if untuned:
            self.untuned.append((output, untuned))
        needs_triton = any(digest(source) in self.triton.refusals for source in tuners)
        inductor.replace_wrapper(wrapper.graph, wrapper.for_torch(), needs_triton)

    def _direct(self, entry: Any, parts: list[Any]) -> DirectGraph:
        programs = []
        for part in parts:
            if isinstance(part, Unportable):
                raise part
            if isinstance(part, ParsedWrapper):
                for _, source in part.triton.values():
                    if refusal := self.triton.refusals.get(digest(source)):
                        raise Unportable(refusal)
                part = part.direct()
            programs.append(part)
        backward = programs[1] if entry.compiled_bw else None
        plan = plan_of(entry)
        if plan.subclasses and isinstance(outputs_of(entry)[0], FrozenOutput):
            raise Unportable("freezing has taken tensor subclasses apart")
        return DirectGraph(plan, programs[0], backward, None if plan.subclasses else entry.serialized_bw_module)

    def _backward_graph(self, entry: Any) -> BackwardGraph | None:
        """Pickle the FX graph of the backward.

        Return None if there is none, or if it needs an object of this process. See Note [Compiled autograd].
        """
        module = entry.serialized_bw_module
        if not isinstance(module, fx.GraphModule) or entry.runtime_metadata.num_graphsafe_rng_states:
            return None
        has_triton_kernel = any("kernel_idx" in node.kwargs for node in _all_nodes(module))
        if has_triton_kernel or any(map(torch.is_tensor, self.uses.reads.kept.values())):
            return None
        pickler = pickling.Pickler(None, self.secrets)
        try:
            pickled = pickler.dumps(module)
        except Unportable:
            return None
        return None if pickler.hashed else BackwardGraph(pickled)


def _all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """Return the nodes of a graph and of its subgraphs."""
    return [node for child in module.modules() if isinstance(child, fx.GraphModule) for node in child.graph.nodes]


def _needed_first(sources: list[str], is_direct: bool) -> list[object]:
    """Return what a load must find first: the modules that define a graph's operators, and the operators.

    torch's loader looks for none, so a missing one would fail the first call and not the load. The direct loader looks
    for its own, and has stand-ins for the compiler's, but for those that Inductor's passes put into a graph.
    """
    ops = late_operators.called_in("\n".join(sources))
    modules = late_operators.defining_modules(ops)
    if is_direct:
        needed = (name for name in modules if distributed.knows_ranks(name) or name.startswith(inductor.PASSES))
        return [*map(load_module, needed)]
    return [*map(load_module, modules), *ops]


def _keep_opaque_constants(graph: Any) -> None:
    """Move the objects that a wrapper has as globals to its `constants`, which are all that both loaders set.

    A mesh or a group is found again by its ranks. Any other such object has state that a copy would not share.
    """
    objects = {name: meshes.real_mesh_or_group(value) for name, value in graph.torchbind_constants.items()}
    if any(value is None for value in objects.values()):
        raise Unportable("it holds a script object or an opaque object as a constant")
    classes = getattr(graph, "opaque_value_type_classes", {})
    graph.constants = (graph.constants or {}) | objects | classes
    graph.torchbind_constants = {}


def _mutated(lowered: Lowered, inputs: int) -> list[int]:
    """Return the inputs that a graph writes to. Where AOTAutograd numbers them in its own way, all inputs count."""
    if lowered.entry is None:
        pieces = [piece for piece, _ in lowered.pieces.values()] + [replace(lowered, entry=e) for e in lowered.entries]
        return list(range(inputs)) if any(_mutated(piece, 1) for piece in pieces) else []
    if rewrites_inputs(lowered.entry):
        return list(range(inputs))
    return [index for index, info in enumerate(lowered.entry.runtime_metadata.input_info) if info.mutates_data]
