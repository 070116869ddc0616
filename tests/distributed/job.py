"""A short job on gloo ranks that checks every step against eager. Variables that start with JOB_ disturb it."""

import datetime
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import magicache
from tests.support.inside import report

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def asked(name):
    """Whether JOB_<name> names this rank."""
    return os.environ.get(f"JOB_{name}") == str(RANK)


class Model(nn.Module):
    """Bakes its rank into the graph in each way that Dynamo does not guard, and has uneven shards."""

    def __init__(self, mesh, group):
        super().__init__()
        self.mesh, self.group = mesh, group
        self.table = distribute_tensor(torch.randn(8, 3), mesh, [Shard(0)])
        self.ids = distribute_tensor(torch.tensor([0, 7, 3]), mesh, [Replicate()])
        self.weight = nn.Parameter(distribute_tensor(torch.randn(3, 3), mesh, [Shard(0)]))

    def forward(self, x):
        rows = F.embedding(self.ids, self.table).redistribute(placements=[Replicate()]).to_local()
        weight = self.weight.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        shift = collectives.all_reduce(x.sum(0), "sum", self.group)
        return ((x @ weight @ rows).tanh() + shift) * (dist.get_rank() + 1) + self.mesh.get_local_rank()


def pairs():
    """Neighbours, and a group of one for each rank; JOB_ORDER makes them the other way round."""
    makers = [
        lambda: [dist.new_group([first, first + 1]) for first in range(0, WORLD, 2)][RANK // 2],
        lambda: [dist.new_group([rank]) for rank in range(WORLD)][RANK],
    ]
    groups = {index: makers[index]() for index in ((1, 0) if os.environ.get("JOB_ORDER") else (0, 1))}
    return groups[0]


def compile_together():
    """Torch's Python dispatcher, which is on during a compile, can deadlock two gloo collectives in a row."""
    from torch._dispatch.python import no_python_dispatcher
    from torch._functorch import config, partitioners

    agree = partitioners._sync_decision_cross_ranks

    def agree_safely(*arguments):
        with no_python_dispatcher():
            return agree(*arguments)

    config._sync_decision_cross_ranks, partitioners._sync_decision_cross_ranks = True, agree_safely


def step(call, model, x):
    model.zero_grad()
    output = call(x)
    output.square().sum().backward()
    return output.detach(), model.weight.grad.full_tensor()


def main():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    if asked("COLD"):
        os.environ["MAGICACHE_DIR"] += "-empty"
    if os.environ.get("JOB_TOGETHER"):
        compile_together()
    if asked("KILL"):  # dies with the lock held, half way through its compile
        from torch._functorch import aot_autograd

        aot_autograd.create_aot_state = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)
    backend = os.environ.get("JOB_BACKEND", "aot_eager")
    torch.manual_seed(0)
    model = Model(init_device_mesh("cpu", (WORLD,)), pairs())
    compiled = magicache.compile(model.forward, backend=backend, aot=False if asked("JIT") else None)
    torch.manual_seed(RANK)
    for rows in map(int, sys.argv[1:] or [2]):
        x = torch.randn(rows, 3)
        for got, want in zip(step(compiled, model, x), step(model, model, x), strict=True):
            assert torch.allclose(got, want, atol=1e-4, rtol=1e-4), (got, want)
        if asked("ALONE"):
            assert torch.allclose(magicache.compile(torch.sin, backend=backend)(x), x.sin())
    report(rank=RANK)
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.2)  # as in examples/train.py


if __name__ == "__main__":
    main()
