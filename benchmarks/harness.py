"""What the suites share: child processes, statistics and verdicts."""

import json
import os
import platform
import random
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IS_DOUBLE = bool(os.environ.get("CUDA_DOUBLE"))  # tests/cuda/double, under which only the host does any work
LONG = 60  # seconds. Where a figure is the median of three runs, one that takes longer than this is made once
TOLERANCE = 1e-3  # largest difference from eager, relative to the largest value


@dataclass
class Bar:
    name: str
    value: float
    limit: float
    at_least: bool = False
    noisy: bool = False

    @property
    def verdict(self):
        if self.noisy:
            return "too noisy to judge"
        return "met" if (self.value >= self.limit if self.at_least else self.value <= self.limit) else "MISSED"


@dataclass
class Result:
    rows: list[dict] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)


class Failed(Exception):
    pass


def run(arguments, folder, **settings):
    """The output of `python ARGUMENTS`, with a store and a torch cache of its own in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    unwanted = ("MAGICACHE_", "MAGI_", "PYTHONDONTWRITEBYTECODE")  # an installed package has its bytecode
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    environment |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": 1,  # threads that spin for a busy core would be most of the noise
        "HF_HUB_OFFLINE": 1,
        "MAGICACHE_DIR": folder / "store",
        "TORCHINDUCTOR_CACHE_DIR": folder / "torch",
        **settings,
    }
    environment = {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "Error" in line.partition(":")[0]]
        failure = Failed((errors or [done.stderr[-500:]])[-1])
        failure.add_note(f"python {' '.join(done.args[1:])}\n{done.stderr[-10_000:]}")
        raise failure
    return done.stdout


def child(module, *arguments, folder, **settings):
    return json.loads(run(["-m", f"benchmarks.{module}", *arguments], folder, **settings).splitlines()[-1])


def summary(samples):
    """Median, standard deviation, and a bootstrapped 95% confidence interval of the median."""
    chance = random.Random(0)
    medians = sorted(statistics.median(chance.choices(samples, k=len(samples))) for _ in range(1000))
    deviation = statistics.stdev(samples) if len(samples) > 1 else 0.0
    return {"median": statistics.median(samples), "deviation": deviation, "low": medians[25], "high": medians[-26]}


def is_noisy(*summaries):
    """Whether a median is so uncertain that a bar of 20% says nothing."""
    return any(s["high"] - s["low"] > 0.15 * s["median"] for s in summaries)


def machine():
    import torch

    cpuinfo = Path("/proc/cpuinfo")
    names = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    installed = {found.name: found.version for found in metadata.distributions()}
    return {
        "cpu": names[0].partition(":")[2].strip() if names else platform.processor(),
        "cores": os.cpu_count(),
        "gpu": "a double of " * IS_DOUBLE + torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        **{name: installed.get(name) for name in ("torch", "transformers", "diffusers", "triton")},
    }
