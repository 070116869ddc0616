"""Seconds that torchtitan's first step takes in a new job: its debug Llama under FSDP2, on 2 gloo ranks."""

import json
import statistics
import sys

from benchmarks.harness import ROOT, Bar, Result, run
from tests.support.project import torchrun
from tests.trainers import titan

ROUNDS = 3


def first_step(tool, folder):
    flags = ["--module", "llama3", "--config", "llama3_debugmodel", *titan.COMMON.split(), "--training.steps", "1"]
    if tool != "eager":
        flags = [*flags, "--compile.enable"]
    arguments = [*torchrun(2), ROOT / "tests/trainers/titan.py", *flags]
    cached = ["-m", "magicache", "run", "--", sys.executable] if tool == "magicache" else []
    output = run([*cached, *arguments], folder, **titan.ENVIRONMENT, TITAN_EAGER="1" if tool == "eager" else "")
    reports = [json.loads(line[7:]) for line in output.splitlines() if line.startswith("REPORT ")]
    return max(report["first_step"] for report in reports), any(report["traced"] for report in reports)


def main(folder, everything):
    titan.write_assets(folder)
    samples = {"eager": [], "torch_compile": [], "magicache": []}
    for tool in ("torch_compile", "magicache"):
        first_step(tool, folder)
    for _ in range(ROUNDS):
        for tool, taken in samples.items():
            taken.append(first_step(tool, folder))
    seconds = {tool: statistics.median(time for time, _ in taken) for tool, taken in samples.items()}
    share = (seconds["magicache"] - seconds["eager"]) / (seconds["torch_compile"] - seconds["eager"])
    bars = [
        Bar(f"{tool}: runs that traced", sum(traced for _, traced in samples[tool]), 0)
        for tool in ("eager", "magicache")
    ]
    bars.append(Bar("time added to eager's, as a share of what torch.compile adds", share, 0.1))
    return Result(
        [{"case": "first step", "tool": tool, "run": "warm", "seconds": time} for tool, time in seconds.items()], bars
    )
