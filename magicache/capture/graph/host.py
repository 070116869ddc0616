"""Tell from a graph's code what it relies on of the host. `keys/machine.py` observes those traits."""

import re

import torch

from magicache.state import settings

UNKNOWN_CODE = "?"
# Calls of MKL and oneDNN, and matrix templates, are chosen for the CPU at hand.
_CHOSEN_FOR_THE_CPU = re.compile(r"\b(mkl|mkldnn|onednn)[._]|\bmicro_gemm")


def needs(sources: list[str], has_kernels: bool, is_portable: bool) -> list[str]:
    """Return the traits of the host that a graph's code relies on.

    Kernels are portable if they were built for a level of x86-64.
    """
    code = "\n".join(sources)
    has_kernels |= UNKNOWN_CODE in sources
    is_chosen = UNKNOWN_CODE in sources or _CHOSEN_FOR_THE_CPU.search(code)
    names = ["cpu"] if is_chosen or (has_kernels and not is_portable) else []
    # With one thread Inductor leaves every loop serial. With more, a kernel that stays serial is too small to split.
    is_dynamic = settings.has_dynamic_threads()
    splits = not is_dynamic and (torch.get_num_threads() == 1 or "omp parallel" in code or UNKNOWN_CODE in sources)
    has_count = re.search(r"num_threads(\(| = )\d", code)
    if has_kernels:
        names += ["C libraries", "num_threads"] if splits or has_count else ["C libraries"]
    return names
