"""What runs around a loaded graph does what torch's own wrappers do, in the release of torch that is installed."""

import pytest

from tests.replay import programs
from tests.support.cases import assert_graph_hit, assert_hit, assert_right


@pytest.fixture(scope="module")
def runs(new_project):
    """Under torch.compile with the inputs of the warm run, then cold, then warm."""
    project = new_project()
    runs = [project.run(programs.__file__, tool, RUN=run) for tool, run in (("torch", 2), ("ours", 1), ("ours", 2))]
    return [{report["name"]: report for report in run.reports} for run in runs]


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_a_program_sees_what_it_sees_under_torch_compile(runs, name):
    plain, cold, warm = (run[name] for run in runs)
    assert plain["traced"] and plain["seen"] != "raised"
    assert warm["seen"] == plain["seen"]
    if (expected := programs.PROGRAMS[name].warm) == "compile":
        assert_right(warm)
    else:
        assert cold["seen"] == plain["seen"]
        (assert_hit if expected == "hit" else assert_graph_hit)(warm)


def test_the_hits_load_directly(runs):
    assert runs[2]["views_of_a_written_slice"]["imported"] == []
