"""Each part of torch.compile is cached, or does what it does in torch with the reason shown."""

import inspect
import re
from pathlib import Path

import pytest
import torch

from magicache.api import installer
from magicache.state import demands, settings
from magicache.torch_compat import frame_hook

PROGRAM = Path(__file__).with_name("surface.py")
DIRECT = ["filter_of_torchs", "filter_that_reads_a_global", "filters_over_blocks", "named", "past_the_limit"]
DIRECT += ["changing_float"]
if torch.__version__ >= "2.13":
    DIRECT += ["past_a_limit_of_its_own"]
HITS = [*DIRECT, "eager_then_compile", "aot_eager_then_compile", "plain"]
# -> what the log gives as the reason
LIKE_TORCH = {
    "bytecode_hook": "a bytecode hook has to see it",
    "log_of_the_trace": "TORCH_LOGS asks for graph_code",
    "log_of_the_compile": "TORCH_LOGS asks for aot_graphs",
    "caches_disabled": "force_disable_caches is set",
    "caching_precompile": "TORCH_CACHING_PRECOMPILE",
    "compiled_autograd_by_config": "compiled autograd is on",
    "compiled_autograd_around_the_backward": "loaded __main__.trained",
    "cond": "outside compiled code, and is not cached",
    "flex_attention": "flex_attention was called outside compiled code",
    "aot_compile": "",
    "default_backend": "",
}


def use(project, tool, *names, **settings):
    return {report["use"]: report for report in project.run(PROGRAM, tool, *names, **settings).reports}


@pytest.fixture(scope="module")
def filled(new_project):
    project = new_project()
    plain, cold = (use(project, tool, *HITS, *LIKE_TORCH) for tool in ("torch", "magicache"))
    return project, plain, cold, use(project, "magicache", *HITS, *LIKE_TORCH)


@pytest.mark.parametrize("name", [*HITS, *LIKE_TORCH])
def test_it_gives_what_torch_gives_and_hits_or_says_why_not(filled, name):
    plain, cold, warm = (reports[name] for reports in filled[1:])
    assert "Error" not in str(plain["result"])
    assert plain["result"] == cold["result"] == warm["result"]
    assert cold["traced"] <= plain["traced"]
    if name in HITS:
        assert cold["traced"] and not warm["traced"], warm["log"]
        assert not (name in DIRECT and warm["imported"])
    else:
        assert LIKE_TORCH[name] in warm["log"]


def test_a_hook_or_a_log_of_the_trace_costs_no_compile(filled):
    assert [filled[3][name]["compiled"] for name in ("bytecode_hook", "log_of_the_trace")] == [0, 0]


def test_a_dropped_guard_and_what_the_filter_reads_are_checked_in_a_new_process(filled):
    changed = use(filled[0], "magicache", *DIRECT[:2], RUN=3)
    assert changed["filter_of_torchs"]["result"] == [[0, 5], [0, 5]]
    assert changed["filter_that_reads_a_global"]["result"] == [[0, 2], [0, 3]]


def test_the_strict_gate_passes_a_frame_past_its_limit_and_logs_and_names_a_hook(filled):
    names = ("past_the_limit_in_another_order", "log_of_the_compile", "bytecode_hook")
    limit, log, hook = use(filled[0], "magicache", *names, MAGICACHE_ON_MISS="strict").values()
    assert limit["result"] == [[9, 10], [101, 102]] and not limit["imported"]
    assert log["result"] == [[1, 2], False] and "but MAGICACHE_ON_MISS is strict" in log["log"]
    assert re.match("CacheMissError.*a bytecode hook", hook["result"])


def test_cache_artifacts_fill_an_empty_store(filled):
    project = filled[0]
    assert use(project, "magicache", "saved_artifacts")["saved_artifacts"]["result"] is None
    (loaded,) = use(project, "magicache", "loaded_artifacts", MAGICACHE_DIR=project.folder / "other").values()
    assert loaded["result"] == [1, 2] and not loaded["traced"]


@pytest.mark.parametrize("name", demands.DEBUG_VARIABLES)
def test_a_variable_that_asks_for_a_record_of_the_compile_gets_a_compile(monkeypatch, name):
    assert not demands.logs_of_a_compile({})
    monkeypatch.setenv(name, "1")
    assert name in demands.logs_of_a_compile({})


# What follows fails when torch has something that nobody has decided on. docs/usage.md has the decisions.


