"""DTensors on rank 0 of 4, where a second run must load what the first has stored."""

import torch
import torch.distributed.config
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

from tests.cases.dtensors import GRID, mean_of, only_if, spread
from tests.support.inside import CHANGED, case, gradients


@case(backend="inductor")
def compile_on_one_rank(compile):
    """Its graph holds the mesh as a constant, and calls an operator that only a trace imports."""

    class Block(nn.Module):
        def forward(self, x):
            y = nn.functional.linear(x, self.weight).redistribute(placements=[Replicate(), Replicate()])
            return y.redistribute(placements=[Shard(0), Replicate()]).to_local()

    model = Block()
    model.weight = nn.Parameter(distribute_tensor(torch.randn(4, 4), GRID, [Replicate(), Shard(1)], src_data_rank=None))
    x = distribute_tensor(torch.randn(4, 4), GRID, [Replicate(), Shard(1)], src_data_rank=None)
    with torch.distributed.config.patch(compile_on_one_rank=True):
        return gradients(model, compile(model)(x))


@case
def other_sizes_of_a_dynamic_dim(compile):
    compiled, seen = compile(lambda t: (t.sin(), mean_of(t)), dynamic=True), []
    for rows in (14, 10, 9) if CHANGED else (6, 8, 7):
        t = spread(rows, 3).requires_grad_()
        sine, mean = compiled(t)
        (sine.to_local().sum() + mean).backward()
        seen += [sine, mean, t.grad.redistribute(placements=t.placements), tuple(sine.shape), tuple(t.grad.shape)]
    return seen


@case
def global_size_that_changes_between_calls(compile):
    compiled = compile(mean_of, dynamic=False)
    return [compiled(spread(rows)) for rows in ((5, 6) if CHANGED else (6, 5))]


@case
def plain_tensors_under_another_switch(compile):
    with only_if(CHANGED, loss_parallel()):
        return compile(lambda x: x.log_softmax(-1))(torch.randn(4))
