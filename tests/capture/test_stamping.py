"""With split_blocks, a block that is like an earlier one is not traced, and the compile is the same as if it were."""

import pytest
import torch

from tests.support.cases import assert_hit, assert_stored, names_in

NAMES, OF_LIBRARIES = names_in("stamps"), names_in("library_stamps")
QUICK = [
    "blocks_that_never_read_their_index",
    "a_cache_that_is_updated_by_index",
    "the_index_is_read_by_name",
    "the_loop_changes_what_the_blocks_read",
    "each_block_sets_a_global_object_and_puts_it_back",
]
SLOW = [name for name in NAMES if name not in QUICK]
# Other releases of torch break some of these graphs in other places.
IS_PINNED = torch.__version__.startswith("2.13.")
TRACES_HASH = pytest.mark.skipif(torch.__version__ < "2.13", reason="this release may break the graph at `hash`")
# The only functions of a library's block in which a call is traced again. It is the one that updates the KV cache.
TRACED_AGAIN = {
    "llama_without_a_cache": [],
    "llama_with_a_static_cache": ["LlamaAttention.forward"],
    "llama_in_training": [],
    "qwen": ["Qwen3Attention.forward"],
    "bert_encoder": [],
    "diffusion_transformer": [],
    "flux_transformer": [],
}
LATER_CALLS = """
    import os, torch, magicache
    from tests.cases.stamps import Block, Stack
    from tests.support.inside import report

    class Unstorable(Stack):
        def forward(self, x):
            return super().forward(x) * len(f"{hash('a')}"[:1])

    model, x = (Unstorable if os.environ.get("UNSTORABLE") else Stack)(Block), torch.randn(3, 4)
    compiled, same = magicache.compile(model, backend="eager", split_blocks=True), []
    changes = ["", "scale = 2.0", "linear.forward = torch.cos", "register_forward_hook(lambda *a: -a[2])"]
    with torch.no_grad():
        for index, change in enumerate(changes):
            exec(change and f"model.blocks[{5 - index}].{change}")
            same.append(torch.allclose(compiled(x), type(model).forward(model, x)))
    report(same=same)
"""
COMPILES_IN_THE_BACKEND = """
    import torch, magicache
    from tests.cases.stamps import Block, Stack
    from tests.support.inside import report

    @torch.compile(backend="eager", dynamic=True)
    def helper(x, seen):
        seen.append(x)
        return x + 1 if len(x) > 4 else x - 1

    def backend(module, inputs):
        helper(torch.zeros(8), [])
        return module.forward

    model, x = Stack(Block), torch.randn(3, 4)
    compiled = magicache.compile(model, backend=backend, split_blocks=True)
    with torch.no_grad():
        same = [torch.allclose(compiled(x), Stack.forward(model, x))]
        model.blocks[4].scale = 2.0
        same.append(torch.allclose(compiled(x), Stack.forward(model, x)))
        report(same=same, short=helper(torch.zeros(2), []).tolist())
"""


def compared(project, module, names):
    return {report["case"]: report for report in project.run("-m", "tests.capture.stamps", module, *names).reports}


def assert_like_a_whole_trace(report):
    assert report["error"] is None, report["error"]
    assert report["faults"] == {}
    wanted = report["facts"]["stamped"]
    assert report["stamped"] == wanted if IS_PINNED else bool(report["stamped"]) == bool(wanted)


@pytest.fixture(scope="module")
def comparisons(new_project):
    return compared(new_project(), "stamps", QUICK)


@pytest.fixture(scope="module")
def more_comparisons(new_project):
    return compared(new_project(), "stamps", SLOW)


@pytest.fixture(scope="module")
def restarts(new_project):
    project = new_project()
    return project.cases("stamps", BACKEND="eager"), project.cases("stamps", BACKEND="eager", RUN=2)


@pytest.fixture(scope="module")
def of_libraries(new_project):
    return compared(new_project(), "library_stamps", OF_LIBRARIES)


@pytest.mark.parametrize("name", QUICK)
def test_the_graph_the_guards_and_the_premises_are_those_of_a_whole_trace(comparisons, name):
    assert_like_a_whole_trace(comparisons[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_the_same_holds_for_blocks_that_differ_or_share_state(more_comparisons, name):
    assert_like_a_whole_trace(more_comparisons[name])


def test_only_the_call_that_takes_the_index_is_traced_again(comparisons):
    assert comparisons["a_cache_that_is_updated_by_index"]["traced_again"] == ["attend"]
    assert comparisons["blocks_that_never_read_their_index"]["traced_again"] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_result_is_eagers_and_the_next_process_hits(restarts, name):
    cold, warm = (run[name] for run in restarts)
    if cold["facts"].get("is_stored", True):
        assert_stored(cold)
        assert_hit(warm)
    assert cold["error"] is None and warm["error"] is None, cold["error"] or warm["error"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"MAGI_COMPILE_AOT": 0}, pytest.param({"UNSTORABLE": 1, "PYTHONHASHSEED": "random"}, marks=TRACES_HASH)],
    ids=["AOT", "JIT", "falls back"],
)
def test_later_calls_notice_a_change_to_a_block_that_was_not_traced(project, settings):
    project.write("main.py", LATER_CALLS)
    report = project.run("main.py", **settings).report
    assert report["same"] == [True] * 4
    assert bool(report["stats"]["fallbacks"]) == ("UNSTORABLE" in settings)


@pytest.mark.zoo
@pytest.mark.parametrize("name", OF_LIBRARIES)
def test_the_blocks_of_library_models_are_stamped_out(of_libraries, name):
    assert_like_a_whole_trace(of_libraries[name])
    if name in TRACED_AGAIN:
        assert of_libraries[name]["traced_again"] == TRACED_AGAIN[name]


@pytest.mark.slow
def test_random_blocks_that_share_state(project):
    assert "'right, with stamps'" in project.run("-m", "tests.capture.stamp_fuzz", "10").stdout


@pytest.mark.slow
@pytest.mark.parametrize("aot", [0, 1])
def test_no_guard_is_lost_if_the_backend_compiles_a_function(project, aot):
    project.write("main.py", COMPILES_IN_THE_BACKEND)
    report = project.run("main.py", MAGI_COMPILE_AOT=aot).report
    assert report["same"] == [True, True] and report["short"] == [-1, -1]
