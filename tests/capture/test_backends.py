import pytest

from tests.support.cases import assert_hit, assert_right, assert_stored, names_in

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(new_project):
    project = new_project()
    cold = project.cases("backends,constants", RUN=1)
    return (
        cold,
        project.cases("backends,constants", RUN=1, new_machine=True),
        project.cases("backends,constants", RUN=2),
    )


@pytest.mark.parametrize("name", names_in("backends"))
def test_a_custom_backend_is_stored_under_its_code_and_state_or_says_why_not(runs, name):
    cold, warm, changed = (run[name] for run in runs)
    assert_right(changed)
    if fallback := cold["facts"].get("fallback"):
        assert_right(warm)
        assert [fallback in line for line in cold["log"] if "at each start" in line] == [True]
    else:
        assert_stored(cold)
        assert_hit(warm)
        assert changed["stats"]["graph_misses"] and "backend" in changed["log"][-1].partition(" s: ")[2]


@pytest.mark.parametrize("name", names_in("constants"))
def test_a_graph_with_constants_hits_and_never_serves_other_ones(runs, name):
    cold, warm, changed = (run[name] for run in runs)
    assert_stored(cold)
    assert_hit(warm)
    if why := cold["facts"].get("why"):
        assert_stored(changed)
        assert changed["stats"]["graph_misses"] and why in changed["log"][-1]
    else:
        assert_hit(changed)


def test_what_is_not_stored_is_left_to_torchs_caches(project):
    project.write(
        "main.py",
        """
        import time, torch, magicache
        from torch._dynamo.utils import counters
        from tests.support.inside import report

        @torch.compiler.allow_in_graph
        def timed(x):
            return x.sin() * (time.time() > 0)

        magicache.compile(lambda x: timed(x) + 1)(torch.ones(2))
        report(of_torch=counters["inductor"]["fxgraph_cache_hit"])
        """,
    )
    reports = [project.run("main.py").report for _ in range(2)]
    assert [(report["stats"]["fallbacks"], report["of_torch"]) for report in reports] == [(1, 0), (1, 1)]
