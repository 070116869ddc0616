"""DTensors and SPMD types on one rank, where every layout gives the same numbers. Each change must be a miss."""

from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding
from torch.distributed.tensor.placement_types import _StridedShard

from tests.support.inside import CHANGED, case, gradients

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
LINE = init_device_mesh("cpu", (1,), mesh_dim_names=("data",))
RENAMED = init_device_mesh("cpu", (1,), mesh_dim_names=("model",))
GRID = init_device_mesh("cpu", (1, 1))


def spread(*placements, mesh=LINE):
    return DTensor.from_local(torch.randn(4, 4), mesh, placements)


def doubled(compile, before, after):
    return compile(lambda t: t.to_local() * 2)(after if CHANGED else before)


class Sharded(nn.Module):
    def __init__(self, weight, scale):
        super().__init__()
        self.w = nn.Parameter(spread(weight))
        self.register_buffer("scale", spread(scale))

    def forward(self, x):
        weight = self.w.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        return x @ weight * self.scale.full_tensor()


@case(why="w: placements Shard(0) → Replicate()", backend="inductor")
def parameter_from_sharded_to_replicated(compile):
    model = compile(Sharded(Replicate() if CHANGED else Shard(0), Replicate()))
    return gradients(model, model(torch.randn(4, 4)))


@case(why="scale: placements Replicate() → Shard(1)")
def buffer(compile):
    model = compile(Sharded(Shard(0), Shard(1) if CHANGED else Replicate()))
    return gradients(model, model(torch.randn(4, 4)))


@case(why="Shard(0) → Shard(1)")
def shard_dim(compile):
    return doubled(compile, spread(Shard(0)), spread(Shard(1)))


@case(why="StridedShard")
def strided_shard(compile):
    return doubled(compile, spread(Shard(0)), spread(_StridedShard(0, split_factor=2)))


@case(why="Partial(sum) → Partial(max)")
def reduce_op(compile):
    return doubled(compile, spread(Partial("sum")), spread(Partial("max")))


@case(why="'model'")
def mesh_dim_name(compile):
    return doubled(compile, spread(Shard(0)), spread(Shard(0), mesh=RENAMED))


@case(why="mesh [1, 1]")
def mesh_shape(compile):
    return doubled(compile, spread(Shard(0)), spread(Shard(0), Replicate(), mesh=GRID))


@case(why="size[0] 4 → 3")
def uneven_shard(compile):
    uneven = DTensor.from_local(torch.randn(3, 4), LINE, [Shard(0)], shape=(3, 4), stride=(4, 1))
    return doubled(compile, spread(Shard(0)), uneven)


@case(why="holder.table")
def dtensor_that_is_no_argument(compile):
    table = spread(Replicate() if CHANGED else Shard(0))
    holder = type("Holder", (), {})()
    holder.table = table
    return compile(lambda x: x + holder.table.full_tensor())(torch.randn(4))


@case(why="annotations")
def label_around_the_call(compile):
    with torch.fx.traceback.annotate({"EP": "combine" if CHANGED else "dispatch"}):
        return doubled(compile, *[spread(Shard(0))] * 2)


LABEL = "combine" if CHANGED else "dispatch"


@case(why="'dispatch' → 'combine'")
def label_in_the_model(compile):
    def labelled(x):
        with torch.fx.traceback.annotate({"EP": LABEL}):
            return x.sin()

    return compile(labelled)(torch.randn(3, requires_grad=True))


@case(why="DTensor's rule for aten.sin.default")
def sharding_rule(compile):
    wanted = Replicate() if CHANGED else Shard(0)
    propagator = DTensor._op_dispatcher.sharding_propagator
    with mock.patch.dict(propagator.op_strategy_funcs), mock.patch.dict(propagator.op_single_dim_strategy_funcs):
        register_sharding(torch.ops.aten.sin.default)(lambda t: [([wanted], [wanted])])
        yield compile(lambda t: t.sin().full_tensor())(spread(Shard(0)))
