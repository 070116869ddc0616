"""Run programs in this process, and report on each: python -m tests.cuda.inside TOOL PROGRAM..."""

import ctypes
import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import magicache
from tests.cuda.programs import PROGRAMS
from tests.support.inside import RUN, report, traced

STEPS = 3  # CUDA graphs warm up in the first, record in the second and only replay in the third
COMPILER = ("sympy", "triton", "torch._dynamo", "torch._inductor")


def note(text, tensor=None):
    """Put a line into the double's trace."""
    if os.environ.get("CUDA_DOUBLE"):
        address = tensor.data_ptr() if tensor is not None and tensor.is_cuda else 0
        ctypes.CDLL(None).cuda_double_note(text.encode(), ctypes.c_void_p(address))


def note_newest_allocation(text):
    note(text, torch.empty(1, device="cuda") if torch.cuda.is_initialized() else None)


def pools_of_graphs():
    """The pool and the size of each segment of memory that CUDA graphs hold."""
    segments = torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else []
    return [(tuple(each["segment_pool_id"]), each["total_size"]) for each in segments if any(each["segment_pool_id"])]


def compiled_by(tool, name, program):
    if tool == "magicache":
        return magicache.compile(program.target, model_tag=name, extra_key=name, **program.keywords)
    return torch.compile(program.target, **program.keywords)


def run(tool, name):
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    elif trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
    earlier_pools = {pool for pool, _ in pools_of_graphs()}
    torch.manual_seed(RUN)
    note_newest_allocation(f"program {name}")
    program = PROGRAMS[name]()
    note_newest_allocation("built")
    stats, captured = magicache.stats(), traced()
    compiled = compiled_by(tool, name, program)
    for _ in range(STEPS):
        note("step")
        torch.manual_seed(RUN)
        results = tree_leaves(program.step(compiled))
        for index in range(len(results)):
            note(f"result {results[index].dtype} {results[index].shape} {results[index].stride()}", results[index])
        note("end")
        results = [result.detach().cpu() for result in results]
        if os.environ.get("KILL_AFTER_FIRST_STEP"):
            os.kill(os.getpid(), signal.SIGKILL)
    held = sum(size for pool, size in pools_of_graphs() if pool not in earlier_pools)
    torch.save(results, Path(os.environ["RESULTS"], f"{name}.pt"))
    caches = [Path(os.environ[variable]) for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")]
    report(
        program=name,
        stats={key: value - stats[key] for key, value in magicache.stats().items()},
        traced=traced() - captured,
        imported=[module for module in COMPILER if module in sys.modules],
        files=[path.name for cache in caches for path in cache.rglob("*") if path.is_file()],
        held_memory=held,
        has_context=torch.cuda.is_initialized(),
    )


if __name__ == "__main__":
    if os.environ.get("NO_MEMFD"):  # as on conda-forge's Python
        vars(os).pop("memfd_create", None)
    if index := os.environ.get("CURRENT_DEVICE"):
        torch.cuda.set_device(int(index))
    for name in sys.argv[2:]:
        run(sys.argv[1], name)
