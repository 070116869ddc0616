"""Let a program see the process that torch.compile would leave, although its compiler has not been imported.

Note [As if the compiler were imported]
`torch.compile` imports the compiler, which takes seconds and changes the process. Programs rely on that unawares:

    model = torch.compile(model)
    torch._functorch.config.activation_memory_budget = 0.5    # `import torch` alone does not bring this module
    Bernoulli(logits=model(x)).log_prob(pixels)               # torch.compile has turned the check of `pixels` off

A change that costs nothing is made at once, where torch makes it. Any other is made when the program first looks
for it: a missing submodule or op is imported then, and so is the compiler when `torch.load` needs what that allows.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import os
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import _weights_only_unpickler
from torch.distributions import Distribution

from magicache.startup.import_hook import after_import
from magicache.state import operators
from magicache.torch_compat import frame_hook
from magicache.torch_compat.private import TORCH_FOLDER, OpNamespace
from magicache.torch_compat.releases import if_imported

IsProgram = Callable[[CodeType], bool]  # says whether code is the program's, and not a library's

# A compile imports these. Each is imported alone when the program names it, as most are far quicker than the compiler.
SUBMODULES = frozenset(
    """concurrent.futures.process ctypes.util ctypes.wintypes email.headerregistry html.entities importlib.readers
    multiprocessing.queues multiprocessing.synchronize xml.etree xml.etree.ElementTree
    torch._export.db torch._functorch.config torch._subclasses.schema_check_mode
    torch.ao.quantization.backend_config torch.ao.quantization.fx torch.distributed._functional_collectives
    torch.distributed.fsdp torch.distributed.nn torch.distributed.tensor torch.distributed.tensor.experimental
    torch.export._trace torch.export._unlift torch.export.pt2_archive
    torch.fx.experimental.optimization torch.fx.experimental.recording
    torch.fx.experimental.symbolic_shapes torch.fx.experimental.validator torch.fx.passes.fake_tensor_prop
    torch.fx.passes.graph_transform_observer torch.nn.attention.flex_attention torch.utils.cpp_extension
    torch.utils.file_baton torch.utils.flop_counter torch.utils.mkldnn torch.utils.module_tracker""".split()
)
# Importing the compiler defines ops in these namespaces.
OP_NAMESPACES = frozenset(
    """_c10d_functional _dtensor _inductor_test c10d_functional flex_lib fsdp onnx onnx_symbolic prims
    quantized_decomposed streams symm_mem""".split()
)
_COMPILER = ("torch._dynamo.repro.after_dynamo", "torch._inductor.compile_fx", "torch._inductor.compiler_bisector")
_PATCHER = "torch._dynamo.eval_frame.TorchPatcher"
_CACHE_FOLDER_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_RECURSION_LIMIT = 3000 if torch.__version__ >= "2.16" else 2000


@functools.cache
def prepare_process(is_programs: IsProgram) -> None:
    """Do what the first call of torch.compile does to the process. See Note [As if the compiler were imported]."""
    _turn_off_checks_of_distributions()
    _name_cache_folder()
    _supply_submodules(is_programs)
    _supply_operators(is_programs)
    _supply_safe_globals()


def raise_recursion_limit() -> None:
    """Raise the recursion limit as Inductor does when it compiles a graph. Inductor never lowers it again."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))


def _import_compiler() -> None:
    for name in _COMPILER:
        importlib.import_module(name)


def _turn_off_checks_of_distributions() -> None:
    """Turn off the argument checks of distributions, as Dynamo does once in a process.

    A later miss, which imports Dynamo, must leave alone what the program has chosen since.
    """
    if patcher := if_imported(_PATCHER):
        patcher.patch()
    else:
        Distribution.set_default_validate_args(False)
        after_import(_PATCHER.rpartition(".")[0], _patch_torch_but_keep_checks)


def _patch_torch_but_keep_checks() -> None:
    patcher = if_imported(_PATCHER)
    patch_torch = patcher.patch

    @functools.wraps(patch_torch)
    def patch() -> None:
        chosen = Distribution._validate_args
        patch_torch()
        Distribution._validate_args = chosen

    patcher.patch = staticmethod(patch)


