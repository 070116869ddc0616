"""Whatever changed between two processes, the second is right, and says why it did not reuse the first's work."""

import pytest

from tests.support.cases import assert_graph_hit, assert_hit, assert_right, assert_stored, names_in

CHANGES = names_in("changed") + names_in("missing") + names_in("resolution") + names_in("reads") + names_in("untraced")


def changes(project, **settings):
    return project.cases("changed", **settings) | project.cases("missing,resolution,reads,untraced", **settings)


@pytest.fixture(scope="module")
def aot(new_project):
    project = new_project()
    return [changes(project, RUN=run) for run in (1, 2, 1)]


@pytest.fixture(scope="module")
def jit(new_project):
    project = new_project()
    return [project.cases("changed,untraced", RUN=run, MAGI_COMPILE_AOT=0) for run in (1, 2, 1)]


@pytest.fixture(scope="module")
def passes(new_project):
    """torch's own cache folder stays the same throughout, with whatever the earlier runs left in it."""
    project = new_project()
    first = project.cases("passes", RUN=1)
    changed = project.cases("passes", RUN=2, MAGI_COMPILE_AOT=0)
    return first, changed, project.cases("passes", RUN=1, new_machine=True, MAGICACHE_ON_MISS="error")


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed_and_named_and_going_back_hits(aot, name):
    first, changed, back = (run[name] for run in aot)
    assert_right(changed)
    assert changed["traced"] or changed["stats"]["misses"]  # a frame may have no graph
    if fallback := first["facts"].get("fallback"):
        assert_right(back)
        assert [fallback in line for line in first["log"] if "at each start" in line] == [True]
        assert first["stats"]["fallbacks"] >= 1
    else:
        assert_stored(first)
        assert any(first["facts"]["why"] in line.partition(" s: ")[2] for line in changed["log"]), changed["log"]
        assert changed["stats"]["graph_misses"] or not first["facts"].get("new_graph")
        assert_hit(back)


@pytest.mark.slow
@pytest.mark.parametrize("name", names_in("changed") + names_in("untraced"))
def test_jit_serves_no_stale_graph(jit, name):
    """The hits of the third run show that the second one had the first one's graph at hand."""
    first, changed, back = (run[name] for run in jit)
    for report in (first, changed, back):
        assert_right(report)
    assert changed["stats"]["graph_misses"] or not first["facts"].get("new_graph")
    if back["traced"] and "fallback" not in first["facts"]:
        assert_graph_hit(back)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in names_in("passes") if not name.startswith("whole")])
def test_a_pass_is_keyed_by_its_code_and_state_and_its_effect_is_stored(passes, name):
    first, changed, back = (run[name] for run in passes)
    assert_stored(first)
    assert_right(changed)
    assert any(first["facts"]["why"] in line for line in changed["log"]), changed["log"]
    assert_hit(back)


@pytest.fixture(scope="module")
def in_torch(new_project):
    project = new_project()
    return [project.cases("owners,directives", RUN=run) for run in (1, 2, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("name", names_in("owners") + names_in("directives"))
def test_what_the_program_has_put_into_torch_is_not_taken_for_torchs(in_torch, name):
    first, changed, back = (run[name] for run in in_torch)
    assert_stored(first)
    assert_right(changed)
    assert any(first["facts"]["why"] in line for line in changed["log"]), changed["log"]
    assert_hit(back)


@pytest.mark.slow
def test_a_whole_and_a_jit_model_in_one_process_keep_their_own_passes(passes):
    first, jit, back = (run["whole_and_jit_models_keep_their_own_passes"] for run in passes)
    assert_stored(first)
    assert_graph_hit(jit)
    assert_graph_hit(back)
    assert (back["stats"]["hits"], back["stats"]["graph_hits"]) == (2, 1)
