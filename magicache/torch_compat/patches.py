"""Every change that magicache makes to torch while it compiles or loads, and the one way to make and undo them.

Note [Patches]
A patch lasts for one `with` block, and a replaced function stays as it was for all other threads:

    with patched("inductor's graphs", fx_codegen_and_compile=hook):    # the rows of that group
        ...                                                            # torch calls hook(original, *args)

Patches are made under Dynamo's compile lock, so two threads never undo each other's. A child that is
forked meanwhile does not get the thread that would undo them, so it undoes them itself.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

from magicache.torch_compat.undo import undoing

GIVEN: Any = object()  # by the caller of `patched`, under the last part of the name
_AOT = "torch._functorch._aot_autograd"
_OF_INSTANCES = ("ConstDictVariable.items",)  # any other name must be there, or its hook would never be called

# Group -> rows of module, name and new value. `Class.*name` is that name in each subclass that defines it.
PATCHES: dict[str, list[tuple[str, str, Any]]] = {
    # Guards that Dynamo leaves out to save time. With them, a cold process notices what a warm one does.
    "all guards": [
        ("torch._dynamo.config", "skip_nnmodule_hook_guards", False),
        ("torch._dynamo.config", "skip_guards_on_constant_func_defaults", False),
        ("torch._dynamo.config", "_unsafe_skip_fsdp_module_guards", False),
        ("torch._dynamo.config", "guard_nn_modules", True),
    ],
    "whole graph under DDP": [("torch._dynamo.config", "optimize_ddp", False)],
    "trace": [
        ("torch._dynamo.guards", "CheckFunctionManager.compile_check_fn", GIVEN),
        ("torch._dynamo.symbolic_convert", "InstructionTranslator.run", GIVEN),
        ("torch._dynamo.symbolic_convert", "InliningInstructionTranslator.build_inline_tracer", GIVEN),
        ("torch._dynamo.variables.functions", "invoke_and_store_as_constant", GIVEN),
    ],
    "graph breaks": [("torch._dynamo.output_graph", "OutputGraph.compile_subgraph", GIVEN)],
    "reads": [
        ("torch._dynamo.variables.builder", "VariableBuilder.__call__", GIVEN),
        ("torch._dynamo.symbolic_convert", "InstructionTranslatorBase.load_builtin_from_argval", GIVEN),
        ("torch._dynamo.symbolic_convert", "InstructionTranslatorBase.*dispatch_table", GIVEN),
        ("torch._dynamo.variables", "VariableTracker.*call_function", GIVEN),
    ],
    "dict reads": [
        ("torch._dynamo.variables.dicts", "ConstDictVariable.items", GIVEN),
        ("torch._dynamo.variables.dicts", "ConstDictVariable.__contains__", GIVEN),
        ("torch._dynamo.variables.dicts", "ConstDictVariable.install_dict_contains_guard", GIVEN),
        ("torch._dynamo.variables.dicts", "ConstDictVariable.getitem_const_raise_exception_if_absent", GIVEN),
    ],
    "untraced code": [
        ("torch._dynamo.utils", "run_node", GIVEN),
        ("torch._dynamo.variables.functions", "PolyfilledFunctionVariable.call_function", GIVEN),
        ("torch._subclasses.fake_tensor", "FakeTensorMode.from_tensor", GIVEN),
        ("torch._subclasses.fake_tensor", "FakeTensorMode.dispatch", GIVEN),
    ],
    "untraced code in Inductor": [
        ("torch._inductor.constant_folding", "ConstantFolder.call_function", GIVEN),
        ("torch._inductor.compile_fx", "fx_codegen_and_compile", GIVEN),
        ("torch.fx.passes.graph_transform_observer", "GraphTransformObserver.apply_gm_pass", GIVEN),
        ("torch.fx.passes.graph_transform_observer", "GraphTransformObserver.apply_graph_pass", GIVEN),
    ],
    "untraced code in AOTAutograd": [
        ("torch._functorch.aot_autograd", "aot_stage2_compile", GIVEN),
        ("torch._subclasses.functional_tensor", "FunctionalTensorMode.__torch_dispatch__", GIVEN),
    ],
    # With our key in their tag, whatever made us miss makes torch's caches miss too.
    "tag": [("torch.compiler.config", "cache_key_tag", GIVEN)],
    "backward at once": [
        ("torch._functorch.config", "force_non_lazy_backward_lowering", True),
        (f"{_AOT}.graph_compile", "collect_bw_donated_buffer_idxs", GIVEN),
    ],
    "donation": [("torch._inductor.graph", "get_donated_idxs", GIVEN)],  # see Note [Donated buffers]
    "compilers": [("torch._dynamo.backends.common", "AotAutograd.__call__", GIVEN)],
    "constant folding": [("torch._inductor.constant_folding", "ConstantFolder.call_function", GIVEN)],
    "no AOTAutograd cache": [
        ("torch._functorch.config", "enable_autograd_cache", False),
        ("torch._functorch.config", "enable_remote_autograd_cache", False),
    ],
    "no graph cache": [
        ("torch._inductor.config", "fx_graph_cache", False),
        ("torch._inductor.config", "fx_graph_remote_cache", False),
    ],
    "as the user set it": [
        ("torch._functorch.config", "bundled_autograd_cache", GIVEN),
        ("torch._functorch.config", "force_autograd_cache", GIVEN),
    ],
    # Have AOTAutograd make a self-contained cache entry, but neither look for one nor write one.
    "bundled entry": [
        ("torch._functorch.config", "bundled_autograd_cache", True),
        ("torch._functorch.config", "force_autograd_cache", True),
        ("torch._functorch.aot_autograd", "should_use_local_autograd_cache", lambda *args: True),
        (f"{_AOT}.autograd_cache", "autograd_cache_key", lambda *args, **kwargs: ("magicache", [])),
        (f"{_AOT}.autograd_cache", "AOTAutogradCache._lookup", lambda *args, **kwargs: None),
        (f"{_AOT}.autograd_cache", "AOTAutogradCache.save", lambda *args, **kwargs: None),
        # Only compiled autograd reads this copy of the backward, and making it fails for some graphs.
        (f"{_AOT}.graph_compile", "serialize_graph_module", lambda *args: None),
    ],
    "inductor's graphs": [("torch._inductor.compile_fx", "fx_codegen_and_compile", GIVEN)],
    "CUDA graphs": [
        ("torch._inductor.compile_fx", "cudagraphify", GIVEN),
        ("torch._inductor.output_code", "maybe_handle_backward_generation", GIVEN),
    ],
    "C++ builds": [("torch._inductor.codecache", "CppPythonBindingsCodeCache.load_pybinding_async", GIVEN)],
    "kernels": [
        ("torch._inductor.codecache", "PyCodeCache.load_by_key_path", GIVEN),
        ("torch._inductor.async_compile", "AsyncCompile.triton", GIVEN),
        ("torch._inductor.cpu_vec_isa", "VecISA.check_build", GIVEN),
    ],
    "graph in ATen": [("torch._functorch.aot_autograd", "aot_stage2_compile", GIVEN)],
    "a level of CPU": [
        ("torch._inductor.config", "cpp.simdlen", GIVEN),
        ("torch._inductor.cpp_builder", "_get_optimization_cflags", GIVEN),
    ],
    "no compile workers": [("torch._inductor.config", "compile_threads", 1)],
    "load": [
        ("torch._inductor.config", "triton.cudagraphs", GIVEN),
        # This only keys torch's remote cache of tuning results, but it starts Triton, which needs a C compiler.
        ("torch._inductor.runtime.autotune_cache", "inductor_meta_from_config", lambda *args: {}),
    ],
}


@contextlib.contextmanager
def patched(*groups: str, **given: Any) -> Iterator[None]:
    """See Note [Patches]. For a row with `*`, `given` has a function from the old value to the new one."""
    from unittest import mock

    from torch._dynamo.convert_frame import compile_lock

    from magicache.torch_compat.settings import ARE_PER_THREAD

    with compile_lock, undoing() as shared, contextlib.ExitStack() as own:
        for module, path, value in (row for group in groups for row in PATCHES[group]):
            new = given[path.rpartition(".")[2].lstrip("*")] if value is GIVEN else value
            if module.endswith(".config"):
                (own if ARE_PER_THREAD else shared).enter_context(importlib.import_module(module).patch(path, new))
                continue
            for owner, name in targets(module, path):
                old = inspect.getattr_static(owner, name, None)
                replacement = new(old) if "*" in path else _for_this_thread(old, new) if callable(new) else new
                shared.enter_context(mock.patch.object(owner, name, replacement, create=path in _OF_INSTANCES))
        yield


def targets(module: str, path: str) -> list[tuple[Any, str]]:
    """The owner and the name of each attribute that a row replaces."""
    cls, _, name = path.rpartition(".")
    owner = getattr(importlib.import_module(module), cls) if cls else importlib.import_module(module)
    if not name.startswith("*"):
        return [(owner, name)]
    # A lazy variable only hands a call on.
    return [(sub, name[1:]) for sub in _subclasses(owner) if name[1:] in vars(sub) and "Lazy" not in sub.__name__]


def _subclasses(cls: Any) -> list[Any]:
    return list(dict.fromkeys(found for child in cls.__subclasses__() for found in (child, *_subclasses(child))))


def _for_this_thread(old: Any, hook: Callable[..., Any]) -> Any:
    original, thread = getattr(old, "__func__", old), get_ident()

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs) if get_ident() == thread else original(*args, **kwargs)

    replacement.__wrapped__ = original  # type: ignore[attr-defined]
    return type(old)(replacement) if isinstance(old, staticmethod | classmethod) else replacement