def test_each_keyword_and_option_is_cached_or_left_to_torch():
    left = {"disable", "isolate_recompiles", "shapes_spec", "dynamic_shapes"}
    assert set(inspect.signature(torch.compile).parameters) <= {"model", *installer._CACHED_KEYWORDS, *left}
    assert set(re.findall(r'options\.pop\("(\w+)"', inspect.getsource(torch.compile))) <= {
        "guard_filter_fn",
        "use_aoti",
    }
    for keywords in ({"isolate_recompiles": True}, {"shapes_spec": {}}, {"options": {"use_aoti": True}}):
        assert installer._uncached(keywords)


@pytest.mark.parametrize("target", [lambda x: x, torch.nn.Identity()], ids=["function", "module"])
def test_the_result_has_each_attribute_of_torchs(target):
    # By these Dynamo knows its own wrapper. It traces through ours as through any function.
    marks = {"_torchdynamo_inline", "_torchdynamo_wrapper_id", "_is_torch_compile", "_isolate_recompiles_id"}
    of_its_class = {"_forward", "_initialize", "_call_lazy_check", "_opt_mod_attributes", "_super_module_initialized"}
    of_its_class |= {"_load_aot_compiled_module", "_forward_has_skip_rule", "_should_wrap_module_call_impl"}
    theirs, ours = torch.compile(target, backend="eager"), installer._compile(target, backend="eager")
    assert {name for name in {*vars(theirs), *dir(type(theirs))} if not hasattr(ours, name)} <= marks | of_its_class


def test_each_public_name_of_the_compiler_is_decided_on():
    in_the_key_or_a_premise = """config allow_in_graph assume_constant_result substitute_in_graph disable wrap_numpy
    nested_compile_region set_default_backend is_compiling is_dynamo_compiling is_exporting nonstrict_trace"""
    honoured = """compile reset set_stance save_cache_artifacts load_cache_artifacts cudagraph_mark_step_begin
    keep_portable_guards_unsafe keep_tensor_guards_unsafe skip_all_guards_unsafe skip_guard_on_globals_unsafe
    skip_guard_on_all_nn_modules_unsafe skip_guard_on_inbuilt_nn_modules_unsafe set_enable_guard_collectives
    cudagraph_mark_warmup_incomplete"""
    apart_from_the_cache = "list_backends get_default_backend load_compiled_function precompile PrecompileError"
    assert set(torch.compiler.__all__) <= set(f"{in_the_key_or_a_premise} {honoured} {apart_from_the_cache}".split())


def test_each_stance_is_decided_on():
    stances = re.findall(r'stance == "(\w+)"', inspect.getsource(torch._dynamo.eval_frame._callback_from_stance))
    as_in_torch = {"default", "force_eager", "eager_on_recompile", "fail_on_recompile"}
    assert set(stances) == as_in_torch | {"eager_then_compile", "aot_eager_then_compile"}
    assert torch._dynamo.config._config["recompile_limit"].default == frame_hook.DEFAULT_RECOMPILE_LIMIT


def test_each_variable_that_the_frontend_reads_is_decided_on():
    """tests/torch_compat/test_contract.py does the same for those that torch's configs read."""
    root = Path(torch.__file__).parent
    files = [*root.glob("compiler/*.py"), *root.glob("_logging/*.py"), root / "_inductor/compiler_bisector.py"]
    files += [root / "_dynamo" / name for name in ("__init__.py", "eval_frame.py", "convert_frame.py")]
    names = {name for file in files for name in re.findall(r'"(TORCH[A-Z0-9_]+)"', file.read_text())}
    honoured = {*demands.DEBUG_VARIABLES, "TORCH_LOGS", "TORCH_BISECT_BACKEND"}
    honoured |= {"TORCHINDUCTOR_FORCE_DISABLE_CACHES", "TORCH_COMPILE_FORCE_DISABLE_CACHES"}
    honoured |= {"TORCH_PRECOMPILE_NO_COMPILATION"}  # torch itself then refuses the compile of a miss
    honoured |= {"TORCHELASTIC_RUN_ID"}  # in the name of a log
    only_say_how = re.compile("TORCH_(LOGS|BISECT|TRACE)_|TORCH_COMPILE_JOB_ID|TORCH_CUDAGRAPH_GC|TORCHDYNAMO_VERBOSE")
    assert len(names) > 10
    assert [n for n in names - honoured if not (settings.is_relevant_variable(n) or only_say_how.match(n))] == []
