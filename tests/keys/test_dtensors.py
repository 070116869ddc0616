import shutil

import pytest

from tests.support.cases import assert_hit, assert_right, assert_stored, names_in


@pytest.fixture(scope="module")
def runs(new_project):
    project, copy = new_project(), new_project()
    first = project.cases("dtensors", RUN=1)
    shutil.copytree(project.cache, copy.cache)
    jit = copy.cases("dtensors", RUN=2, MAGI_COMPILE_AOT=0)
    return first, project.cases("dtensors", RUN=2), jit, project.cases("dtensors", RUN=1, new_machine=True)


@pytest.mark.parametrize("name", names_in("dtensors"))
def test_a_change_that_dynamo_does_not_guard_loads_neither_frame_nor_graph_and_going_back_hits(runs, name):
    first, changed, jit, back = (run[name] for run in runs)
    assert_stored(first)
    for report in (changed, jit):
        assert_right(report)
        assert [report["stats"][counter] for counter in ("hits", "graph_hits", "graph_misses")] == [0, 0, 1]
    assert any(first["facts"]["why"] in line for line in changed["log"]), changed["log"]
    assert_hit(back)


@pytest.fixture(scope="module")
def same_runs(new_project):
    project, names = new_project(), names_in("same_dtensors")
    return [project.cases("same_dtensors", *names, RUN=run, new_machine=run == 2) for run in (1, 2)]


@pytest.mark.parametrize("name", names_in("same_dtensors"))
def test_a_new_process_hits(same_runs, name):
    first, second = (run[name] for run in same_runs)
    assert_stored(first)
    assert_hit(second)
