"""`magicache run --world-size` builds on one machine all that the ranks of a real job need."""

import re
import sys

import pytest

from tests.support.project import FORKED

pytestmark = pytest.mark.distributed
# Two stages of two ranks. The second stage has a sharded vocabulary, so only there do the two ranks differ.
JOB = """
    import os, time, torch, torch.distributed as dist, torch.nn.functional as F
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor
    from tests.support.inside import report

    dist.init_process_group("gloo")
    assert dist.get_backend() == dist.group.WORLD.name() == "gloo" and dist.get_backend_config() == "cpu:gloo,cuda:gloo"
    assert int(os.environ["LOCAL_RANK"]) < int(os.environ["LOCAL_WORLD_SIZE"])
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "tensor"))
    is_built_ahead = "AHEAD" in os.environ

    class Stage(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            table = torch.randn(8, 4, device="meta" if is_built_ahead else "cpu")
            self.table = nn.Parameter(distribute_tensor(table, mesh["tensor"], [Shard(0)], src_data_rank=None))
            self.is_last = mesh.get_local_rank("stage") == 1

        def forward(self, ids):
            return (F.embedding(ids, self.table) if self.is_last else self.table.sin()).full_tensor() + 0

    model, ids = Stage(), DTensor.from_local(torch.tensor([0, 7, 3]), mesh["tensor"])
    with torch.no_grad():
        got = torch.compile(model, backend="aot_eager")(ids)
        assert is_built_ahead or torch.allclose(got, model(ids))
    nn.parallel.DistributedDataParallel(nn.Linear(2, 2))(torch.ones(2)).sum().backward()
    report(rank=dist.get_rank())
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.2)  # as in examples/train.py
"""
BUILD = ("-m", "magicache", "run", "--without-weights", "cpu", "--world-size", "4", "--", sys.executable)
ON_TWO_NODES = ("-m", "torch.distributed.run", "--nnodes", "2", "--nproc-per-node", "2", "--master-addr", "127.0.0.1")


def test_a_job_traces_nothing_after_a_build_with_meta_weights(project):
    project.write("job.py", JOB)
    build = project.run(*BUILD, *ON_TWO_NODES, FORKED, "--run-path", "job.py", AHEAD=1)
    assert re.findall(r"serves (.*)", build.stderr) == ["ranks 0, 1", "rank 2", "rank 3"], build.stderr
    assert sum(bool(report["traced"]) for report in build.reports) == 3

    project.write("installed.py", "import magicache; magicache.install(); exec(open('job.py').read())")
    job = project.torchrun(4, "installed.py", MAGICACHE_ON_MISS="strict", new_machine=True)
    assert [(report["traced"], report["stats"]["hits"]) for report in job.reports] == [(0, 1)] * 4


def test_a_rank_that_fails_ends_the_build_with_its_code(project):
    script = "import os, sys, torch.distributed as d; d.init_process_group('nccl'); sys.exit(3 * d.get_rank())"
    project.write("job.py", script)
    build = project.run(*BUILD, *ON_TWO_NODES, "job.py", check=False)
    assert build.returncode == 3
    assert "the command failed as rank 1, so the build is not complete" in build.stderr
