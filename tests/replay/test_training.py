import pytest

from tests.support.cases import assert_hit, assert_stored, names_in


@pytest.fixture(scope="module", params=["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def runs(request, new_project):
    project = new_project()
    cold = project.cases("training", RUN=1, BACKEND=request.param)
    return cold, project.cases("training", RUN=2, BACKEND=request.param, new_machine=True)


@pytest.mark.parametrize("name", names_in("training"))
def test_twenty_warm_steps_give_the_bits_of_the_cold_run(runs, name):
    cold, warm = (run[name] for run in runs)
    assert_stored(cold)
    assert_hit(warm)
    assert len(cold["numbers"]) >= 40
    assert warm["numbers"] == cold["numbers"]
