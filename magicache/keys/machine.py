"""What compiled code assumes about the machine and its software."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import xxhash

from magicache.keys import cpu
from magicache.state import settings, triton_setup


def python_build() -> str:
    optimized = f" -O{sys.flags.optimize}" if sys.flags.optimize else ""
    return f"{sys.implementation.name} {platform.python_version()}{sys.abiflags}{optimized}"


def torch_build() -> str:
    return f"{torch.__version__} {torch.version.git_version}"


@functools.cache
def _c_libraries() -> str:
    """Return the releases of the C and C++ runtimes that stored kernels were linked against."""
    if sys.platform != "linux":
        return platform.release()
    mappings = Path("/proc/self/maps").read_text(errors="replace")
    standard = " ".join(sorted(set(re.findall(r"libstdc\+\+\S*", mappings))))
    glibc = os.confstr("CS_GNU_LIBC_VERSION") if "CS_GNU_LIBC_VERSION" in os.confstr_names else "no glibc"
    return f"{glibc}, {standard}"


def host(names: Iterable[str]) -> dict[str, str]:
    """Return the named traits of this host. A name other than "cpu" and "C libraries" gives the thread count."""
    known: dict[str, Callable[[], object]] = {"cpu": cpu.native, "C libraries": _c_libraries}
    return {name: str(known.get(name, torch.get_num_threads)()) for name in names}


def traits(device: str) -> dict[str, str]:
    """Return what code for an accelerator assumes of it and of its software."""
    place = torch.device(device)
    runtime = torch.get_device_module(place.type)
    properties = runtime.get_device_properties(place) if hasattr(runtime, "get_device_properties") else None
    named = ("name", "major", "minor", "gcnArchName", "multi_processor_count")
    name, major, minor, architecture, processors = (getattr(properties, trait, "") for trait in named)
    model = f"{name} ({architecture if torch.version.hip else f'sm_{major}{minor}'}, {processors} processors)"
    has_index = hasattr(runtime, "current_device")
    if place.type == "cuda":
        settings.settle_attention_order(place)
    return {
        f"device {place}": model,
        **({"current device": str(runtime.current_device())} if device != "cuda" and has_index else {}),
        "GPU toolkit": str(torch.version.cuda or torch.version.hip),
        "Triton": _triton_release(),
        "order of attention backends": str(settings.attention_order()),
        **(_cuda_software() if place.type == "cuda" else {}),
    }


def _cuda_software() -> dict[str, str]:
    """Describe cuDNN, the allocator and Triton's tools.

    The allocator's backend and its settings are left out, as Inductor asks only whether it caches.
    """
    allocator = "on" if settings.has_caching_allocator() else "off"
    return {"cuDNN": _cudnn_release(), "caching allocator": allocator, **triton_tools()}


def _cudnn_release() -> str:
    """Return cuDNN's version, which decides a trace's attention backend and the layouts of convolutions."""
    try:
        return str(torch.backends.cudnn.version())
    except RuntimeError:  # it does not fit torch or the GPU, which matters only to a program that uses it
        return "unusable"


def triton_tools() -> dict[str, str]:
    """Hash each ptxas or libdevice that was chosen. Its path would not do, as that differs between machines."""
    return {tool: _file_digest(path) for tool, path in triton_setup.chosen_tools().items()}


def _file_digest(path: str) -> str:
    try:
        status = os.stat(path)
        return _digest_of_version(path, status.st_mtime_ns, status.st_size)
    except OSError:
        return "missing"


@functools.cache
def _digest_of_version(path: str, *version: int) -> str:
    with open(path, "rb") as file:
        return f"#{hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()}"  # type: ignore[arg-type]


@functools.cache
def _triton_release() -> str:
    """Read Triton's version from its source, as importing Triton takes longer than a whole hit."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return "none"
    with open(spec.origin, encoding="utf-8") as file:
        return " ".join(re.findall(r"^__version__ *= *['\"](.+)['\"]", file.read(), re.MULTILINE))
