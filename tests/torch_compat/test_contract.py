"""What magicache assumes of torch's private parts. When a new release breaks one, this says what moved."""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap

import pytest
import torch
import torch._dynamo

from magicache.capture.trace import guards
from magicache.keys import compiler_config
from magicache.replay import stand_ins
from magicache.state import dtensor, settings, tables
from magicache.torch_compat import patches, releases
from tests.torch_compat import homes, private_names

# These two list names that are harmless if they are gone: a function that is not listed is refused or observed.
LISTS = ("purity.py", "source_layout.py")
EVERYTHING = private_names.trees(private_names.PACKAGE)
TREES = [tree for path, tree in EVERYTHING.items() if private_names.is_allowed(path) and path.name not in LISTS]
PATHS = sorted({path for tree in TREES for path in private_names.paths_into_torch(tree)})
STRINGS = sorted({path for tree in TREES for path in private_names.paths_in_strings(tree)})
TARGETS = [path for path in STRINGS if ":" in path]
TABLES = [f"torch._inductor.{name}" for name in tables.OF_INDUCTOR]
GLOBALS = [path for path in STRINGS if ":" not in path and "._" in path and path not in homes.PREFIXES] + TABLES
WORDS = {word for tree in TREES for word, _ in private_names.private_words(tree)}
HOME_OF = {word: home for home, words in homes.HOMES.items() for word in words.split()}
ABSENT = {name for name, (first, last) in homes.SPANS.items() if not (2, first) <= releases.RELEASE <= (2, last)}
ABSENT |= set() if torch.version.cuda else homes.ONLY_WITH_CUDA

# Fields of AOTAutograd's metadata that capture/graph/plan.py follows, refuses, or knows to have no effect at run time.
METADATA = """input_info output_info num_intermediate_bases keep_input_mutations traced_tangents traced_tangents_descs
subclass_inp_meta subclass_fw_graph_out_meta subclass_tangent_meta is_train traced_tangent_metas
num_symints_saved_for_bw num_tensors_saved_with_no_vc_check num_opaque_objects_saved_for_bw saved_tensor_is_graph_input
grad_enabled_mutation deterministic static_input_indices act_input_indices act_input_paths tokens
indices_of_inputs_that_requires_grad_with_mutations_in_bw bw_donated_idxs num_backward_tokens num_graphsafe_rng_states
graphsafe_rng_state_index graphsafe_rng_device mutated_inp_stream_indices compile_id_str tangent_source_stack_traces
disable_saved_tensors_hooks"""
# Variables that torch's config files read, and that change nothing in the code that torch.compile makes.
HARMLESS = re.compile(
    r"AOT_?INDUCTOR_|DUMP_AOTI|AOT_PARTITIONER_DEBUG|INDUCTOR_(DOT|LOG|ORIG|POST|PROV|CK_|CUDA_)|LOG_|MAST_|ROLE_RANK"
    r"|PARTITIONER_MEMORY_BUDGET_PARETO|PT2_COMPILE_ID|TORCHEXPORT_|TORCH_CUDAGRAPH_GC|TORCH_ENRICH|CXX$"
    r"|TORCH_FAKE_TENSOR_DISPATCH_CACHE|TORCH_DISTRIBUTED_(USE_TORCHCOMMS|PIPELINE)"
)


def is_in_this_release(path):
    return ABSENT.isdisjoint(path.split("."))


@pytest.mark.parametrize("path", [*filter(is_in_this_release, PATHS)])
def test_a_name_that_we_reach_from_torch_is_there(path):
    owner, _, name = path.rpartition(".")
    assert hasattr(pkgutil.resolve_name(owner), name) or importlib.util.find_spec(path)


@pytest.mark.parametrize("path", [path for path in GLOBALS if releases.is_expected(path) and is_in_this_release(path)])
def test_a_module_or_a_global_that_a_string_names_is_there(path):
    pkgutil.resolve_name(path)


@pytest.mark.parametrize("target", TARGETS)
def test_what_a_patch_replaces_is_there(target):
    module, _, path = target.partition(":")
    if module.endswith(".config"):
        assert path in importlib.import_module(module)._config
    else:
        assert has(*patches.owner_and_name(target))


