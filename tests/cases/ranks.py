"""Frames on a fake process group. With CHANGED it is another rank of a larger job, whose groups have other names."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.inside import CHANGED, case

dist.init_process_group("fake", store=FakeStore(), rank=1 if CHANGED else 0, world_size=4 if CHANGED else 2)
PAIR = dist.new_group([0, 1])


def run(compile, function):
    return compile(function)(torch.randn(4))


@case(shared=True)
def no_use_of_ranks(compile):
    return run(compile, lambda x: x.sin())


@case(shared=True)
def asks_only_whether_there_are_ranks(compile):
    return run(compile, lambda x: x + (dist.is_available() and dist.is_initialized()))


@case
def rank(compile):
    return run(compile, lambda x: x + dist.get_rank())


@case
def world_size(compile):
    return run(compile, lambda x: x / torch.distributed.get_world_size())


@case
def rank_in_a_group(compile):
    return run(compile, lambda x: x + PAIR.rank())


@case
def size_of_the_default_group(compile):
    return run(compile, lambda x: x + dist.group.WORLD.size())


@case
def collective_on_the_default_group(compile):
    return run(compile, lambda x: collectives.all_gather_tensor(x, 0, dist.group.WORLD).shape[0] * x)


@case
def rank_in_code_that_is_not_traced(compile):
    @torch.compiler.allow_in_graph
    def shifted(x):
        return x + dist.get_rank()

    return run(compile, lambda x: shifted(x) * 2)


@case
def rank_in_a_constant_result(compile):
    @torch.compiler.assume_constant_result
    def own():
        from torch.distributed import get_rank

        return get_rank()

    return run(compile, lambda x: x + own())


@case
def rank_in_a_backward(compile):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / dist.get_world_size()

    x = torch.randn(4, requires_grad=True)
    return torch.autograd.grad(compile(lambda x: Scaled.apply(x).sum())(x), x)
