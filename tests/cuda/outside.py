"""Start processes that run programs, and compare what they launched and computed."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.cuda.programs import GROUPS

IS_DOUBLE = bool(os.environ.get("CUDA_DOUBLE"))
needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
needs_double = pytest.mark.skipif(not IS_DOUBLE, reason="only the double can be another machine")

# Tuning again would choose otherwise, and so show in the launches.
WARM = {"RUN": 2, "CUDA_DOUBLE_SEED": "another", "MAGICACHE_MODE": "readonly"}
WITH_CUDA_GRAPHS = {*GROUPS["CUDA graphs"], "recorded_before_a_miss"}
BARE = {"PATH": "/nonexistent", "CC": "/nonexistent/cc", "CXX": "/nonexistent/c++"}


@dataclass
class Outcome:
    """Of one program in one process."""

    report: dict
    steps: list[list[str]]  # the double's trace; empty on a GPU
    results: Path
    log: str


def start(project, tool, names, **settings):
    """Start a process on a machine whose caches of torch and Triton are empty. Gives a function that waits for it."""
    folder = project.folder / f"process-{project.runs}"
    folder.mkdir()
    chosen = {
        "RESULTS": folder,
        "CUDA_DOUBLE_TRACE": folder / "trace",
        "TORCHINDUCTOR_CACHE_DIR": folder / "inductor",
        "TRITON_CACHE_DIR": folder / "triton",
        "MAGICACHE_LOG": "info",
    }
    if IS_DOUBLE and not set(names) & WITH_CUDA_GRAPHS:
        chosen["PYTORCH_NO_CUDA_MEMORY_CACHING"] = 1  # so that the double sees each tensor as an allocation
    process = project.start("-m", "tests.cuda.inside", tool, *names, **chosen | settings)

    def wait(check=True):
        run = project.finish(process, check)
        if run.returncode:
            return run
        steps = _steps_by_program((folder / "trace").read_text()) if IS_DOUBLE else {}
        reports = {report["program"]: report for report in run.reports}
        return {n: Outcome(reports[n], steps.get(n, []), folder / f"{n}.pt", run.stderr[-4000:]) for n in names}

    return wait


def run(project, name, **settings):
    return start(project, "magicache", [name], **settings)()[name]


def cli(project, *arguments, **settings):
    return json.loads(project.run("-m", "magicache", *arguments, "--json", **settings).stdout)


def _steps_by_program(trace):
    found = {}
    for text in re.split(r"^note\tprogram ", trace, flags=re.MULTILINE)[1:]:
        name = text.partition("\t")[0]
        built, *steps = re.split(r"^note\tstep\t.*\n", text, flags=re.MULTILINE)
        last_own = re.search(r"^note\tbuilt\t.*@(\w+)", built, re.MULTILINE)
        steps = [step.partition("note\tend")[0] for step in steps]
        found[name] = [_renamed(step, name, int(last_own[1], 16) if last_own else 0).splitlines() for step in steps]
    return found


def _renamed(step, name, last_own):
    """Name the program's own tensors by their distance from its last, and the others in their order of appearance."""
    if name in WITH_CUDA_GRAPHS:  # these need torch's allocator, which hides which tensor is which
        return re.sub(r"@\w+\+\d+/\d+", "@", step)
    seen = {}

    def rename(match):
        distance = last_own - int(match[1], 16)
        return f"own{distance}" if distance > 0 else f"new{seen.setdefault(distance, len(seen))}"

    return re.sub(r"@(\w+)", rename, step)


def cubins(step):
    """Kind, name, machine code, device and geometry of each launch of a Triton kernel."""
    return [line.split("\t")[:5] for line in step if line.startswith("cubin")]


def assert_like(outcome, plain):
    """The double compares launches: code, device, grid, block, shared memory, stream, scalars and tensors."""
    if IS_DOUBLE:
        assert outcome.steps[-1] == plain.steps[-1]
        return
    for mine, theirs in zip(torch.load(outcome.results), torch.load(plain.results), strict=True):
        assert_close(mine, theirs)


def assert_close(mine, theirs):
    """Tuning is a race, so two processes may add up in another order."""
    slack = 1e-3 if theirs.dtype.itemsize >= 4 else 3e-2
    torch.testing.assert_close(mine, theirs, rtol=slack, atol=slack * theirs.abs().max().item())


def assert_stored(outcome):
    stats = outcome.report["stats"]
    assert outcome.report["traced"] and stats["graph_misses"], outcome.log
    assert stats["errors"] == 0, outcome.log


def assert_untuned(outcome):
    assert outcome.report["stats"]["errors"] == outcome.report["stats"]["graph_misses"] == 0, outcome.log
    if IS_DOUBLE:
        assert cubins(outcome.steps[0]) == cubins(outcome.steps[-1])


def assert_hit(outcome):
    assert not outcome.report["traced"] and outcome.report["stats"]["hits"], outcome.log
    assert_untuned(outcome)
