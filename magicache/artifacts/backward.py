"""The backward of a graph in ATen ops, which only compiled autograd needs.

Note [Compiled autograd]
A program may turn compiled autograd on after the forward has run, when it is too late to compile the frame anew:

    loss = model(x)                          # a hit
    with compiled_autograd._enable(compiler):
        loss.backward()                      # Dynamo traces the whole backward pass, and cannot trace a kernel

So each backward is also stored as a graph, which is unpickled only then. Where that graph cannot be stored, as with a
Triton kernel of the program's, backward passes run without compiled autograd, and one warning says so.
"""

from __future__ import annotations

import torch
from torch import fx

from magicache.artifacts import unpickling
from magicache.record import Record


class BackwardGraph(Record):
    pickled: bytes

    def deserialize(self) -> fx.GraphModule:
        """Return the graph. torch calls this too, for a graph that runs on its own runtime."""
        module: fx.GraphModule = unpickling.loads(self.pickled)
        # Inductor may have saved a tensor with other strides than the graph was traced with.
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default
        module.recompile()
        return module
