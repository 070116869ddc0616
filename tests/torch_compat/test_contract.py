"""What magicache assumes of torch's private parts. When a new release breaks one, this says what moved."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import torch._dynamo

from magicache.capture.frame import guards
from magicache.keys import compiler_config
from magicache.torch_compat import patches, settings, stand_ins, tables
from tests.torch_compat import private_names

TREES = private_names.trees(private_names.ROOM).values()
PATHS = sorted({path for tree in TREES for path in private_names.paths_into_torch(tree)})
WORDS = sorted({word for tree in TREES for word, _ in private_names.private_words(tree)})
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
# Names that only some of the supported releases have -> the first and the last that must. The code allows for that.
SPANS = {
    **dict.fromkeys(("_FastCudaLauncher", "_FlatLayout", "_defers_input_alignment"), (13, 99)),
    **dict.fromkeys(("_dynamo_propagated_dynamic_indices", "_has_dynamo_dim_marking", "_make_fn", "_native"), (13, 99)),
    **dict.fromkeys(("_clear_modes_wrapper", "_tf_subclass_disabled_wrapper", "_is_fake_tensor"), (16, 99)),
    **dict.fromkeys(("_HEURISTIC_REGISTRY", "_cudagraph_override"), (14, 99)),
    "_registered_inductor_choices": (16, 99),
    "_TEMPLATE_HEURISTIC_REGISTRY": (11, 13),
    "_tf_disabled_wrapper": (13, 14),
    "_default_backend": (13, 99),
}
ABSENT = {name for name, (first, last) in SPANS.items() if not (2, first) <= RELEASE <= (2, last)}
ABSENT |= {"_backends", "_local_type", "_partition_spec", "_type2backend"}  # of spmd_types and einops
ABSENT |= {"_get_dump"}  # of Python's abc
ABSENT |= set() if torch.version.cuda else {"_FastCudaLauncher", "_StaticCudaLauncher"}

PARTS_OF_NAMES = {"_custom_", "_dynamo_", "_global_", "_log_api_usage", "_marked_static", "_sdp", "_static_input_type"}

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


@pytest.mark.parametrize("path", [path for path in PATHS if ABSENT.isdisjoint(path.split("."))])
def test_a_name_that_we_reach_from_torch_is_there(path):
    owner, _, name = path.rpartition(".")
    assert hasattr(pkgutil.resolve_name(owner), name) or importlib.util.find_spec(path)


def names_in_torch():
    source = b"".join(path.read_bytes() for path in Path(torch.__file__).parent.rglob("*.py*") if path.suffix != ".pyc")
    native = {*dir(torch._C), *dir(torch._C._dynamo.guards), *dir(torch.Tensor)}
    return native | {word.decode() for word in set(re.findall(rb"\b_\w+", source))}


def test_every_other_private_name_is_still_in_torchs_source():
    """Attributes of objects, and names in strings. Each has to be there as a whole word, but for the listed parts."""
    known = names_in_torch()
    assert len(WORDS) > 100
    assert [word for word in WORDS if word not in known | ABSENT | PARTS_OF_NAMES] == []
    assert [part for part in PARTS_OF_NAMES if not any(part in name for name in known)] == []


def test_no_name_is_excused_that_we_do_not_use():
    assert {*SPANS, *ABSENT, *PARTS_OF_NAMES} <= set(WORDS)


@pytest.mark.parametrize(("module", "path"), sorted({row[:2] for rows in patches.PATCHES.values() for row in rows}))
def test_what_a_patch_replaces_is_there(module, path):
    if module.endswith(".config"):
        assert path in importlib.import_module(module)._config
    elif path == "ConstDictVariable.items":  # an attribute of each instance
        assert "self.items" in inspect.getsource(torch._dynamo.variables.ConstDictVariable.__init__)
    else:
        found = patches.targets(module, path)
        assert found and all(hasattr(owner, name) for owner, name in found)


@pytest.mark.parametrize("code", ["torch._C.f()", "from torch._ops import Op", "x._version", "getattr(x, '_base')"])
def test_lint_finds_a_private_name_outside_its_package(tmp_path, code):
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


@pytest.mark.parametrize("name", [name for name in tables.OF_INDUCTOR if name.rpartition(".")[2] not in ABSENT])
def test_inductor_keeps_a_table_where_the_key_looks_for_it(name):
    module, _, table = f"torch._inductor.{name}".rpartition(".")
    assert hasattr(importlib.import_module(module), table)


def test_dtensor_keeps_its_rules_where_the_key_looks_for_them(monkeypatch):
    monkeypatch.setattr(compiler_config.distributed, "has_ranks", lambda: True)
    propagator = pkgutil.resolve_name("torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator")
    dicts = {name for name, table in vars(propagator).items() if isinstance(table, dict)}
    assert {name for name in dicts if "rules" in name or "funcs" in name} == set(tables._SHARDING_TABLES)
    assert tables.sharding_rules() and not any("DTensor" in name for name in compiler_config.overrides({}))


@pytest.mark.parametrize("name", stand_ins.IN_BYTECODE)
def test_a_stand_in_takes_the_arguments_of_dynamos_helper(name):
    homes = (torch._dynamo.utils, torch._dynamo.variables.functions, torch._dynamo.variables.builder)
    original, stand_in = next(vars(home)[name] for home in homes if name in vars(home)), stand_ins.IN_BYTECODE[name]
    if inspect.isfunction(original):
        inspect.signature(stand_in).bind(*inspect.signature(original).parameters)
    else:
        assert original == stand_in
