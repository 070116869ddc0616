"""What magicache assumes of torch's private parts. When a new release breaks one, this says what moved."""

import dataclasses
import importlib
import inspect
import re

import pytest
import torch
import torch._dynamo

from magicache.capture import frames, guards
from magicache.keys import compiler_config, compiler_names
from magicache.keys.names import resolve
from magicache.replay import helpers

USED = {
    "torch._C._dynamo.eval_frame": "set_eval_frame set_code_exec_strategy _FrameAction _FrameExecStrategy",
    "torch._C._dynamo.guards": "RootGuardManager TensorGuards GlobalStateGuard _torchinductor_pyobject_tensor_data_ptr",
    "torch._dynamo.convert_frame": "compile_lock input_codes always_optimize_code_objects",
    "torch._dynamo.eval_frame": "_callback_from_stance innermost_fn OptimizedModule",
    "torch._dynamo.guards": "CheckFunctionManager.compile_check_fn convert_to_concrete_values match_on_id_for_tensor",
    "torch._dynamo.pgo": "CodeId.make get_code_state",
    "torch._dynamo.symbolic_convert": (
        "InstructionTranslator.run InstructionTranslator.dispatch_table"
        " InstructionTranslatorBase.load_builtin_from_argval InliningInstructionTranslator.build_inline_tracer"
    ),
    "torch._dynamo.utils": "orig_code_map",
    "torch._dynamo.variables.builder": "VariableBuilder.__call__",
    "torch._dynamo.variables.torch": "constant_fold_functions",
    "torch._dynamo.graph_bytecode_inputs": "index_to_external_object_weakref",
    "torch._dynamo.variables.dicts": (
        "ConstDictVariable.getitem_const_raise_exception_if_absent ConstDictVariable.install_dict_contains_guard"
        " ConstDictVariable.__contains__"
    ),
    "torch._dynamo.variables.functions": "invoke_and_store_as_constant",
    "torch._functorch.aot_autograd": "should_use_local_autograd_cache",
    "torch._functorch._aot_autograd.aot_autograd_result": "deserialize_bundled_cache_entry",
    "torch._functorch._aot_autograd.autograd_cache": (
        "autograd_cache_key AOTAutogradCache._lookup AOTAutogradCache.save"
    ),
    "torch._functorch._aot_autograd.graph_compile": "collect_bw_donated_buffer_idxs serialize_graph_module",
    "torch._inductor.codecache": "CppPythonBindingsCodeCache.load_pybinding_async",
    "torch._inductor.runtime.autotune_cache": "inductor_meta_from_config",
    "torch._inductor.runtime.static_triton_launcher": "StaticallyLaunchedCudaKernel",
    "torch._inductor.runtime.triton_heuristics": "GridExpr.from_meta",
    "torch._inductor.compile_fx": "fx_codegen_and_compile",
    "torch._library.custom_ops": "OPDEFS",
    "torch.fx._symbolic_trace": "is_fx_symbolic_tracing",
    "torch.library": "_impls",
    "torch.utils._contextlib": "_DecoratorContextManager",
}
# Fields of AOTAutograd's metadata that capture/plan.py follows, refuses, or knows to have no effect at run time.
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


@pytest.mark.parametrize(("module", "path"), [(m, path) for m, paths in USED.items() for path in paths.split()])
def test_a_private_name_is_still_there(module, path):
    resolve(module, path)


def test_every_kind_of_guard_is_translated_or_knowingly_left_to_jit():
    kinds = {name for name in vars(torch._dynamo.guards.GuardBuilder) if name.isupper()}
    handled = {*guards._TRANSLATIONS, *guards._OF_STATE, "HASATTR", "SHAPE_ENV"}
    assert kinds - handled <= {"CURRENT_STREAM_MATCH"}


def test_the_settings_that_restore_guards_still_exist():
    assert frames._FULL_GUARDS.keys() <= torch._dynamo.config._config.keys()


def test_aot_autograds_metadata_has_nothing_new():
    schemas = importlib.import_module("torch._functorch._aot_autograd.schemas")
    assert {field.name for field in dataclasses.fields(schemas.ViewAndMutationMeta)} <= set(METADATA.split())


def test_every_variable_that_the_compiler_config_reads_is_in_the_key_or_known_to_be_harmless():
    names = set()
    for module in filter(importlib.util.find_spec, compiler_config.MODULES):
        with open(importlib.import_module(module).__file__) as file:
            names |= set(re.findall(r'"([A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+|CXX)"', file.read()))
    assert len(names) > 100
    assert [n for n in names if not n.startswith(compiler_names.VARIABLE_PREFIXES) and not HARMLESS.match(n)] == []


def test_dtensor_keeps_its_rules_where_the_key_looks_for_them(monkeypatch):
    monkeypatch.setattr(compiler_config.distributed, "has_ranks", lambda: True)
    propagator = resolve("torch.distributed.tensor", "DTensor._op_dispatcher.sharding_propagator")
    tables = {name for name, table in vars(propagator).items() if isinstance(table, dict)}
    assert {name for name in tables if "rules" in name or "funcs" in name} == set(compiler_config._SHARDING_TABLES)
    assert not dict(compiler_config._sharding_rules())


def test_stand_ins_take_the_arguments_of_dynamos_helpers():
    for name, stand_in in helpers._STAND_INS.items():
        original = getattr(torch._dynamo.utils, name, None) or getattr(torch._dynamo.variables.functions, name, None)
        if inspect.isfunction(original) and inspect.isfunction(stand_in):
            inspect.signature(stand_in).bind(*inspect.signature(original).parameters)
