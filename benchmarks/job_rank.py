"""One rank of a job whose weights are DTensors: job_rank.py TOOL BLOCKS [WORLD_SIZE RANK].

With a world size and a rank it runs alone on a fake process group, and otherwise on gloo under torchrun. The tool
`later` times later steps of both compilers in one process.
"""

import collections
import functools
import json
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

WIDTH, TOKENS, ROUNDS = 128, 32, 100


class Block(nn.Module):
    """A feed-forward block with tensor parallelism, which is replicated over the first dim of the mesh."""

    def __init__(self, mesh):
        super().__init__()

        def spread(tensor, placement):
            return nn.Parameter(distribute_tensor(tensor, mesh, [Replicate(), placement], src_data_rank=None))

        self.gain = spread(torch.ones(WIDTH), Replicate())
        self.up = spread(torch.randn(2 * WIDTH, WIDTH) / WIDTH, Shard(0))
        self.down = spread(torch.randn(WIDTH, 2 * WIDTH) / WIDTH, Shard(1))

    def forward(self, x):
        hidden = nn.functional.linear(x * self.gain, self.up).relu()
        return x + nn.functional.linear(hidden, self.down).redistribute(placements=x.placements)


def stepper(tool, blocks, mesh):
    """Return a function that compiles the model if it has to, and runs one step."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(mesh) for _ in range(blocks)))
    x = DTensor.from_local(torch.randn(TOKENS, WIDTH), mesh, (Shard(0), Replicate()))

    @functools.cache
    def compiled():
        if tool == "magicache":
            import magicache

            return magicache.compile(model, aot=True)
        return torch.compile(model) if tool == "torch_compile" else model

    def step():
        model.zero_grad()
        loss = compiled()(x).to_local().square().mean()
        loss.backward()
        return loss.item()

    return step


def count_requests():
    """Return a counter that is kept of the requests to a remote folder, and to the store by which the ranks met."""
    from magicache.runtime.counters import Counters
    from magicache.store.remote.shared_folder import FolderBackend

    counts = collections.Counter(remote=0, store=0)

    def counted(method, name):
        return lambda *args, **kwargs: counts.update([name]) or method(*args, **kwargs)

    for name in ("get", "put", "has_blob", "delete", "ids", "list_all", "swap"):
        setattr(FolderBackend, name, counted(getattr(FolderBackend, name), "remote"))
    Counters.add = counted(Counters.add, "store")
    return counts


def main(tool, blocks, world_size=None, rank=None):
    if world_size:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=int(rank), world_size=int(world_size))
    else:
        dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
    if tool == "later":
        from benchmarks.timing import interleaved

        steps = {each: stepper(each, int(blocks), mesh) for each in ("magicache", "torch_compile", "eager")}
        facts = {"samples": interleaved(steps, ROUNDS)}
    else:
        requests = count_requests() if tool == "requests" else {}
        step = stepper("magicache" if requests else tool, int(blocks), mesh)
        dist.barrier()
        began = time.perf_counter()
        facts = {"loss": step(), "seconds": time.perf_counter() - began, "requests": requests}
        facts["traced"] = sys.modules["torch._dynamo.utils"].counters["stats"]["unique_graphs"]
    dist.barrier()
    time.sleep(0.2)  # as in examples/train.py
    sys.stdout.write(f"\nREPORT {json.dumps(facts)}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
