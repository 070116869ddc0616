import pytest

from tests.support.cases import assert_hit, assert_right, assert_stored, names_in


@pytest.fixture(scope="module")
def runs(new_project):
    project = new_project()
    return [project.cases("ranks", RUN=run) for run in (1, 2, 1)]


@pytest.mark.parametrize("name", names_in("ranks"))
def test_another_rank_loads_only_frames_that_do_not_depend_on_it(runs, name):
    first, other, back = (run[name] for run in runs)
    assert_stored(first)
    assert_hit(back)
    assert_right(other)
    assert bool(other["traced"]) != first["facts"].get("shared", False), other["log"]
