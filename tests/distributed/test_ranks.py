"""Ranks that differ in what they find in the store still meet in every collective, with the right numbers."""

import shutil
from pathlib import Path

import pytest

JOB = Path(__file__).with_name("job.py")
BLOCKS = JOB.with_name("blocks.py")
pytestmark = pytest.mark.distributed


def job(project, *sizes, ranks=2, **settings):
    """What each rank did: `hit` (traced nothing), `traced` (reused its graphs) or `compiled`."""
    reports = sorted(project.torchrun(ranks, JOB, *sizes, **settings).reports, key=lambda report: report["rank"])
    return ["compiled" if r["stats"]["graph_misses"] else "traced" if r["traced"] else "hit" for r in reports]


@pytest.fixture(scope="module")
def first_job(new_project):
    project = new_project()
    assert job(project, 2, 3, 4) == ["compiled", "compiled"]
    return project.cache


@pytest.fixture
def warm(project, first_job):
    shutil.copytree(first_job, project.cache)
    return project


def test_one_rank_cold_and_one_warm_with_varying_shapes(warm):
    assert job(warm, 2, 5, 3, JOB_COLD=0, new_machine=True) == ["compiled", "hit"]


def test_one_rank_on_jit(warm):
    assert job(warm, 2, 3, JOB_JIT=1) == ["hit", "traced"]


def test_a_model_that_only_rank_0_calls(warm):
    assert job(warm, JOB_ALONE=0) == ["compiled", "hit"]
    assert job(warm, JOB_ALONE=0) == ["hit", "hit"]


def test_one_ranks_entries_are_damaged(warm):
    damaged = [path for path in warm.cache.glob("v1/variants/*/*") if b'"1 of 2"' in path.read_bytes()]
    assert damaged
    for path in damaged:
        path.write_bytes(path.read_bytes()[:-9])
    assert job(warm) == ["hit", "traced"]
    assert job(warm) == ["hit", "hit"]


def test_a_rank_is_killed_while_it_compiles(project):
    assert project.torchrun(2, JOB, JOB_KILL=1, check=False).returncode != 0
    assert job(project)[1] == "compiled"
    assert job(project) == ["hit", "hit"]


def test_a_restart_at_another_world_size(warm):
    assert job(warm, ranks=4) == ["compiled"] * 4
    assert job(warm, ranks=4, new_machine=True) == ["hit"] * 4
    assert job(warm) == ["hit", "hit"]


@pytest.mark.parametrize("aot", [1, 0])
def test_groups_made_in_another_order_never_reach_the_wrong_group(warm, aot):
    assert set(job(warm, JOB_ORDER=1, MAGI_COMPILE_AOT=aot)) == {"hit" if aot else "traced"}


def test_a_block_is_traced_by_one_rank_and_serves_any_world_size(project):
    """The first block's input needs no gradient, so there are two distinct ones."""
    cold = project.torchrun(4, BLOCKS).reports
    assert [sum(report["stats"][name] for report in cold) for name in ("misses", "hits")] == [2, 6]
    assert [(report["traced"], report["stats"]["hits"]) for report in project.torchrun(2, BLOCKS).reports] == [
        (0, 2)
    ] * 2


def test_one_process_on_a_fake_group_builds_the_blocks_ahead(project):
    assert project.run(BLOCKS, "ahead").report["stats"]["misses"] == 2
    assert [report["traced"] for report in project.torchrun(2, BLOCKS, MAGICACHE_ON_MISS="strict").reports] == [0, 0]


@pytest.mark.parametrize("aot", [1, 0])
def test_ranks_that_share_torchs_cache_folder_get_their_own_code(project, aot):
    settings = {"JOB_BACKEND": "inductor", "MAGI_COMPILE_AOT": aot}
    assert job(project, **settings) == ["compiled"] * 2
    assert job(project, MAGICACHE_MODE="refresh", **settings) == ["compiled"] * 2
    assert job(project, new_machine=True, JOB_ORDER=aot or "", **settings) == ["hit" if aot else "traced"] * 2


def test_compile_time_collectives_bypass_the_store_and_say_so(warm):
    for cold in ({}, {"JOB_COLD": 0}):
        run = warm.torchrun(2, JOB, JOB_TOGETHER=1, **cold)
        assert [(r["stats"]["hits"], r["stats"]["graph_hits"], r["stats"]["fallbacks"]) for r in run.reports] == [
            (0, 0, 1)
        ] * 2
        assert run.stderr.count("_sync_decision_cross_ranks makes the ranks compile together") == 2
