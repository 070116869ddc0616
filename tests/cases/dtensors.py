"""DTensors on rank 0 of 4. With CHANGED, something differs that Dynamo does not guard, so each case must miss."""

import contextlib
import types
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _random, _redistribute, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

from tests.distributed import played
from tests.support.inside import CHANGED, case

dist.init_process_group("played", store=dist.HashStore(), rank=0, world_size=4)
GRID = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
PAIR = GRID["model"]
ROWS = 5 if CHANGED else 6  # this rank has three of them either way
HANDLERS = DTensor._op_dispatcher._custom_op_handlers


def spread(*shape, placement=None):
    return distribute_tensor(torch.randn(shape), PAIR, [placement or Shard(0)], src_data_rank=None)


def mean_of(t):
    return t.to_local().sum() / t.shape[0]


def only_if(is_on, context):
    return context if is_on else contextlib.nullcontext()


def with_collectives(function, *arguments):
    played.issued.clear()
    return function(*arguments), str(played.issued)


# Global sizes and strides


@case(why="t: size[0] 6 → 5")
def global_size_of_an_argument(compile):
    return compile(mean_of)(spread(ROWS))


@case(why="size[0] 6 → 5")
def global_size_of_the_result(compile):
    return tuple(compile(lambda t: t * 2)(spread(ROWS)).shape)


@case(why="size[0] 6 → 5")
def global_size_of_a_parameter(compile):
    class Mean(nn.Module):
        def forward(self):
            return mean_of(self.weight)

    model = Mean()
    model.weight = nn.Parameter(spread(ROWS))
    compile(model)().backward()
    return model.weight.grad, tuple(model.weight.grad.shape)


@case(why="size[0] 6 → 5")
def global_size_in_a_closure(compile):
    holder = types.SimpleNamespace(tables=[spread(ROWS)])
    return compile(lambda: mean_of(holder.tables[0]))()


@case(why="stride[0] 4 → 8")
def global_stride(compile):
    t = DTensor.from_local(torch.randn(3, 4), PAIR, [Shard(0)], shape=(6, 4), stride=(8 if CHANGED else 4, 1))
    return compile(lambda t: t.to_local() * t.stride(0))(t)


@case(why="holding tensor")
def local_size_of_a_dtensor_with_a_fixed_address(compile):
    t = DTensor.from_local(torch.randn(4 if CHANGED else 3), PAIR, [Shard(0)], shape=(6,), stride=(1,))
    torch._dynamo.mark_static_address(t, guard=True)
    return compile(lambda t: t.to_local() / len(t.to_local()))(t)


# Switches


@case(why="DTensor's handler for aten._log_softmax.default")
def loss_parallel_turned_on(compile):
    with only_if(CHANGED, loss_parallel()):
        return compile(lambda t: t.log_softmax(-1).to_local())(spread(4, 6, placement=Shard(1)))


@case(why="DTensor's handler for aten._log_softmax.default")
def loss_parallel_turned_off(compile):
    logits = spread(4, 6, placement=Shard(1)).requires_grad_()
    labels = DTensor.from_local(torch.arange(4), PAIR, [Replicate()])
    with only_if(not CHANGED, loss_parallel()):
        compile(lambda x, y: F.cross_entropy(x, y))(logits, labels).backward()
    return logits.grad, str(logits.grad.placements)


def log_softmax_of_a_shard(x):
    return DTensor.from_local(x, PAIR, [Shard(1)]).log_softmax(-1).to_local()


@case(why="DTensor's handler for aten._log_softmax.default")
def switch_for_dtensors_that_the_frame_makes(compile):
    with only_if(CHANGED, loss_parallel()):
        return compile(log_softmax_of_a_shard)(torch.randn(4, 3))


@case(why="DTensor's handler for aten._log_softmax.default")
def switch_for_dtensors_in_code_that_is_not_traced(compile):
    @torch.compiler.allow_in_graph
    def hidden(x):
        return log_softmax_of_a_shard(x).sum()

    with only_if(CHANGED, loss_parallel()):
        return compile(lambda x: hidden(x) * 2)(torch.randn(4, 3))


GAIN = 3 if CHANGED else 2


@case(why="GAIN")
def what_a_handler_of_the_programs_reads(compile):
    with mock.patch.dict(HANDLERS, {torch.ops.aten.sin.default: lambda op, args, kwargs: args[0] * GAIN}):
        return compile(lambda t: t.sin())(spread(6))


@case(why="_allow_implicit_replication False → True")
def implicit_replication(compile):
    from torch.distributed.tensor.experimental import implicit_replication

    with only_if(CHANGED, implicit_replication()):
        return compile(lambda t: t * 2)(spread(6))


@case(why="rotate_method")
def rotate_method_of_context_parallelism(compile):
    from torch.distributed.tensor.experimental._attention import _cp_options, set_rotate_method

    with mock.patch.object(_cp_options, "rotate_method", _cp_options.rotate_method):
        set_rotate_method("alltoall" if CHANGED else "allgather")
        return compile(lambda t: t * 2)(spread(6))


@case(why="_use_distribute_region True → False")
def regions_of_the_rng_tracker(compile):
    tracker = object.__new__(_random.OffsetBasedRNGTracker)  # making one needs a GPU
    tracker.distribute_region_enabled = not CHANGED
    with mock.patch.object(_random, "_rng_tracker", tracker):
        return compile(lambda t: t * 2)(spread(6))


@case(why="mesh_stack")
def current_mesh(compile):
    with GRID["data" if CHANGED else "model"]:
        return compile(lambda x: DTensor.from_local(x) * 2)(torch.randn(4)).device_mesh.mesh_dim_names


@case(why="_FORCE_MIN_COST_REDISTRIBUTION_PLAN")
def flag_of_a_module(compile):
    with only_if(CHANGED, _redistribute.use_min_cost_redistribution_plan()):
        return with_collectives(compile(lambda t: t.full_tensor() * 2), spread(6))


@case(why="flattened to")
def flattened_mesh(compile):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    if CHANGED:
        mesh._flatten()
    t = DTensor.from_local(torch.randn(4), mesh, [Partial(), Partial()])
    return with_collectives(compile(lambda t: t.full_tensor() * 2), t)
