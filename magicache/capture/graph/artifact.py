"""Write a lowered graph as the blobs that `replay/graph/` loads."""

import copy
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from magicache.artifacts import pickling
from magicache.artifacts.records import BucketedGraph, DirectGraph, Form, FxGraph, StoredGraph, TorchGraph, kernel_role
from magicache.artifacts.tuning import Tuners
from magicache.capture.graph.identity import held_tensors
from magicache.capture.graph.lowering import Lowered
from magicache.capture.graph.plan import plan_of
from magicache.capture.graph.summary import summary_blob
from magicache.capture.graph.triton_kernels import Collected
from magicache.capture.graph.wrapper import ParsedWrapper
from magicache.errors import Unportable
from magicache.keys.values import digest
from magicache.torch_compat.compiler import inductor
from magicache.torch_compat.compiler.aot_autograd import FxOutput, outputs_of, rewrites_inputs
from magicache.torch_compat.compiler.inductor import Output

_PATHS = {DirectGraph: "direct", TorchGraph: "torch", FxGraph: "fx", BucketedGraph: "buckets"}
_CPU_LIBRARIES = re.compile(r"\b(mkl|mkldnn|onednn)[._]")  # their ops are chosen for the CPU at hand
# Text that torch keeps only for its debug logs.
_LOGS = ("runnable_graph_str", "inductor_post_grad_graph_str")
_ENTRY_LOGS = ("aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str")


@dataclass(frozen=True)
class Artifact:
    contents: dict[str, bytes]  # by role
    path: str  # how it loads
    indirect: str  # why it loads through torch
    mutated: list[int]  # inputs that it writes to
    computes_on_host: bool  # with code that is specific to this CPU
    untuned: list[tuple[Output, Tuners]]  # Triton kernels that will choose a configuration when they first run


def artifact_of(lowered: Lowered, backend: Any, inputs: int) -> Artifact:
    writer = _Writer(backend)
    best, for_torch = writer.forms(lowered)
    cpp = {source: entry_point for source, (entry_point, _) in lowered.cpp_kernels.items()}
    contents = {kernel_role(source): binary for source, (_, binary) in lowered.cpp_kernels.items()}
    contents |= writer.triton.cubins | {"summary": summary_blob(lowered.forward, lowered.backward)}
    contents["graph"] = pickling.dumps(StoredGraph(best, cpp, writer.triton.kernels))
    if for_torch is not best:
        contents["torch graph"] = pickling.dumps(StoredGraph(for_torch, cpp, writer.triton.kernels))
    on_host = bool(cpp) or writer.computes_on_host
    return Artifact(contents, _PATHS[type(best)], writer.indirect, _mutated(lowered, inputs), on_host, writer.untuned)


