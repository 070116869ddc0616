"""The instructions that compiled kernels may use on this CPU."""

from __future__ import annotations

import functools
import os
import platform
import sys

import torch

from magicache.errors import warn_once
from magicache.fingerprint.values import digest

# The flags for which a compiler emits instructions by itself, or Inductor does. Others, such as those for
# mitigations or virtualization, come and go with the kernel and the hypervisor.
_FAMILIES = tuple(
    """mmx sse ssse pni avx amx apx fma f16c bmi popcnt abm adx movbe cx16 lahf_lm 3dnowprefetch xop tbm gfni pclmul
    vpclmul aes vaes sha crc32 fphp asimd sve sme2 bf16 i8mm atomics lrcpc ilrcpc flagm frint fcma jscvt mops cssc
    rv32 rv64""".split()
)
_V2 = "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3"
_V3 = f"{_V2} avx avx2 bmi1 bmi2 f16c fma abm movbe"
# A level of MAGICACHE_CPU -> the flags that it needs, and the bits of its vectors for Inductor (1 stands for none).
LEVELS = {"x86-64-v2": (_V2, 1), "x86-64-v3": (_V3, 256)}


def _is_of_instructions(flag: str) -> bool:
    return flag.startswith(_FAMILIES) or flag in ("fp", "sme")


@functools.cache
def _flags() -> frozenset[str]:
    if sys.platform != "linux":
        return frozenset([platform.processor()])
    with open("/proc/cpuinfo") as file:
        lines = (line for line in file if line.lower().startswith(("flags", "features", "isa")))
        return frozenset(filter(_is_of_instructions, next(lines, "").partition(":")[2].split()))


def native() -> str:
    """Return a text that identifies this CPU's platform and instructions."""
    capability = torch.backends.cpu.get_cpu_capability()
    flags = digest(sorted(_flags()), os.environ.get("ATEN_CPU_CAPABILITY"))
    return f"{sys.platform} {os.uname().machine} {capability} #{flags}"


def usable(level: str) -> str:
    """Return the level of x86-64 that was asked for. If this CPU lacks it, warn and return an empty string."""
    if level and (lacking := set(LEVELS[level][0].split()) - _flags()):
        warn_once(f"MAGICACHE_CPU is {level}, but this CPU has no {min(lacking)}; compiling for this CPU alone")
        return ""
    return level
