import pytest

from tests.support.cases import assert_hit, assert_right, assert_stored, names_in


@pytest.fixture(scope="module")
def runs(new_project):
    project = new_project()
    first, jit = project.cases("placements", RUN=1), project.cases("placements", RUN=2, MAGI_COMPILE_AOT=0)
    return first, jit, project.cases("placements", RUN=1, new_machine=True)


@pytest.mark.parametrize("name", names_in("placements"))
def test_another_layout_reuses_nothing_and_going_back_hits(runs, name):
    first, changed, back = (run[name] for run in runs)
    assert_stored(first)
    assert_right(changed)
    assert (changed["stats"]["graph_hits"], changed["stats"]["graph_misses"]) == (0, 1)
    assert any(first["facts"]["why"] in line.partition(" s: ")[2] for line in changed["log"]), changed["log"]
    assert_hit(back)


def test_spmd_types_count_as_placements_by_layout_and_not_by_name(project):
    pytest.importorskip("spmd_types")
    project.write(
        "typed.py",
        """
        import sys, torch, magicache, spmd_types as spmd
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore
        from tests.support.inside import report

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(sys.argv[2],))
        x = torch.randn(4)
        spmd.assert_type(x, {mesh.get_group(): getattr(spmd, sys.argv[1])})
        assert torch.equal(magicache.compile(lambda x: x * 2, backend="aot_eager")(x), x * 2)
        report()
        """,
    )
    runs = [project.run("typed.py", *arguments.split()).report["stats"] for arguments in ("R dp", "P dp", "R tp")]
    assert [(stats["hits"], stats["graph_misses"]) for stats in runs] == [(0, 1), (0, 1), (1, 0)]
