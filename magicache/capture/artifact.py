"""Write a lowered graph as the blobs that replay.graphs loads."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from magicache import report
from magicache.capture.graph_identity import held_tensors
from magicache.capture.lowering import Lowered
from magicache.capture.plan import plan_of, rewrites_inputs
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


def artifact_of(lowered: Lowered, backend: Any, name: str, module: fx.GraphModule, inputs: int) -> Artifact:
    entry = lowered.entry
    if name == "eager":
        if held_tensors(module):
            raise Unportable("the eager backend keeps live tensors in its graph")
        stored, mutated = {"path": "fx", "module": _without_kernels(module)}, []
    elif entry is None:
        raise Unportable("AOTAutograd made no cache entry for its graph")
    elif entry.runtime_metadata.tokens:
        raise Unportable("its graph has operators with ordered side effects")
    else:
        stored = _direct(entry) or _through_torch(entry, backend)
        infos = entry.runtime_metadata.input_info
        mutated = (
            list(range(inputs)) if rewrites_inputs(entry) else [i for i, info in enumerate(infos) if info.mutates_data]
        )
    programs = [stored[part] for part in ("forward", "backward") if isinstance(stored.get(part), dict)]
    if any(source not in lowered.kernels for program in programs for source in program["kernels"].values()):
        raise Unportable("a kernel binary could not be read from torch's cache folder")
    stored["kernels"] = {source: entry_point for source, (entry_point, _) in lowered.kernels.items()}
    contents = {kernel_role(source): binary for source, (_, binary) in lowered.kernels.items()}
    contents["graph"] = pickling.dumps(stored)
    contents["summary"] = json.dumps(dict(zip(("forward", "backward"), lowered.summaries, strict=False))).encode()
    return Artifact(contents, stored["path"], mutated)


def _direct(entry: Any) -> dict[str, Any] | None:
    try:
        plan = vars(plan_of(entry))
        backward = entry.compiled_bw and _program(entry.compiled_bw.result)
        return {"path": "direct", "plan": plan, "forward": _program(entry.compiled_fw.result), "backward": backward}
    except Unportable as error:
        report.log.debug("a graph will load through torch: %s", error)
        return None


def _program(output: Any) -> Any:
    return _without_kernels(output.module) if isinstance(output, FxOutput) else program_of(output)


def _through_torch(entry: Any, backend: Any) -> dict[str, Any]:
    if isinstance(entry.compiled_fw.result, FxOutput):
        _without_kernels(entry.compiled_fw.result.module)
    entry.pre_save()
    cudagraphs = getattr(backend, "config", {}).get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)
    return {"path": "torch", "entry": entry, "cudagraphs": cudagraphs}


def _without_kernels(module: fx.GraphModule) -> fx.GraphModule:
    graphs = (child.graph for child in module.modules() if isinstance(child, fx.GraphModule))
    if any("kernel_idx" in node.kwargs for graph in graphs for node in graph.nodes):
        raise Unportable("only the inductor backend can store a Triton kernel")
    return module
