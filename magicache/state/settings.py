"""The settings and variables that change the code that torch's compiler makes, read without importing it.

A program that changed one of them has imported its module, so a module that is not there has its defaults.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pathlib
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils import _config_module

from magicache.torch_compat import private
from magicache.torch_compat.releases import if_imported

MODULES = (
    "torch._dynamo.config",
    "torch._functorch.config",
    "torch._inductor.config",
    "torch._inductor.config_comms",
    "torch.compiler.config",
    "torch.distributed.config",
    "torch.fx.experimental._config",
)
COLLECTIVE = (
    *("compiler_collectives", "decision_cross_ranks", "across_all_distributed_ranks"),
    *("enable_overlap_scheduling", "distributed_max_autotune"),
)
# What a context manager such as `error_on_graph_break` sets outside the configs. Each is off unless it is true.
_SWITCHES = ("torch._dynamo.utils._error_on_graph_break", "torch._dynamo.utils._cudagraph_override")
_NUMPY_DTYPES = "torch._numpy._dtypes_impl._default_dtypes"

VARIABLE_PREFIXES = (
    *("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_COMPILE", "TORCH_DYNAMO_", "TORCH_DISTRIBUTED_COMPILE"),
    *("PYTORCH_REORDER_", "PYTORCH_SINK_", "UNSAFE_SKIP_", "FAKE_ALLOW_", "CPP_FAKETENSOR"),
    *("CUTLASS_", "CUTEDSL_", "FLYDSL_", "ENABLE_PERSISTENT_TMA", "ENABLE_TEMPLATE_", "ENABLE_TMA_", "ENABLE_XPU_"),
    *("ENABLE_HOST_SIDE_TMA", "TORCH_CACHING_PRECOMPILE", "TORCH_STRICT_PRECOMPILE"),
    *("TENSORIFY_PYTHON_SCALARS", "PYTORCH_SUM_", "TORCH_DISABLE_NATIVE_", "TORCH_PYTHON_NATIVE_"),
)
# Triton's are listed one by one, as other software has its prefix: Kubernetes sets TRITON_SERVICE_HOST, for one.
TRITON_VARIABLES = frozenset(
    """AMDGCN_ANALYZE_SMALL_TENSOR_RANGE AMDGCN_SCALARIZE_PACKED_FOPS AMDGCN_USE_BUFFER_ATOMICS AMDGCN_USE_BUFFER_OPS
    DISABLE_LLVM_OPT DISABLE_MMA_V3 DISABLE_MMA_V5 DISABLE_PTXAS_OPT PTXAS_OPTIONS TRITON_ALLOW_NON_CONSTEXPR_GLOBALS
    TRITON_COMPILE_IQ_APPLY TRITON_DEBUG TRITON_DEFAULT_FP_FUSION TRITON_DISABLE_LINE_INFO TRITON_ENABLE_ASAN
    TRITON_ENABLE_EXPERIMENTAL_CONSAN TRITON_F32_DEFAULT TRITON_FORCE_DISABLE_FP_FUSION TRITON_FPSAN_HOMOMORPHIC_CASTS
    TRITON_HIP_USE_ASYNC_COPY TRITON_HIP_USE_BLOCK_PINGPONG TRITON_HIP_USE_COEXEC_SCHEDULER
    TRITON_HIP_USE_EXPERT_SCHEDULING TRITON_HIP_USE_IN_THREAD_TRANSPOSE TRITON_INSTRUMENTATION_MODE TRITON_INTERPRET
    TRITON_KERNEL_OVERRIDE TRITON_MOCK_PTX_VERSION TRITON_OVERRIDE_ARCH TRITON_PLUGIN_PATHS TRITON_SWAP_MIR
    TRITON_SWAP_MIR_ENABLE_MISCHED TRITON_USE_META_WS""".split()
)
# These say where torch caches, how it logs or how many workers it uses, which differs between machines and does
# not change the code. A hit needs no C++ compiler, so which one is left out too. A name that is not here counts.
_IRRELEVANT_VARIABLES = frozenset(
    """TORCHDYNAMO_REPRO_AFTER TORCHDYNAMO_REPRO_FORWARD_ONLY TORCHDYNAMO_REPRO_IGNORE_NON_FP TORCHDYNAMO_REPRO_LEVEL
    TORCHDYNAMO_VERBOSE TORCHINDUCTOR_AUTOGRAD_CACHE TORCHINDUCTOR_AUTOGRAD_CACHE_ALLOW_CUSTOM_AUTOGRAD
    TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE TORCHINDUCTOR_AUTOHEURISTIC_LOG_PATH TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE
    TORCHINDUCTOR_BUNDLED_AUTOTUNE_REMOTE_CACHE TORCHINDUCTOR_BUNDLE_TRITON_INTO_FX_GRAPH_CACHE TORCHINDUCTOR_CACHE_DIR
    TORCHINDUCTOR_CACHE_DUMP_FILE_PATH TORCHINDUCTOR_CK_DIR TORCHINDUCTOR_COMPILE_THREADS
    TORCHINDUCTOR_COMPILE_WORKER_WAIT_TIMEOUT TORCHINDUCTOR_COMPILE_WORKER_WATCHDOG_INTERVAL
    TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS TORCHINDUCTOR_CUTLASS_DIR TORCHINDUCTOR_FORCE_DISABLE_CACHES
    TORCHINDUCTOR_FX_GRAPH_CACHE TORCHINDUCTOR_FX_GRAPH_CACHE_DEFAULT TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE
    TORCHINDUCTOR_NON_BLOCKING_REMOTE_CACHE_WRITE TORCHINDUCTOR_REDIS_HOST TORCHINDUCTOR_REDIS_PORT
    TORCHINDUCTOR_REDIS_URL TORCHINDUCTOR_TRITON_PROTON_OUTPUT_DIR TORCHINDUCTOR_WORKER_LOGPATH
    TORCHINDUCTOR_WORKER_START TORCHINDUCTOR_WORKER_SUPPRESS_LOGGING TORCH_COMPILE_CPROFILE TORCH_COMPILE_DEBUG
    TORCH_COMPILE_DEBUG_DIR TORCH_COMPILE_DEBUG_EXTEND TORCH_COMPILE_DEBUG_MAX_EVENTS TORCH_COMPILE_DEBUG_SAVE_REAL
    TORCH_COMPILE_FORCE_DISABLE_CACHES TORCH_COMPILE_JOB_ID TORCH_COMPILE_WORKER_MODE
    TORCH_DYNAMO_GC_GEN2_THRESHOLD_DURING_COMPILE TORCH_DYNAMO_RUN_GC_AFTER_COMPILE CUTLASS_PATH
    CUTEDSL_CACHE_DIR""".split()
)
_IRRELEVANT_SETTINGS = frozenset(
    """autograd_cache_allow_custom_autograd_functions autograd_cache_normalize_inputs autoheuristic_log_path
    autotune_local_cache autotune_remote_cache base_dir bundle_triton_into_fx_graph_cache bundled_autograd_cache
    bundled_autotune_remote_cache bypass_autograd_cache_key compile_threads compile_worker_mode
    compile_worker_wait_timeout compile_worker_watchdog_interval_seconds cpp.cxx cpp_cache_precompile_headers cprofile
    cuda.binary_remote_cache_force_write cuda.cuda_cxx cuda.cutlass_dir cuda.upload_to_binary_remote_cache
    cuda.use_binary_remote_cache cutlass.binary_remote_cache_force_write cutlass.cutlass_dir
    cutlass.upload_to_binary_remote_cache cutlass.use_binary_remote_cache debug_dir_root disable_progress
    xpu.cutlass_dir
    enable_autograd_cache enable_remote_autograd_cache force_autograd_cache force_disable_caches fx_graph_cache
    fx_graph_remote_cache gc_gen2_threshold_during_compile global_cache_dir job_id log_compilation_metrics log_file_name
    log_graph_in_out_metadata log_tlparse memory_budget_pareto_dir non_blocking_remote_cache_write
    reorder_sink_verbose_logging repro_after repro_forward_only repro_ignore_non_fp repro_level repro_tolerance
    rocm.rocm_home run_gc_after_compile strict_autograd_cache torchinductor_worker_logpath triton.proton_output_dir
    verbose verbose_progress worker_log_path worker_start_method worker_suppress_logging""".split()
)


def is_relevant_setting(name: str) -> bool:
    return name not in _IRRELEVANT_SETTINGS and name.partition(".")[0] != "trace"


def setting_outside_the_key(owner: Any, name: str) -> tuple[str, str] | None:
    """Return the module and the full name of a setting that no key holds, if `owner.name` is one."""
    if issubclass(type(owner), _config_module.SubConfigProxy):
        owner, name = owner._config, owner._prefix + name
    is_setting = issubclass(type(owner), _config_module.ConfigModule) and name in owner._config
    return (owner.__name__, name) if is_setting and not is_relevant_setting(name) else None


def is_relevant_variable(name: str) -> bool:
    return name in TRITON_VARIABLES or (name.startswith(VARIABLE_PREFIXES) and name not in _IRRELEVANT_VARIABLES)


def changed() -> dict[str, object]:
    """Return each relevant setting that differs from its default, by its dotted name."""
    # Where settings are not local to a thread, those of another thread's compile must not be taken for ours.
    dynamo = None if private.CONFIGS_ARE_PER_THREAD else sys.modules.get("torch._dynamo.convert_frame")
    with getattr(dynamo, "compile_lock", contextlib.nullcontext()):
        switches = {name: if_imported(name) for name in _SWITCHES}
        switches[_NUMPY_DTYPES] = _numpy_dtypes_unless_configured()
        return dict(_differences_from_defaults()) | {name: value for name, value in switches.items() if value}


def _numpy_dtypes_unless_configured() -> object:
    """Return the default dtypes of traced numpy, or None if they are what torch's config says.

    torch takes them from its config only once, and a program can set them afterwards.
    """
    dtypes, config = if_imported(_NUMPY_DTYPES), sys.modules.get("torch._dynamo.config")
    names = [getattr(config, f"numpy_default_{kind}", "") for kind in ("float", "complex", "int")]
    return None if dtypes == tuple(getattr(torch, name, None) for name in names) else dtypes


def names() -> set[str]:
    """Return the names of the settings in every config of torch's that is imported."""
    configs = (module for module in list(sys.modules.values()) if issubclass(type(module), _config_module.ConfigModule))
    return {name for config in configs for name in config._config}


