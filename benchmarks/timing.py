"""Time calls inside one process, with the contenders taking turns."""

import random
import time

import torch

from benchmarks.harness import IS_DOUBLE
from benchmarks.models import DEVICE


def interleaved(calls, rounds, repeats=1):
    """Seconds a call, one sample a round, by name."""
    for call in calls.values():
        for _ in range(3):
            call()
    timer = _gpu_timer() if DEVICE == "cuda" and not IS_DOUBLE else _cpu_seconds
    samples = {name: [] for name in calls}
    chance = random.Random(0)
    for _ in range(rounds):
        for name in chance.sample(list(calls), len(calls)):  # so that none always follows the same other
            samples[name].append(timer(calls[name], repeats) / repeats)
    return samples


def _cpu_seconds(call, repeats):
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return time.perf_counter() - started


def _gpu_timer():
    filler = torch.empty(2 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.int8, device="cuda")

    def seconds(call, repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        filler.zero_()  # flushes the L2 cache
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        torch.cuda.synchronize()
        return start.elapsed_time(end) / 1000

    return seconds
