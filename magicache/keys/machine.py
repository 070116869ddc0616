"""What compiled code assumes about the machine and its software."""

import functools
import os
import platform
import sys

import torch

from magicache.keys.values import digest


def python_build() -> str:
    return f"{sys.implementation.name} {platform.python_version()}{sys.abiflags}" + (
        f" -O{sys.flags.optimize}" if sys.flags.optimize else ""
    )


def torch_build() -> str:
    return f"{torch.__version__} {torch.version.git_version}"


@functools.cache
def cpu() -> str:
    """All feature flags, as kernels are built with -march=native."""
    flags = platform.processor() if sys.platform != "linux" else ""
    if sys.platform == "linux":
        with open("/proc/cpuinfo") as file:
            lines = (line for line in file if line.lower().startswith(("flags", "features", "isa")))
            flags = " ".join(sorted(next(lines, "").partition(":")[2].split()))
    return f"{sys.platform} {os.uname().machine} {torch.backends.cpu.get_cpu_capability()} #{digest(flags)}"


@functools.cache
def c_libraries() -> str:
    """The releases of the C and C++ runtimes that stored kernels were linked against."""
    if sys.platform != "linux":
        return platform.release()
    with open("/proc/self/maps") as file:
        standard = next((line.rpartition("/")[2].strip() for line in file if "/libstdc++" in line), "")
    glibc = os.confstr("CS_GNU_LIBC_VERSION") if "CS_GNU_LIBC_VERSION" in os.confstr_names else "no glibc"
    return f"{glibc}, {standard}"


def device(name: str) -> str:
    """An accelerator, with the software that builds its kernels. Graphs hold the index, so it counts too."""
    place = torch.device(name)
    if place.type in ("cpu", "meta"):
        return place.type
    runtime = torch.get_device_module(place.type)
    current = runtime.current_device() if hasattr(runtime, "current_device") else 0
    traits = runtime.get_device_properties(place) if hasattr(runtime, "get_device_properties") else None
    named = ("name", "major", "minor", "gcnArchName", "multi_processor_count")
    model = " ".join(str(getattr(traits, trait)) for trait in named if hasattr(traits, trait))
    toolkit = torch.version.cuda or torch.version.hip
    return f"{place} (current {current}) {model}, toolkit {toolkit}, Triton {_triton_release()}"


def backend_flags() -> dict[str, str]:
    """Switches that decompositions and lowerings read, and that Dynamo does not guard."""
    backends = torch.backends
    flags = {
        "mkldnn": (backends.mkldnn.enabled, backends.mkldnn.deterministic),
        "cudnn": (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic),
        "attention": (
            backends.cuda.flash_sdp_enabled(),
            backends.cuda.mem_efficient_sdp_enabled(),
            backends.cuda.math_sdp_enabled(),
            backends.cuda.cudnn_sdp_enabled(),
            backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
            [int(backend) for backend in torch._C._get_sdp_priority_order()],
        ),
        "fp32_precision": [
            torch._C._get_fp32_precision_getter(backend, op).replace("none", "ieee")
            for backend in ("cuda", "mkldnn")
            for op in ("matmul", "conv", "rnn")
        ],
        "mha": backends.mha.get_fastpath_enabled(),
        "opt_einsum": (backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        "fill_uninitialized_memory": torch._C._get_deterministic_fill_uninitialized_memory(),
    }
    return {f"torch.backends.{name}": str(value) for name, value in flags.items()}


@functools.cache
def _triton_release() -> str:
    try:
        import triton
    except ImportError:
        return "none"
    return triton.__version__