def change(setting: str, value: object) -> None:
    """Give a setting a value. `setting` is named as `changed` names it."""
    module = next((module for module in MODULES if setting.startswith(f"{module}.")), setting.rpartition(".")[0])
    setattr(importlib.import_module(module), setting.removeprefix(f"{module}."), value)


def _differences_from_defaults() -> Iterator[tuple[str, object]]:
    unset = _config_module._UNSET_SENTINEL
    variables = tuple((name, os.environ[name]) for name in os.environ if is_relevant_variable(name))
    for module_name in MODULES:
        entries = if_imported(f"{module_name}._config") or {}
        fresh = _defaults_now(module_name, variables) if entries else {}
        for name, entry in entries.items():
            value, default = entry.user_override, default_of(entry)
            if type(value) is ContextVar:
                value = value.get()
            if value is unset or entry.env_value_force is not unset:
                value = default
            default = fresh.get(name, default)
            if value is not default and value != default and is_relevant_setting(name):
                yield f"{module_name}.{name}", value


@contextlib.contextmanager
def staying_unset() -> Iterator[None]:
    """Leave the settings that are unset before the block unset after it, unless the block has changed their values.

    When a patch of a config ends, torch sets the old value. From torch 2.14, traced code that reads the setting can
    tell that from an unset one, and so would differ in a process that has not compiled.
    """
    unset = _config_module._UNSET_SENTINEL
    entries = (entry for name in MODULES for entry in (if_imported(f"{name}._config") or {}).values())
    variables = [(entry.user_override, default_of(entry)) for entry in entries if type(default_of(entry)) is bool]
    variables = [(each, default) for each, default in variables if type(each) is ContextVar and each.get() is unset]
    try:
        yield
    finally:
        for variable, default in variables:
            if variable.get() is default:
                variable.set(unset)


