"""Whether a start stays quick after many edits, and a call that keeps missing stays as quick as eager."""

import itertools
import json
import statistics
import sys
import time

from benchmarks import harness
from benchmarks.harness import Bar, Result

EDITS, LAYERS, STARTS = 1000, 12, 5


def measure(task, gain):
    import torch

    from benchmarks import models, timing

    torch.set_grad_enabled(False)
    (model, (x,)), gain = models.build("plain", LAYERS), int(gain)

    def step(x, position):
        return model(x) * gain + position

    started = time.perf_counter()
    import magicache

    compiled = magicache.compile(step, backend="eager", aot=True)
    compiled(x, 0)
    if task == "start":
        return {"seconds": time.perf_counter() - started, "hits": magicache.stats()["hits"]}
    positions = itertools.count(1)
    calls = {"eager": lambda: step(x, next(positions)), "ours": lambda: compiled(x, next(positions))}
    samples = timing.interleaved(calls, rounds=300)
    return {"ratio": statistics.median(ours / eager for eager, ours in zip(*samples.values(), strict=True))}


def age(folder, edits):
    """Leave so many stale variants, as copies of one, and then a new one."""
    from magicache.config import Settings
    from magicache.store import Store
    from magicache.store.inventory import take_inventory

    harness.child("age", "start", 2, folder=folder)
    local = Store(Settings(dir=str(folder / "store"))).local
    [stale] = [entry.variant for entry in take_inventory(local).entries if entry.is_frame]
    for number in range(edits - 1):
        local.write(stale.replace(id=f"{stale.id[:10]}{number:022x}"), {}, sync=False)
    harness.child("age", "start", 3, folder=folder)


def main(folder, everything):
    seconds = {edits: [] for edits in (1, EDITS)}
    for edits in seconds:
        age(folder / str(edits), edits)
    for _, edits in itertools.product(range(STARTS), seconds):
        if not (facts := harness.child("age", "start", 3, folder=folder / str(edits)))["hits"]:
            raise harness.Failed(f"a start after {edits} edits missed")
        seconds[edits].append(facts["seconds"])
    rows = [{"case": "start", "tool": f"{n} edits", "seconds": statistics.median(each)} for n, each in seconds.items()]
    missing = harness.child("age", "calls", 3, folder=folder / "empty", MAGICACHE_ON_MISS="eager")
    bars = [Bar(f"start after {EDITS} edits, over one", rows[1]["seconds"] / rows[0]["seconds"], 1.5)]
    return Result(rows, [*bars, Bar("a call that keeps missing, over eager", missing["ratio"], 1.1)])


if __name__ == "__main__":
    print("\n" + json.dumps(measure(*sys.argv[1:])))