class _Writer:
    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.triton = Collected()
        self.untuned: list[tuple[Output, Tuners]] = []
        self.indirect = ""
        self.computes_on_host = False

    def forms(self, lowered: Lowered) -> tuple[Form, Form]:
        """The form that loads quickest, and the one that loads through torch. They may be one."""
        entry = lowered.entry
        if (lowered.pieces or self.backend.compiler_name == "eager") and held_tensors(lowered.module):
            raise Unportable("it keeps live tensors as attributes")
        if lowered.pieces:
            return self._bucketed(lowered)
        if self.backend.compiler_name == "eager":
            plain = FxGraph(_without_kernels(lowered.module))
            return plain, plain
        if entry is None:
            raise Unportable("AOTAutograd made no cache entry for it")
        if entry.runtime_metadata.tokens:
            raise Unportable("it has operators with ordered side effects")
        entry.pre_save()  # from here on it holds copies of the graphs that this process runs
        for name in _ENTRY_LOGS:
            setattr(entry, name, None)
        # Only tracing needs the inputs' sources, which spell out the keys of the dicts that they came from.
        entry.sanitized_aot_config = replace(entry.sanitized_aot_config, aot_autograd_arg_pos_to_source=None)
        parts = [self._parse(lowered, output) for output in outputs_of(entry)]
        settings = getattr(self.backend, "config", {})
        cudagraphs = settings.get("triton.cudagraphs", inductor.config.triton.cudagraphs)
        for_torch = TorchGraph(entry, cudagraphs, lowered.tag)
        try:
            return self._direct(entry, parts, cudagraphs), for_torch
        except Unportable as error:
            self.indirect = self.indirect or str(error)
            return for_torch, for_torch

    def _bucketed(self, lowered: Lowered) -> tuple[Form, Form]:
        both = {name: self.forms(piece) for name, (piece, _) in lowered.pieces.items()}
        children = dict(lowered.module.named_children()) | dict.fromkeys(both, torch.nn.Identity())
        module = fx.GraphModule(children, copy.deepcopy(lowered.module.graph))
        best, for_torch = ({name: (both[name][i], one) for name, (_, one) in lowered.pieces.items()} for i in (0, 1))
        return BucketedGraph(module, best), BucketedGraph(module, for_torch)

    def _parse(self, lowered: Lowered, graph: Any) -> fx.GraphModule | ParsedWrapper | Unportable:
        """Collect the kernels of a forward or a backward, and take them out of the copy that torch would load."""
        is_fx = isinstance(graph, FxOutput)
        self.computes_on_host |= bool(_CPU_LIBRARIES.search(graph.module.code if is_fx else graph.source_code))
        if is_fx:
            return _without_kernels(graph.module)
        vars(graph).update(dict.fromkeys(_LOGS, ""))
        try:
            wrapper = ParsedWrapper(graph)
        except Unportable as error:  # torch will run the whole wrapper, and build whatever that builds
            self.computes_on_host = True
            return error
        if not set(wrapper.cpp.values()) <= lowered.cpp_kernels.keys():
            raise Unportable("a kernel binary could not be read from torch's cache folder")
        if wrapper.triton:
            self._take_triton_kernels(wrapper, lowered.outputs[graph.cache_key])
        return wrapper

    def _take_triton_kernels(self, wrapper: ParsedWrapper, output: Output) -> None:
        tuners = {}
        for variable, (name, source) in wrapper.triton.items():
            tuners[digest(source)] = output.scope[variable]
            self.triton.add(name, source, output.scope[variable], output.triton_cache)
        if untuned := {source: tuner for source, tuner in tuners.items() if self.triton.kernels[source].needs_tuning}:
            self.untuned.append((output, untuned))
        inductor.replace_wrapper(wrapper.graph, wrapper.for_torch(), not self.triton.refusals.keys().isdisjoint(tuners))

    def _direct(self, entry: Any, parts: list[Any], cudagraphs: bool) -> DirectGraph:
        programs = []
        for part in parts:
            if isinstance(part, Unportable):
                raise part
            if isinstance(part, ParsedWrapper):
                if cudagraphs and "cuda" in part.graph.device_types:
                    raise Unportable("it uses CUDA graphs")
                for _, source in part.triton.values():
                    if refusal := self.triton.refusals.get(digest(source)):
                        raise Unportable(refusal)
                part = part.direct()
            programs.append(part)
        return DirectGraph(plan_of(entry), programs[0], programs[1] if entry.compiled_bw else None)


def _mutated(lowered: Lowered, inputs: int) -> list[int]:
    """The inputs that a graph writes to. Where AOTAutograd numbers them in its own way, all inputs count."""
    if lowered.entry is None:
        return list(range(inputs)) if any(_mutated(piece, 1) for piece, _ in lowered.pieces.values()) else []
    if rewrites_inputs(lowered.entry):
        return list(range(inputs))
    return [index for index, info in enumerate(lowered.entry.runtime_metadata.input_info) if info.mutates_data]


def _without_kernels(module: fx.GraphModule) -> fx.GraphModule:
    graphs = (child.graph for child in module.modules() if isinstance(child, fx.GraphModule))
    if any("kernel_idx" in node.kwargs for graph in graphs for node in graph.nodes):
        raise Unportable("only the inductor backend can store a Triton kernel")
    return module