def default_of(entry: Any) -> object:
    """Return the value that a config's entry has if the program does not set it."""
    for value in (entry.env_value_force, entry.env_value_default, entry.default):
        if value is not _config_module._UNSET_SENTINEL:
            return value
    return None  # it is an alias


class _WithoutInstalling(dict[str, Any]):
    """The globals for running a config module again, in which `install_config_module` does nothing."""

    def __setitem__(self, name: str, value: object) -> None:
        super().__setitem__(name, (lambda module: None) if value is _config_module.install_config_module else value)


@functools.lru_cache(maxsize=64)
def _defaults_now(module_name: str, variables: tuple[tuple[str, str], ...]) -> dict[str, object]:
    """Return the defaults that a config would have if it were imported now.

    A config reads its variables when it is imported, and they may have changed since. So its code is run again.
    """
    module: Any = sys.modules[module_name]
    scope = _WithoutInstalling(__name__=module_name, __package__=module.__package__, __file__=module.__file__)
    exec(module.__spec__.loader.get_code(module_name), scope)
    found = {}
    for name, entry in module._config.items():
        first, *rest = name.split(".")
        value = scope.get(first)
        for part in rest:
            value = getattr(value, part, None)
        if isinstance(value, _config_module._Config):
            value.value_type = entry.value_type  # installing takes it from the annotation
            # Only some releases of torch pass an entry its name.
            argument_count = type(entry).__init__.__code__.co_argcount - 1
            value = default_of(type(entry)(*(value, name)[:argument_count]))
        if first in scope and type(value) in (bool, int, float, str, type(None)) and os.sep not in str(value):
            found[name] = value
    return found


