"""Record how Inductor makes CUDA graphs of a wrapper. See Note [CUDA graphs without the compiler]."""

import re

import torch

from magicache.artifacts.records import CudaGraph, CudaGraphs
from magicache.capture.graph import inductor_hooks
from magicache.errors import Unportable


def cuda_graphs_of(output: inductor_hooks.Output) -> CudaGraphs | None:
    """Return the record of a wrapper's CUDA graphs, or None. Raise Unportable if only torch can make them."""
    if not (output.recordings or output.ends_step_on):
        return None
    if re.search(r"higher_order\.(cond|while_loop)", output.graph.source_code):
        raise Unportable("its CUDA graph has a branch or a loop")
    names = {id(value): name for name, value in output.scope.items()}
    graphs = []
    for recording in output.recordings:
        if recording.keywords is None:
            raise Unportable("it uses CUDA graphs with cudagraph_trees off")
        keywords = dict(recording.keywords)
        device, constants = torch.device("cuda", keywords.pop("device_index")), keywords.pop("constants")
        graphs.append(CudaGraph(list(recording.static), device, [names[id(each)] for each in constants], keywords))
    are_partitions = any(recording.is_partition for recording in output.recordings)
    ends_step_on = torch.device("cuda", output.ends_step_on[0]) if output.ends_step_on else None
    return CudaGraphs(graphs, are_partitions, ends_step_on, inductor_hooks.defaults_of_cuda_graphs())