def inductor_cache_folder() -> str:
    """Return Inductor's cache folder. The module that knows its default is run alone, without its package."""
    if chosen := os.environ.get(_CACHE_FOLDER_VARIABLE):
        return os.path.abspath(chosen)
    module = ModuleType("cache_dir_utils")
    path = f"{TORCH_FOLDER}_inductor/runtime/cache_dir_utils.py"
    importlib.machinery.SourceFileLoader(module.__name__, path).exec_module(module)
    return module.default_cache_dir()


def _name_cache_folder() -> None:
    """Set the variable that names Inductor's cache folder, as importing Dynamo does."""
    with contextlib.suppress(OSError, KeyError):  # there is no temporary folder, or the user has no name
        os.environ.setdefault(_CACHE_FOLDER_VARIABLE, inductor_cache_folder())


def _supply_submodules(is_programs: IsProgram) -> None:
    """Give each package a `__getattr__` that finds the submodules which torch.compile would have imported."""
    parents = {name.rpartition(".")[0] for name in SUBMODULES}
    supplied: set[str] = set()

    def supply_imported_packages() -> None:
        names = [name for name in list(sys.modules) if name.startswith("torch.")]
        for name in {"torch", *names, *parents} - supplied:
            package = sys.modules.get(name)
            if type(package) is ModuleType and "__path__" in vars(package):
                supplied.add(name)
                vars(package).setdefault("__getattr__", _submodule_getter(package, is_programs))

    supply_imported_packages()
    for name in (parents | {"torch._dynamo", "torch._inductor"}) - supplied:
        after_import(name, supply_imported_packages)


def _submodule_getter(package: ModuleType, is_programs: IsProgram) -> Callable[[str], Any]:
    def __getattr__(name: str) -> Any:
        # `from package import name` asks first, and then imports it. Libraries import what they need.
        if name[:2] != "__" and is_programs(sys._getframe(1).f_code):
            _import_submodule(package, name)
        if name not in vars(package):
            raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")
        return vars(package)[name]

    frame_hook.shield(__getattr__.__code__)
    return __getattr__


def _import_submodule(package: ModuleType, name: str) -> None:
    """Import a submodule if torch.compile would have. For an unlisted one, only importing the compiler tells."""
    full_name = f"{package.__name__}.{name}"
    if full_name in sys.modules or not importlib.machinery.PathFinder.find_spec(full_name, package.__path__):
        return
    if full_name in SUBMODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(full_name)
    elif full_name.startswith("torch."):
        _import_compiler()


def _supply_operators(is_programs: IsProgram) -> None:
    find_op = OpNamespace.__getattr__

    def __getattr__(namespace: Any, name: str) -> Any:
        try:
            return find_op(namespace, name)
        except AttributeError:
            is_op = namespace.name in OP_NAMESPACES and name[:2] != "__"
            if not (is_op and is_programs(sys._getframe(1).f_code)):
                raise
        with contextlib.suppress(AttributeError):
            return operators.load(f"{namespace.name}.{name}")
        _import_compiler()
        return find_op(namespace, name)

    frame_hook.shield(__getattr__.__code__)
    OpNamespace.__getattr__ = functools.wraps(find_op)(__getattr__)


class _AllowedGlobals(dict[str, object]):
    """The classes that `torch.load` may make. Importing the compiler adds those of jagged tensors and DTensors."""

    def __contains__(self, name: object) -> bool:
        if not super().__contains__(name) and str(name).startswith("torch."):
            _import_compiler()
            self.update(_weights_only_unpickler._get_user_allowed_globals())
        return super().__contains__(name)


def _supply_safe_globals() -> None:
    allowed = _weights_only_unpickler._get_user_allowed_globals
    _weights_only_unpickler._get_user_allowed_globals = functools.wraps(allowed)(lambda: _AllowedGlobals(allowed()))
    frame_hook.shield(_AllowedGlobals.__contains__.__code__)