def inductor_folder() -> str:
    return importlib.import_module("torch._inductor.runtime.cache_dir_utils").cache_dir()


def registered_backends() -> list[str]:
    return importlib.import_module("torch._dynamo").list_backends(exclude_tags=())


def backend_named(name: object) -> Any:
    return importlib.import_module("torch._dynamo").lookup_backend(name)


def is_graph_pass(factor: str) -> bool:
    """Say whether a factor is a custom pass that Inductor runs through `GraphTransformObserver`, under that name."""
    return bool(re.search(r"(pre_grad_custom|(post_grad|joint)_custom_(pre|post))_pass('])?$", factor))


def inductor_options() -> list[str]:
    return importlib.import_module("torch._inductor").list_options()


def is_inductor_option(name: str) -> bool:
    """Say whether Inductor knows an option.

    Importing Inductor's config takes a second, so that is done only for a name that its source lacks.
    """
    source = pathlib.Path(torch.__file__).with_name("_inductor") / "config.py"
    text = source.read_text(encoding="utf-8") if source.exists() else ""
    assignment = rf"^\s*{re.escape(name.rpartition('.')[2])}\s*[:=]"
    return bool(re.search(assignment, text, re.M)) or name in inductor_options()


def may_freeze(options: dict[str, Any]) -> bool:
    """Say whether Inductor's `freezing` is on for a compile with these options, so that it needs the weights."""
    configured = if_imported("torch._inductor.config.freezing") or os.environ.get("TORCHINDUCTOR_FREEZING") == "1"
    return bool(options.get("freezing", configured))


def has_dynamic_threads() -> bool:
    return importlib.import_module("torch._inductor.config").cpp.dynamic_threads


def has_caching_allocator() -> bool:
    """Say whether CUDA's caching allocator is on, asking as Inductor does before it makes a CUDA graph.

    A release of torch that cannot be asked makes one anyway, so there the answer is yes.
    """
    return getattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)()


def attention_order() -> list[int]:
    return [int(backend) for backend in torch._C._get_sdp_priority_order()]


@functools.cache
def settle_attention_order(device: torch.device) -> None:
    """Have torch choose an attention backend once. On some GPUs its first choice reorders them for good.

    A cold process would do that while it traces, and a warm one never, so their keys would part from there on.
    """
    had_math = torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(True)  # so that there is something to choose
    try:
        with torch.utils._python_dispatch._disable_current_modes():
            query = torch.empty(0, 1, 1, 8, device=device)
            torch._fused_sdp_choice(query, query, query)
    finally:
        torch.backends.cuda.enable_math_sdp(had_math)
