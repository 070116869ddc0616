"""Frames on a mesh of 4 by 2 ranks, one of which RANK names. `traced_by` has those of ranks 0, 2, 3 and 7 that differ.

Their coordinates are (0, 0), (1, 0), (1, 1) and (3, 1). They run in that order, with one store.
"""

import os

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.distributed import played  # noqa: F401
from tests.support.inside import case, gradients

dist.init_process_group("played", store=dist.HashStore(), rank=int(os.environ["RANK"]), world_size=8)
MESH = init_device_mesh("cpu", (4, 2), mesh_dim_names=("data", "tensor"))
BACKWARDS = DeviceMesh("cpu", torch.arange(8).flip(0))
BY_DATA, BY_TENSOR, EACH = [0, 2, 7], [0, 3], [0, 2, 3, 7]


def spread(rows, *placements, mesh=MESH):
    return distribute_tensor(torch.randn(rows, 4), mesh, placements, src_data_rank=None)


def plus(compile, number):
    return compile(lambda x: x + number())(torch.randn(4))


class Gathered(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.weight = nn.Parameter(spread(rows, Shard(0), Replicate()))

    def forward(self, x):
        whole = self.weight.redistribute(placements=[Replicate()] * 2).to_local(grad_placements=[Partial()] * 2)
        return F.linear(x, whole).tanh()


@case(traced_by=[0], backend="inductor")
def even_shards(compile):
    model = Gathered(8)
    return gradients(model, compile(model)(torch.randn(2, 4)))


@case(traced_by=[0, 7])
def a_shorter_last_shard(compile):
    model = Gathered(7)
    return gradients(model, compile(model)(torch.randn(2, 4)))


@case(traced_by=[0, 7])
def a_shorter_shard_that_is_no_input(compile):
    def scattered(x):
        return DTensor.from_local(x, MESH["data"], [Partial()]).redistribute(placements=[Shard(0)])

    return compile(scattered)(torch.randn(7, 4))


@case(traced_by=[0, 7])
def a_shorter_shard_that_dtensor_has_cached(compile):
    t = spread(8, Shard(0), Replicate())
    t.new_zeros(7, 4), spread(7, Shard(0), Replicate())[None].expand(2, 7, 4)
    uneven = DTensor.from_local(torch.randn(2, 4), MESH, t.placements, shape=(7, 4), stride=(4, 1))
    return compile(lambda t: t.new_ones(7, 4).to_local())(uneven)


@case(traced_by=[0])
def tensor_parallel_layers_whose_names_are_those_of_groups(compile):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(8)))
    for number, layer in enumerate(model):
        parallelize_module(layer, MESH["tensor"], (ColwiseParallel, RowwiseParallel)[number % 2](), src_data_rank=None)
    return gradients(model, compile(model)(torch.randn(2, 4)))


@case(traced_by=[0])
def a_dtensor_that_is_made_inside_and_returned(compile):
    result = compile(lambda x: DTensor.from_local(x, MESH["data"], [Shard(0)]) * 2)(torch.randn(2, 4))
    return result, result.device_mesh.get_coordinate(), result.full_tensor()


@case(traced_by=[0])
def collectives_on_a_mesh_a_dim_and_a_group(compile):
    layers, group = nn.ModuleList(nn.Linear(4, 4) for _ in range(8)), MESH.get_group("data")

    def summed(x):
        for layer in layers:
            x = layer(x)
        over = (MESH["tensor"], (MESH, 0), MESH.get_group("tensor"), group)
        return [collectives.all_reduce(x.detach(), "sum", each) + 0 for each in over]

    return compile(summed)(torch.randn(4))


@case(traced_by=[0])
def a_collective_on_flattened_dims(compile):
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("a", "b", "c"))
    mesh["b", "c"]._flatten()
    t = DTensor.from_local(torch.randn(4), mesh, [Replicate(), Partial(), Partial()])
    return compile(lambda t: t.full_tensor() + 0)(t)


@case(traced_by=[0])
def the_world_size(compile):
    return plus(compile, lambda: dist.get_world_size() + MESH.size(0))


@case(traced_by=BY_TENSOR)
def an_offset_in_the_vocabulary(compile):
    table, ids = spread(8, Replicate(), Shard(0)), DTensor.from_local(torch.tensor([0, 7, 3]), MESH)
    return compile(lambda: F.embedding(ids, table).full_tensor() + 0)()


@case(traced_by=BY_DATA)
def a_chunk_of_a_replicated_tensor(compile):
    return compile(lambda t: t.redistribute(placements=[Shard(0), Replicate()]))(spread(8, Replicate(), Replicate()))


@case(traced_by=BY_TENSOR)
def the_local_rank(compile):
    return plus(compile, lambda: MESH.get_local_rank("tensor"))


@case(traced_by=BY_DATA)
def the_rank_in_a_group(compile):
    group = MESH.get_group("data")
    return plus(compile, lambda: dist.get_rank(group) + group.rank())


@case(traced_by=EACH)
def the_rank(compile):
    return plus(compile, dist.get_rank)


@case(traced_by=EACH)
def the_coordinate(compile):
    return plus(compile, lambda: MESH.get_coordinate()[0])


@case(traced_by=EACH)
def the_members_of_a_group(compile):
    group = MESH.get_group("tensor")
    return plus(compile, lambda: dist.get_process_group_ranks(group)[0])


@case(traced_by=EACH)
def the_ranks_of_a_mesh_in_code_that_is_not_traced(compile):
    shifted = torch.compiler.allow_in_graph(lambda t: t.to_local() + t.device_mesh.get_local_rank())
    return compile(lambda t: shifted(t) * 2)(spread(8, Replicate(), mesh=MESH["tensor"]))


@case(traced_by=EACH)
def a_coordinate_that_is_not_the_rank_in_the_group(compile):
    return compile(lambda t: t.redistribute(placements=[Shard(0)]))(spread(8, Replicate(), mesh=BACKWARDS))


@case(traced_by=[0, 2, 3])
def a_group_that_is_named_by_a_string(compile):
    name = MESH.get_group("data").group_name if dist.get_rank() else MESH.get_group("tensor").group_name
    return compile(lambda x: collectives.all_reduce(x, "sum", name) + 0)(torch.randn(4))


@case(traced_by=EACH, compiled_by=[0], backend="inductor")
def ranks_that_trace_apart_and_agree_in_aten(compile):
    def relu(t):
        return t.relu() if dist.get_rank() else F.relu(t)

    return compile(relu)(spread(8, Shard(0), Replicate()))
