"""Cut a graph at DDP's gradient buckets, so that all-reduces overlap the backward.

Dynamo would cut it before we see it. We have it cut here instead, and so store the pieces as one graph.
"""

from collections.abc import Callable
from typing import Any

from torch import fx

from magicache.capture.graph.lowering import Lowered
from magicache.state import distributed
from magicache.torch_compat.compiler import dynamo


def bucket_bytes() -> int | None:
    """Return the size of the DDP buckets at which Dynamo would cut this graph, or None if it would not."""
    return distributed.ddp_bucket_bytes() if dynamo.get_optimize_ddp_mode() == "ddp_optimizer" else None


def lower_in_buckets(
    size: int, lower: Callable[[fx.GraphModule, list[Any]], Lowered], module: fx.GraphModule, inputs: list[Any]
) -> Lowered:
    """Cut a graph at buckets of `size` bytes with Dynamo's DDPOptimizer, and lower each piece."""
    pieces: dict[int, Lowered] = {}

    def lower_piece(piece: fx.GraphModule, piece_inputs: list[Any]) -> Any:
        lowered = lower(piece, piece_inputs)
        pieces[id(lowered.run)] = lowered
        return lowered.run

    joined = dynamo.DDPOptimizer(bucket_bytes_cap=size, backend_compile_fn=lower_piece).compile_fn(module, inputs)
    if id(joined) in pieces:
        return pieces[id(joined)]
    dynamo.recompile(joined)
    whole = Lowered(module=joined, run=joined.forward)
    for name, child in joined.named_children():
        if hasattr(child, "unwrap_singleton_tuple"):
            piece = pieces[id(child.submod)]
            whole.pieces[name] = (piece, child.unwrap_singleton_tuple)
            whole.cpp_kernels |= piece.cpp_kernels
            whole.packed |= piece.packed
            whole.forward += piece.forward
            whole.backward = piece.backward + whole.backward
    return whole
