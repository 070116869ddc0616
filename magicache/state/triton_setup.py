"""Set Triton up as Inductor does, and tell which of NVIDIA's tools it uses. Neither needs an import of Triton.

Note [What Inductor leaves behind]
Inductor sets Triton's allocator whenever it launches a kernel for the first time, also in place of the program's own.
It also sets the variables that name Triton's cache folder, its assembler and its libdevice. A program's own kernels
come to rely on all that:

    def step(x):
        return copy_through_descriptors(x.sin())    # a custom op, whose kernel needs scratch memory

So a hit leaves the same behind.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from magicache.startup.import_hook import after_import
from magicache.state.as_if_imported import inductor_cache_folder

_ALLOCATION = "triton.runtime._allocation"
_TORCH = Path(torch.__file__).absolute().parent
_TORCHS_PTXAS = _TORCH / "bin" / "ptxas"  # which only some builds have
_LIBDEVICE = "TRITON_LIBDEVICE_PATH"
# Each tool by its name among Triton's knobs, with the variable that chooses it.
_TOOLS = {"ptxas": "TRITON_PTXAS_PATH", "ptxas_blackwell": "TRITON_PTXAS_BLACKWELL_PATH", "libdevice_path": _LIBDEVICE}
# With one of these settings Inductor takes the CUDA toolkit's libdevice, in the releases that name it for that.
_EAGER_NUMERICS = ("emulate_precision_casts", "eager_numerics.use_pytorch_libdevice")


def _allocate(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


def _refuse(*arguments: object) -> Any:
    return sys.modules[_ALLOCATION].NullAllocator()(*arguments)


# Triton keeps its allocator for each thread and task. This variable does so until Triton is imported, and then
# takes the place of Triton's own.
_early_allocator: contextvars.ContextVar[Callable[..., Any]] = contextvars.ContextVar("_allocator", default=_refuse)


def set_allocator() -> None:
    """Give the kernels that Triton launches in this thread scratch memory from torch."""
    if set_in_triton := getattr(sys.modules.get(_ALLOCATION), "set_allocator", None):
        set_in_triton(_allocate)
    elif _early_allocator.get() is not _allocate:
        _early_allocator.set(_allocate)
        after_import(_ALLOCATION, _give_triton_our_allocator)


def _give_triton_our_allocator() -> None:
    vars(sys.modules[_ALLOCATION])["_allocator"] = _early_allocator


def set_variables(gpu: int) -> None:
    """Name Triton's cache folder and its assembler, unless the program has. Inductor does so as it builds a kernel."""
    if "TRITON_CACHE_DIR" not in os.environ:
        with contextlib.suppress(KeyError, OSError):  # a user without a name, or no folder for temporary files
            os.environ["TRITON_CACHE_DIR"] = os.path.join(inductor_cache_folder(), "triton", str(gpu))
    if os.access(_TORCHS_PTXAS, os.X_OK):
        os.environ.setdefault(_TOOLS["ptxas"], str(_TORCHS_PTXAS))


def settle_libdevice(options: Mapping[str, object]) -> None:
    """Choose the CUDA toolkit's libdevice now, if a compile with these options of Inductor's would choose it.

    A cold process would do that while it compiles, and a warm one never, so their keys would part from there on.
    """
    wanted = [name for name in _EAGER_NUMERICS if options.get(name, _setting(name))]
    if not wanted or _chosen("libdevice_path") is not None or not torch.version.cuda:
        return
    libdevice = Path(_cuda_home(), "nvvm", "libdevice", "libdevice.10.bc")
    if any(name in _source_of_compile_tasks() for name in wanted) and libdevice.is_file():
        os.environ[_LIBDEVICE] = str(libdevice)


def _setting(name: str) -> object:
    if config := sys.modules.get("torch._inductor.config"):
        return getattr(config, name, None)  # a config takes dotted names too
    return name == "emulate_precision_casts" and os.environ.get("TORCHINDUCTOR_EMULATE_PRECISION_CASTS") == "1"


@functools.cache
def _source_of_compile_tasks() -> str:
    return (_TORCH / "_inductor" / "runtime" / "compile_tasks.py").read_text(encoding="utf-8")


def _cuda_home() -> str:
    """Find the CUDA toolkit as `torch.utils.cpp_extension` does, which takes long to import."""
    if known := getattr(sys.modules.get("torch.utils.cpp_extension"), "CUDA_HOME", None):
        return known
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return chosen
    return str(Path(nvcc).parents[1]) if (nvcc := shutil.which("nvcc")) else "/usr/local/cuda"


def chosen_tools() -> dict[str, str]:
    """Return the path of each tool that takes the place of the one that came with torch or with Triton."""
    paths = {knob.removesuffix("_path"): path for knob in _TOOLS if (path := _chosen(knob))}
    if paths.get("ptxas") == str(_TORCHS_PTXAS):  # Inductor's own choice, which follows from the torch build
        del paths["ptxas"]
    return {tool: shutil.which(path) or path for tool, path in paths.items()}


def _chosen(knob: str) -> str | None:
    knobs = getattr(sys.modules.get("triton.knobs"), "nvidia", None)
    path = getattr(knobs, "__dict__", {}).get(knob) or os.environ.get(_TOOLS[knob])
    return None if path is None else str(path)
