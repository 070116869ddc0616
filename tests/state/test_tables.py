"""A release of torch may bring a new table that programs can add to. Someone must then decide what it needs."""

import ast
import re
from pathlib import Path

import torch

from magicache.state import compiler_marks, settings, tables

TORCH = Path(torch.__file__).parent
PARTS = "_decomp _dynamo _functorch _higher_order_ops _inductor _library _subclasses fx/node.py".split()
REGISTERING = re.compile(r"_?(register|add|set)_|has_side_effect")
# The key or a premise has these in another way.
ELSEWHERE = """_BACKENDS _COMPILER_FNS _default_backend _bytecode_hooks _stance _side_effectful_functions _OPAQUE_TYPES
_OPAQUE_TYPES_BY_NAME op_implementations_dict pass_patterns custom_backend_codegen_configs"""
# They belong to one compile, or change no more than speed or logs.
HARMLESS = """_BACKEND_TAGS _BENCHMARK_DISPATCH _compilation_metrics _current_node
_custom_combo_kernel_horizontal_partition_algorithm _device_mapping _dont_constant_fold _gpu_benchmark_lock_context
_heartbeat _in_optimized_module _inductor_kernel_extern_info _inductor_kernel_module_fqn
_inductor_kernel_provenance_debug_handle _inductor_kernel_stack_trace _inductor_kernel_weight_fqn
_inductor_triton_kernel_to_post_grad_node_info _invoke_subgraph_call_state _leaf_function_module_retriever
_manual_out_variant_registry _recompile_user_contexts _triton_kernel_metrics _wait_registry adapters_map aten cache
global_ctx_getter hops_that_skip_faketensor_cache index_to_bytecode_constructor index_to_external_object_weakref
keep_alive model_name needs_realized_inputs"""
# For torch itself, and for those who add a device or a kind of op to it. docs/limits.md says that these are trusted.
TRUSTED = """BINARY_NONLINEAR_OPS COMPLEX_OPS_TABLE FAST_OP_IMPLEMENTATIONS FORCE_TEST_LIST REAL_TO_COMPLEX_OPS
_GRAPHSAFE_RNG_DEVICE_TYPES _KERNEL_ACCESS_OPS _STATIC_LAUNCHER_REGISTRY _allocator_interface _aoti_compile_backends
_device_context_manager_map _graph_interface _lazy_module_init _registered_device_type _user_kernel_hops
device_interfaces foreach_ops inplace_foreach_ops inplaceable_foreach_ops op_dtype_propagation_rules
op_implementations_checks op_requires_libdevice_fp64 propagate_rules registered_hop_fake_fns registered_pointwise_ops
wrap_triton_enabled"""


def globals_written_by(function):
    for node in ast.walk(function):
        if isinstance(node, ast.Global):
            yield from node.names
        elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node.value)
        elif isinstance(node, ast.Attribute) and node.attr in ("add", "append", "extend", "setdefault", "update"):
            yield ast.unparse(node.value).partition("[")[0]


def tables_in(path):
    """The globals that a function such as `register_lowering` writes to."""
    if not re.search(rf"^def ({REGISTERING.pattern})", source := path.read_text(), re.MULTILINE):
        return set()
    functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    written = {name for each in functions if REGISTERING.match(each.name) for name in globals_written_by(each)}
    return written & set(re.findall(r"^(\w+)(?=:| =)", source, re.MULTILINE))


def test_each_table_with_a_function_that_registers_into_it_is_known():
    paths = [path for part in PARTS for path in [TORCH / part, *(TORCH / part).rglob("*.py")] if path.is_file()]
    found = {name for path in paths if "vendored" not in str(path) for name in tables_in(path)}
    listed = {name.rpartition(".")[2] for name in (*tables.OF_INDUCTOR, *settings._SWITCHES)}
    assert {"device_codegens", "PRE_GRAD_FUSIONS", "_error_on_graph_break"} <= found & listed
    assert sorted(found - listed - {*f"{ELSEWHERE} {HARMLESS} {TRUSTED}".split()}) == []


def test_dynamo_gives_its_own_directives_only_to_the_packages_that_we_know():
    source = "".join(path.read_text() for path in (TORCH / "_dynamo").rglob("*.py"))
    assert tuple(re.findall(r'add_module_init_func\("(\w+)"', source)) == compiler_marks.MARKED_BY_DYNAMO
