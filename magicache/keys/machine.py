"""What compiled code assumes about the machine and its software."""

import functools
import importlib.util
import os
import platform
import re
import sys

import torch

from magicache.keys.values import digest
from magicache.torch_compat import settings


def python_build() -> str:
    optimized = f" -O{sys.flags.optimize}" if sys.flags.optimize else ""
    return f"{sys.implementation.name} {platform.python_version()}{sys.abiflags}{optimized}"


def torch_build() -> str:
    return f"{torch.__version__} {torch.version.git_version}"


@functools.cache
def _cpu() -> str:
    """All feature flags, as kernels are built with -march=native."""
    flags = platform.processor() if sys.platform != "linux" else ""
    if sys.platform == "linux":
        with open("/proc/cpuinfo") as file:
            lines = (line for line in file if line.lower().startswith(("flags", "features", "isa")))
            flags = " ".join(sorted(next(lines, "").partition(":")[2].split()))
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{sys.platform} {os.uname().machine} {capability} #{digest(flags, os.environ.get('ATEN_CPU_CAPABILITY'))}"


@functools.cache
def _c_libraries() -> str:
    """The releases of the C and C++ runtimes that stored kernels were linked against."""
    if sys.platform != "linux":
        return platform.release()
    with open("/proc/self/maps") as file:
        standard = next((line.rpartition("/")[2].strip() for line in file if "/libstdc++" in line), "")
    glibc = os.confstr("CS_GNU_LIBC_VERSION") if "CS_GNU_LIBC_VERSION" in os.confstr_names else "no glibc"
    return f"{glibc}, {standard}"


def traits(device: str) -> dict[str, str]:
    """What code for this device assumes: the host for `cpu`, else an accelerator and its software."""
    place = torch.device(device)
    if place.type == "cpu":
        return {"cpu": _cpu(), "C libraries": _c_libraries(), "num_threads": str(torch.get_num_threads())}
    runtime = torch.get_device_module(place.type)
    properties = runtime.get_device_properties(place) if hasattr(runtime, "get_device_properties") else None
    named = ("name", "major", "minor", "gcnArchName", "multi_processor_count")
    name, major, minor, architecture, processors = (getattr(properties, trait, "") for trait in named)
    model = f"{name} ({architecture if torch.version.hip else f'sm_{major}{minor}'}, {processors} processors)"
    if place.type == "cuda":
        settings.settle_attention_order()
    return {
        f"device {place}": model,
        "current device": str(runtime.current_device() if hasattr(runtime, "current_device") else 0),
        "GPU toolkit": str(torch.version.cuda or torch.version.hip),
        "Triton": _triton_release(),
        "order of attention backends": str(settings.attention_order()),
    }


@functools.cache
def _triton_release() -> str:
    """Read from its source, as importing Triton takes longer than a whole hit."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return "none"
    with open(spec.origin, encoding="utf-8") as file:
        return " ".join(re.findall(r"^__version__ *= *['\"](.+)['\"]", file.read(), re.MULTILINE))
