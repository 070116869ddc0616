"""Ranks trace only where they differ, and each gets its own numbers."""

import pytest

from tests.support.cases import assert_hit, assert_right, names_in

pytestmark = pytest.mark.distributed
RANKS = (0, 2, 3, 7)


@pytest.fixture(scope="module")
def runs(new_project):
    project = new_project()
    first = {rank: project.cases("sharing", RANK=rank) for rank in RANKS}
    return first, project.cases("sharing", RANK=7, RUN=2, new_machine=True)


@pytest.mark.parametrize("name", names_in("sharing"))
def test_only_ranks_that_differ_trace(runs, name):
    first, again = runs
    reports = {rank: first[rank][name] for rank in RANKS}
    for report in reports.values():
        assert_right(report)
        assert not report["stats"]["fallbacks"], report["log"]
    facts, logs = reports[0]["facts"], {rank: report["log"] for rank, report in reports.items()}
    assert [rank for rank, report in reports.items() if report["traced"]] == facts["traced_by"], logs
    if "compiled_by" in facts:
        assert [rank for rank, report in reports.items() if report["stats"]["graph_misses"]] == facts["compiled_by"]
    assert_hit(again[name])


def test_a_miss_says_what_was_asked_of_the_rank(runs):
    first, _ = runs
    assert "its rank in the played group of 2: 0 → 1" in first[3]["the_local_rank"]["log"][-1]
    assert "its shard of 7 rows in the played group of 4, 2 apart: 2 → 1" in first[7]["a_shorter_last_shard"]["log"][-1]


TRAINING = """
    import sys, torch, torch.distributed as dist, magicache
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from tests.support.inside import report

    world, rank = map(int, sys.argv[1:3])
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    mesh = init_device_mesh("cpu", (world // 2, 2))
    weight = distribute_tensor(torch.randn(8, 6), mesh, [Replicate(), Shard(0)], src_data_rank=None).requires_grad_()

    def layer(x):
        return torch.nn.functional.linear(x, weight).sin()

    def step(function, x):
        weight.grad, y = None, function(x)
        y.to_local().square().sum().backward()
        layouts = [(t.shape, t.stride(), t.placements, t.device_mesh.get_coordinate()) for t in (y, weight.grad)]
        return layouts, y.to_local(), weight.grad.to_local()

    compiled = magicache.compile(layer, backend=sys.argv[3], dynamic=True)
    for rows in (3 + rank % 2, 5):
        x = DTensor.from_local(torch.randn(rows, 6), mesh, [Shard(0), Replicate()])
        got, want = step(compiled, x), step(layer, x)
        assert got[0] == want[0] and all(map(torch.allclose, got[1:], want[1:], [1e-4] * 2, [1e-4] * 2)), (got, want)
    report(has_inductor="torch._inductor.compile_fx" in sys.modules or "torch._inductor.output_code" in sys.modules)
"""


def stored_bytes(project):
    return sum(path.stat().st_size for path in project.cache.rglob("*") if path.is_file())


def test_another_rank_loads_a_training_step_with_dynamic_sizes_without_inductor(project):
    project.forks = False  # the process that scripts are forked from may have imported it
    project.write("step.py", TRAINING)
    assert project.run("step.py", 8, 0, "inductor").report["has_inductor"]
    warm = project.run("step.py", 8, 5, "inductor", new_machine=True).report
    assert (warm["traced"], warm["stats"]["hits"], warm["has_inductor"]) == (0, 1, False)
    through_torch = project.run("step.py", 8, 6, "inductor", MAGICACHE_DIRECT_LOAD="off").report
    assert (through_torch["traced"], through_torch["stats"]["hits"], through_torch["has_inductor"]) == (0, 1, True)


def test_what_is_stored_does_not_grow_with_the_job(new_project):
    small, large = new_project(), new_project()
    for project, world in ((small, 8), (large, 8192)):
        project.write("step.py", TRAINING)
        assert project.run("step.py", world, 0, "aot_eager").report["traced"]
    assert stored_bytes(large) < 1.02 * stored_bytes(small)