def has(owner, name):
    """Say whether a class or a module has an attribute, or its own code gives one to an object."""
    if hasattr(owner, name):
        return True
    owners = owner.__mro__ if isinstance(owner, type) else [owner]
    sources = []
    for each in owners:
        with contextlib.suppress(TypeError, OSError):  # it is written in C++
            sources.append(textwrap.dedent(inspect.getsource(each)))
    nodes = (node for source in sources if name in source for node in ast.walk(ast.parse(source)))
    return any(name in (getattr(node, field, None) for field in ("attr", "name", "id", "value")) for node in nodes)


@pytest.mark.parametrize("word", sorted(HOME_OF.keys() - ABSENT))
def test_an_attribute_is_where_we_expect_it(word):
    assert has(pkgutil.resolve_name(HOME_OF[word]), word)


def test_a_name_is_not_found_in_another_part_of_torch():
    assert has(torch.nn.Module, "_forward_hooks") and not has(torch.fx.Graph, "_forward_hooks")


def test_each_private_name_is_looked_up_by_one_of_these_tests():
    dotted = {word for path in (*PATHS, *STRINGS, *TABLES) for word in re.split("[.:]", path)}
    excused = homes.OF_OTHER_PACKAGES | homes.NOT_LOOKED_UP
    assert len(TARGETS) > 30 and len(WORDS) > 100
    assert sorted(WORDS - dotted - HOME_OF.keys() - excused) == []
    assert sorted({*HOME_OF, *homes.SPANS, *excused} - WORDS - dotted) == []


def test_each_module_that_may_use_private_names_does():
    users = {path for path, tree in EVERYTHING.items() if any(private_names.private_words(tree))}
    modules = [entry for entry in private_names.ALLOWED if not entry.endswith("/")]
    assert [name for name in modules if private_names.PACKAGE / f"{name}.py" not in users] == []


@pytest.mark.parametrize("code", ["torch._C.f()", "from torch._ops import Op", "x._version", "getattr(x, '_base')"])
def test_lint_finds_a_private_name_in_a_module_that_is_not_listed(tmp_path, code):
    (tmp_path / "new.py").write_text(code)
    assert len(list(private_names.strays(tmp_path))) == 1


def test_every_kind_of_guard_is_translated_or_knowingly_left_to_jit():
    kinds = {name for name in vars(torch._dynamo.guards.GuardBuilder) if name.isupper()}
    handled = {*guards._TRANSLATIONS, *guards._OF_STATE, "HASATTR", "SHAPE_ENV"}
    assert kinds - handled <= {"CURRENT_STREAM_MATCH"}


def test_aot_autograds_metadata_has_nothing_new():
    schemas = importlib.import_module("torch._functorch._aot_autograd.schemas")
    assert {field.name for field in dataclasses.fields(schemas.ViewAndMutationMeta)} <= set(METADATA.split())


def test_every_variable_that_the_compiler_config_reads_is_in_the_key_or_known_to_be_harmless():
    names = set()
    for module in filter(importlib.util.find_spec, settings.MODULES):
        with open(importlib.import_module(module).__file__) as file:
            names |= set(re.findall(r'"([A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+|CXX)"', file.read()))
    assert len(names) > 100
    assert [n for n in names if not n.startswith(settings.VARIABLE_PREFIXES) and not HARMLESS.match(n)] == []


def test_dtensor_keeps_its_rules_where_the_key_looks_for_them(monkeypatch):
    monkeypatch.setattr(compiler_config.distributed, "has_ranks", lambda: True)
    importlib.import_module(dtensor.MODULE)
    assert {"_custom_op_handlers", "op_to_rules", "op_strategy_funcs"} <= dtensor.tables().keys()
    assert not any("DTensor" in name for name in compiler_config.overrides({}))


@pytest.mark.parametrize("name", stand_ins.IN_BYTECODE)
def test_a_stand_in_takes_the_arguments_of_dynamos_helper(name):
    homes = (torch._dynamo.utils, torch._dynamo.variables.functions, torch._dynamo.variables.builder)
    original, stand_in = next(vars(home)[name] for home in homes if name in vars(home)), stand_ins.IN_BYTECODE[name]
    if inspect.isfunction(original):
        inspect.signature(stand_in).bind(*inspect.signature(original).parameters)
    else:
        assert original == stand_in
