"""Where torch defines each private name that magicache reads from an object, and not through a dotted path."""

# A class or a module of torch's -> its attributes, or those that its code sets on its instances or on other objects.
HOMES = {
    "torch:Tensor": "_base _cdata _make_subclass _version",
    "torch.library:Library": "_register_effectful_op",
    "torch.nn:Module": """_backward_hooks _backward_pre_hooks _buffers _call_impl _forward_hooks
        _forward_hooks_always_called _forward_hooks_with_kwargs _forward_pre_hooks _forward_pre_hooks_with_kwargs
        _modules _parameters _replicate_for_data_parallel _wrapped_call_impl""",
    "torch.nn.modules.lazy:LazyModuleMixin": "_infer_parameters _initialize_hook",
    "torch.nn.parameter": "_is_param",
    "torch.optim:Adam": "_init_group",
    "torch.autograd.forward_ad": "_current_level",
    "torch.autograd.function:BackwardCFunction": "_compiled_autograd_key _materialize_non_diff_grads",
    "torch.distributions:Distribution": "_validate_args",
    "torch.fx:Graph": "_codegen",
    "torch.fx._lazy_graph_module:_LazyGraphModule": "_lazy_forward",
    "torch.utils._config_module": "_UNSET_SENTINEL _config _prefix",
    "torch._weights_only_unpickler": "_get_user_allowed_globals",
    "torch._C": "_cuda_cudaCachingAllocator_is_enabled",
    "torch._C._dynamo.eval_frame": "_FrameAction _FrameExecStrategy _debug_get_cache_entry_list",
    "torch._ops:OpOverload": "_dispatch_cache _name _namespace _opname _overloadname _schema",
    "torch._ops:OpOverloadPacket": "_dir _qualified_op_name",
    "torch._ops": "_op_dk",
    "torch._library.custom_ops:CustomOpDef": """_abstract_fn _backend_fns _backward_fn _disabled_kernel _init_fn
        _qualname _setup_context_fn _torch_dispatch_fns _vmap_fn""",
    "torch._guards:Source": "_name_template",
    "torch._higher_order_ops.flat_apply": "_ConstantFunction",
    "torch._dynamo.convert_frame": "_id",
    "torch._dynamo.decorators": """_dynamo_forbidden _dynamo_marked_constant _dynamo_marked_static
        _dynamo_static_input_type _dynamo_weak_dynamic_indices _has_dynamo_dim_marking _specialize_on""",
    "torch._dynamo.eval_frame": """_create_wrapped_callback _get_or_add_example_inputs _load_aot_compiled_module
        _save_aot_compiled_module _aot_compile _torchdynamo_disable _torchdynamo_inline _torchdynamo_orig_callable
        _torchdynamo_wrapper_id""",
    "torch._dynamo.metrics_context:MetricsContext": "_on_exit",
    "torch._dynamo.output_graph": """_clear_modes_wrapper _current_tx _dynamo_source _make_fn _param_name_to_source
        _tf_disabled_wrapper _tf_subclass_disabled_wrapper""",
    "torch._dynamo.variables.functions": "_create_nested_fn _get_polyfill_handlers",
    "torch._dynamo.variables.higher_order_ops": "_checkpoint_context_fn",
    "torch._dynamo.variables.lazy:LazyVariableTracker": "_cache",
    "torch._functorch.aot_autograd": "_boxed_call",
    "torch._inductor.standalone_compile:CompiledArtifact": "_compiled_fn",
    "torch._functorch._aot_autograd.runtime_wrappers": """_dynamo_propagated_dynamic_indices
        _should_disable_saved_tensors_hooks""",
    "torch._inductor.codecache": "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR",
    "torch._inductor.cpu_vec_isa:VecISA": "_avx_code",
    "torch._inductor.lowering": "_is_fallback_handler",
    "torch._inductor.output_code": "_defers_input_alignment _triton_bundle _wrap_compiled_regions",
    "torch._inductor.runtime.static_triton_launcher": "_launch_kernel _load_kernel",
    "torch._inductor.runtime.triton_heuristics": "_cache_eligible _is_static",
    "torch.cuda": "_DeviceGuard",
    "torch.distributed:ProcessGroup": "_get_backend_name",
    "torch.distributed.distributed_c10d": """_device_types _get_backend
        _get_default_store _resolve_process_group
        _new_process_group_helper _set_default_timeout _store_based_barrier _timeout _world""",
    "torch.distributed.device_mesh": """_coordinate_on_dim _device_type _dim_group_names _flatten_mapping
        _flatten_rank_map _get_root_mesh _hash _init_backend _layout _mesh_dim_names _pg_registry _preserve_rank_order
        _rank _rank_map _root_mesh _thread_id""",
    "torch.distributed._mesh_layout": "_FlatLayout _MeshLayout",
    "torch.distributed.tensor": "_dtensor_spec _random",
    "torch.distributed.tensor._redistribute": "_gen_transform_infos",
    "torch.distributed.tensor:DTensor": "_op_dispatcher _spec",
    "torch.distributed.tensor._dtensor_spec:DTensorSpec": "_check_equals",
    "torch.distributed.tensor._random": "_rng_tracker",
}
# Names that only some of the supported releases have -> the first and the last that must. The code allows for that.
SPANS = {
    **dict.fromkeys(("_FastCudaLauncher", "_FlatLayout", "_defers_input_alignment"), (13, 99)),
    **dict.fromkeys(("_dynamo_propagated_dynamic_indices", "_has_dynamo_dim_marking", "_make_fn"), (13, 99)),
    **dict.fromkeys(("_cache_eligible", "_cuda_cudaCachingAllocator_is_enabled"), (13, 99)),
    **dict.fromkeys(("_clear_modes_wrapper", "_tf_subclass_disabled_wrapper", "_is_fake_tensor"), (16, 99)),
    "_tf_disabled_wrapper": (13, 14),
    "_set_default_timeout": (11, 13),
    **dict.fromkeys(("graph_tree_backend", "_collective_config", "_preserve_rank_order"), (16, 99)),
    "cudagraph_conditional_nodes": (13, 99),
}
ONLY_WITH_CUDA = {"_FastCudaLauncher", "_StaticCudaLauncher", "_cuda_cudaCachingAllocator_is_enabled"}
# Of Triton, einops and spmd_types.
OF_OTHER_PACKAGES = {"_allocation", "_allocator", "_backends", "_type2backend", "_local_type", "_partition_spec"}
# Strings with which the name of a module is only compared.
PREFIXES = {"torch._", "torch._dynamo.variables.distr"}
# Pieces of names, and the names of packages and of namespaces of ops, which are only ever compared with.
NOT_LOOKED_UP = set(
    """_Config _api _at_ _c10d_functional _c10d_functional_autograd _checkpoint _cubin_path _custom_
    _data_parallel_utils _dtensor _dynamo_ _export _functional_collectives _functorch _global_ _indices _inductor_test
    _marked_static _native _pass _path _quantized _sdp _sdp_enabled _static_input_type _subclasses _trace
    _unlift""".split()
)
