"""Which of the compiler's settings and environment variables can change the code that it makes."""

VARIABLE_PREFIXES = (
    *("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_COMPILE", "TORCH_DYNAMO_", "TORCH_DISTRIBUTED_COMPILE"),
    *("PYTORCH_REORDER_", "PYTORCH_SINK_", "UNSAFE_SKIP_", "FAKE_ALLOW_", "CPP_FAKETENSOR"),
    *("CUTLASS_", "CUTEDSL_", "FLYDSL_", "ENABLE_PERSISTENT_TMA", "ENABLE_TEMPLATE_", "ENABLE_TMA_", "ENABLE_XPU_"),
    *("ENABLE_HOST_SIDE_TMA", "TORCH_CACHING_PRECOMPILE", "TORCH_STRICT_PRECOMPILE"),
)
# Triton's are listed one by one, as other software has its prefix: Kubernetes sets TRITON_SERVICE_HOST, for one.
TRITON_VARIABLES = frozenset(
    """AMDGCN_ANALYZE_SMALL_TENSOR_RANGE AMDGCN_SCALARIZE_PACKED_FOPS AMDGCN_USE_BUFFER_ATOMICS
    AMDGCN_USE_BUFFER_OPS DISABLE_LLVM_OPT DISABLE_MMA_V3 DISABLE_MMA_V5 DISABLE_PTXAS_OPT
    PTXAS_OPTIONS TRITON_ALLOW_NON_CONSTEXPR_GLOBALS TRITON_COMPILE_IQ_APPLY TRITON_DEBUG
    TRITON_DEFAULT_FP_FUSION TRITON_DISABLE_LINE_INFO TRITON_ENABLE_ASAN
    TRITON_ENABLE_EXPERIMENTAL_CONSAN TRITON_F32_DEFAULT TRITON_FORCE_DISABLE_FP_FUSION
    TRITON_FPSAN_HOMOMORPHIC_CASTS TRITON_HIP_USE_ASYNC_COPY TRITON_HIP_USE_BLOCK_PINGPONG
    TRITON_HIP_USE_COEXEC_SCHEDULER TRITON_HIP_USE_EXPERT_SCHEDULING
    TRITON_HIP_USE_IN_THREAD_TRANSPOSE TRITON_INSTRUMENTATION_MODE TRITON_INTERPRET
    TRITON_KERNEL_OVERRIDE TRITON_MOCK_PTX_VERSION TRITON_OVERRIDE_ARCH TRITON_PLUGIN_PATHS
    TRITON_SWAP_MIR TRITON_SWAP_MIR_ENABLE_MISCHED TRITON_USE_META_WS""".split()  # noqa: SIM905
)
# These say where torch caches, how it logs or how many workers it uses, which differs between machines and does
# not change the code. A hit needs no C++ compiler, so which one is left out too. A name that is not here counts.
_IRRELEVANT_VARIABLES = frozenset(
    """TORCHDYNAMO_REPRO_AFTER TORCHDYNAMO_REPRO_FORWARD_ONLY TORCHDYNAMO_REPRO_IGNORE_NON_FP
    TORCHDYNAMO_REPRO_LEVEL TORCHDYNAMO_VERBOSE TORCHINDUCTOR_AUTOGRAD_CACHE
    TORCHINDUCTOR_AUTOGRAD_CACHE_ALLOW_CUSTOM_AUTOGRAD TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE
    TORCHINDUCTOR_AUTOHEURISTIC_LOG_PATH TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE
    TORCHINDUCTOR_BUNDLED_AUTOTUNE_REMOTE_CACHE TORCHINDUCTOR_BUNDLE_TRITON_INTO_FX_GRAPH_CACHE
    TORCHINDUCTOR_CACHE_DIR TORCHINDUCTOR_CACHE_DUMP_FILE_PATH TORCHINDUCTOR_CK_DIR
    TORCHINDUCTOR_COMPILE_THREADS TORCHINDUCTOR_COMPILE_WORKER_WAIT_TIMEOUT
    TORCHINDUCTOR_COMPILE_WORKER_WATCHDOG_INTERVAL TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS
    TORCHINDUCTOR_CUTLASS_DIR TORCHINDUCTOR_FORCE_DISABLE_CACHES TORCHINDUCTOR_FX_GRAPH_CACHE
    TORCHINDUCTOR_FX_GRAPH_CACHE_DEFAULT TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE
    TORCHINDUCTOR_NON_BLOCKING_REMOTE_CACHE_WRITE TORCHINDUCTOR_REDIS_HOST TORCHINDUCTOR_REDIS_PORT
    TORCHINDUCTOR_REDIS_URL TORCHINDUCTOR_TRITON_PROTON_OUTPUT_DIR TORCHINDUCTOR_WORKER_LOGPATH
    TORCHINDUCTOR_WORKER_START TORCHINDUCTOR_WORKER_SUPPRESS_LOGGING TORCH_COMPILE_CPROFILE
    TORCH_COMPILE_DEBUG TORCH_COMPILE_DEBUG_DIR TORCH_COMPILE_DEBUG_EXTEND
    TORCH_COMPILE_DEBUG_MAX_EVENTS TORCH_COMPILE_DEBUG_SAVE_REAL TORCH_COMPILE_FORCE_DISABLE_CACHES
    TORCH_COMPILE_JOB_ID TORCH_COMPILE_WORKER_MODE TORCH_DYNAMO_GC_GEN2_THRESHOLD_DURING_COMPILE
    TORCH_DYNAMO_RUN_GC_AFTER_COMPILE CUTLASS_PATH CUTEDSL_CACHE_DIR""".split()  # noqa: SIM905
)
_IRRELEVANT_SETTINGS = frozenset(
    """autograd_cache_allow_custom_autograd_functions autograd_cache_normalize_inputs
    autoheuristic_log_path autotune_local_cache autotune_remote_cache base_dir
    bundle_triton_into_fx_graph_cache bundled_autograd_cache bundled_autotune_remote_cache
    bypass_autograd_cache_key compile_threads compile_worker_mode compile_worker_wait_timeout
    compile_worker_watchdog_interval_seconds cpp.cxx cpp_cache_precompile_headers cprofile
    cuda.binary_remote_cache_force_write cuda.cuda_cxx cuda.cutlass_dir
    cuda.upload_to_binary_remote_cache cuda.use_binary_remote_cache
    cutlass.binary_remote_cache_force_write cutlass.cutlass_dir
    cutlass.upload_to_binary_remote_cache cutlass.use_binary_remote_cache debug_dir_root
    disable_progress enable_autograd_cache enable_remote_autograd_cache force_autograd_cache
    force_disable_caches fx_graph_cache fx_graph_remote_cache gc_gen2_threshold_during_compile
    global_cache_dir job_id log_compilation_metrics log_file_name log_graph_in_out_metadata
    log_tlparse memory_budget_pareto_dir non_blocking_remote_cache_write
    reorder_sink_verbose_logging repro_after repro_forward_only repro_ignore_non_fp repro_level
    repro_tolerance rocm.rocm_home run_gc_after_compile strict_autograd_cache
    torchinductor_worker_logpath triton.proton_output_dir verbose verbose_progress worker_log_path
    worker_start_method worker_suppress_logging""".split()  # noqa: SIM905
)


def is_relevant_setting(name: str) -> bool:
    return name not in _IRRELEVANT_SETTINGS and name.partition(".")[0] != "trace"


def is_relevant_variable(name: str) -> bool:
    return name in TRITON_VARIABLES or (name.startswith(VARIABLE_PREFIXES) and name not in _IRRELEVANT_VARIABLES)
