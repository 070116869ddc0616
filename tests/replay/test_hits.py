"""A second process, with other weights, an empty torch cache and no C++ compiler, reuses what the first stored."""

import pytest

from tests.support.cases import assert_graph_hit, assert_hit, assert_right, assert_stored, names_in


@pytest.fixture(scope="module")
def same(new_project):
    project = new_project()
    cold = project.cases("same", RUN=1)
    warm = project.cases("same", RUN=2, new_machine=True, MAGICACHE_ON_MISS="error")
    return cold, warm, project.cases("same", RUN=2, new_machine=True, MAGI_COMPILE_AOT=0)


@pytest.fixture(scope="module", params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def features(request, new_project):
    project = new_project()
    cold = project.cases("features", RUN=1, BACKEND=request.param)
    return cold, project.cases("features", RUN=2, BACKEND=request.param, new_machine=True)


@pytest.fixture(scope="module", params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def graphs(request, new_project):
    project = new_project()
    cold = project.cases("graphs", RUN=1, BACKEND=request.param, MAGI_COMPILE_AOT=0)
    warm = {"RUN": 2, "BACKEND": request.param, "new_machine": True, "MAGICACHE_ON_MISS": "error"}
    return cold, project.cases("graphs", **warm), project.cases("graphs", **warm)


@pytest.fixture(scope="module")
def ordinary(new_project):
    project = new_project()
    return project.cases("ordinary", RUN=1), project.cases("ordinary", RUN=2, new_machine=True)


@pytest.mark.parametrize("name", names_in("ordinary"))
def test_an_ordinary_program_hits(ordinary, name):
    cold, warm = ordinary
    assert_stored(cold[name])
    assert_hit(warm[name])


@pytest.mark.parametrize("name", names_in("same"))
def test_a_warm_process_traces_nothing_and_imports_no_compiler(same, name):
    cold, warm, _ = same
    assert_stored(cold[name])
    assert_hit(warm[name])
    assert warm[name]["imported"] == [] or warm[name]["facts"].get("imports_dynamo")


@pytest.mark.parametrize("name", names_in("same"))
def test_with_aot_off_it_traces_and_reuses_the_same_graphs(same, name):
    assert_graph_hit(same[2][name])


@pytest.mark.parametrize("name", names_in("features"))
def test_a_feature_of_torch_is_stored_whole(features, name):
    cold, warm = features
    assert_stored(cold[name])
    assert_hit(warm[name])


@pytest.mark.parametrize("name", ["block_used_32_times", "blocks_decorated_one_by_one"])
def test_a_repeated_block_compiles_once_and_loads_once(same, name):
    cold, warm, _ = same
    assert cold[name]["stats"]["misses"] == warm[name]["stats"]["hits"] == 1


def test_declared_dims_need_one_variant_besides_sizes_0_and_1(same):
    assert same[0]["dynamic_from_the_first_call"]["stats"]["misses"] == 3


@pytest.mark.parametrize("name", names_in("graphs"))
def test_graphs_that_jit_stored_serve_aot_and_then_load_directly(graphs, name):
    cold, traced, warm = graphs
    assert_right(cold[name])
    assert_graph_hit(traced[name])
    assert_hit(warm[name])
    assert warm[name]["imported"] == []
