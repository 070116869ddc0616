"""Write a lowered graph as the blobs that replay.graphs loads."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from magicache import report
from magicache.capture.graph_identity import held_tensors
from magicache.capture.lowering import Lowered
from magicache.capture.plan import plan_of, rewrites_inputs
from magicache.capture.summary import summary_blob
from magicache.capture.tuning import kernel_folders
from magicache.capture.wrapper import program_of
from magicache.errors import Unportable
from magicache.replay import pickling
from magicache.replay.graphs import kernel_role
from magicache.replay.through_torch import FxOutput


@dataclass(frozen=True)
class Artifact:
    contents: dict[str, bytes]  # by role
    path: str  # how it loads
    mutated: list[int]  # inputs that it writes to


def artifact_of(lowered: Lowered, backend: Any, inputs: int) -> Artifact:
    stored = _stored(lowered, backend)
    stored["kernels"] = {source: entry_point for source, (entry_point, _) in lowered.kernels.items()}
    stored["tuned"] = any(map(kernel_folders, lowered.entries()))
    contents = {kernel_role(source): binary for source, (_, binary) in lowered.kernels.items()}
    contents |= {"graph": pickling.dumps(stored), "summary": summary_blob(lowered.forward, lowered.backward)}
    return Artifact(contents, stored["path"], _mutated(lowered, inputs))


def _stored(lowered: Lowered, backend: Any) -> dict[str, Any]:
    entry = lowered.entry
    if (lowered.pieces or backend.compiler_name == "eager") and held_tensors(lowered.module):
        raise Unportable("it keeps live tensors as attributes")
    if lowered.pieces:
        pieces = {name: (_stored(piece, backend), single) for name, (piece, single) in lowered.pieces.items()}
        children = dict(lowered.module.named_children()) | dict.fromkeys(pieces, torch.nn.Identity())
        return {
            "path": "buckets",
            "module": fx.GraphModule(children, copy.deepcopy(lowered.module.graph)),
            "pieces": pieces,
        }
    if backend.compiler_name == "eager":
        return {"path": "fx", "module": _without_kernels(lowered.module)}
    if entry is None:
        raise Unportable("AOTAutograd made no cache entry for it")
    if entry.runtime_metadata.tokens:
        raise Unportable("it has operators with ordered side effects")
    stored = _direct(entry) or _through_torch(entry, backend, lowered.tag)
    programs = [stored[part] for part in ("forward", "backward") if isinstance(stored.get(part), dict)]
    if any(source not in lowered.kernels for program in programs for source in program["kernels"].values()):
        raise Unportable("a kernel binary could not be read from torch's cache folder")
    return stored


def _mutated(lowered: Lowered, inputs: int) -> list[int]:
    """All inputs, where the metadata counts them in another way than the graph does."""
    if lowered.entry is None:
        return list(range(inputs)) if any(_mutated(piece, 1) for piece, _ in lowered.pieces.values()) else []
    if rewrites_inputs(lowered.entry):
        return list(range(inputs))
    return [index for index, info in enumerate(lowered.entry.runtime_metadata.input_info) if info.mutates_data]


def _direct(entry: Any) -> dict[str, Any] | None:
    try:
        plan = plan_of(entry)._asdict()
        backward = entry.compiled_bw and _program(entry.compiled_bw.result)
        return {"path": "direct", "plan": plan, "forward": _program(entry.compiled_fw.result), "backward": backward}
    except Unportable as error:
        report.log.debug("a graph will load through torch: %s", error)
        return None


def _program(output: Any) -> Any:
    return _without_kernels(output.module) if isinstance(output, FxOutput) else program_of(output)


def _through_torch(entry: Any, backend: Any, tag: str) -> dict[str, Any]:
    if isinstance(entry.compiled_fw.result, FxOutput):
        _without_kernels(entry.compiled_fw.result.module)
    entry.pre_save()
    cudagraphs = getattr(backend, "config", {}).get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)
    return {"path": "torch", "entry": entry, "cudagraphs": cudagraphs, "tag": tag}


def _without_kernels(module: fx.GraphModule) -> fx.GraphModule:
    graphs = (child.graph for child in module.modules() if isinstance(child, fx.GraphModule))
    if any("kernel_idx" in node.kwargs for graph in graphs for node in graph.nodes):
        raise Unportable("only the inductor backend can store a Triton kernel")
    return module
