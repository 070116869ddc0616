"""FSDP2 over compiled blocks, as torchtitan wraps them. With `ahead`, one process stands for a whole job."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import magicache
from tests.support.inside import report


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


if sys.argv[1:] == ["ahead"]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
else:
    dist.init_process_group("gloo")
magicache.install()
torch.manual_seed(0)
model, x = nn.Sequential(*(checkpoint_wrapper(Block(8, 8)) for _ in range(3))), torch.randn(2, 8)
want, mesh = model(x), init_device_mesh("cpu", (dist.get_world_size(),))
for block in model:
    block.compile(backend="aot_eager", fullgraph=True)
    fully_shard(block, mesh=mesh)
got = fully_shard(model, mesh=mesh)(x)
got.sum().backward()
assert sys.argv[1:] or torch.allclose(got, want, atol=1e-5)
report(rank=dist.get_rank())
dist.barrier()
dist.destroy_process_group()
time.sleep(0.2)  # as in examples/train.py
