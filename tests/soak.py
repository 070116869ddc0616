"""Workers with threads, edits, kills, prunes and a flaky remote, for a long time: python -m tests.soak [MINUTES]

Variants tagged `kept` must never leave the shared store. Those tagged `passing` are removed as the workers run.
Worker 0 is never killed, and shows whether memory and descriptors stay flat. Its own store is emptied again and again.
It only loads, so that what torch's compiler keeps does not count.
"""

import collections
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from magicache.config import Settings
from magicache.store import Store
from magicache.store.inventory import take_inventory
from tests.store import samples, servers

WORKERS, THREADS, KEPT_EDITS = 3, 3, 12
MAX_GROWTH, MAX_MORE_DESCRIPTORS = 1.05, 4


def work(is_watched, log):
    import torch

    import magicache

    def call(function, gain):
        x = torch.randn(random.choice((2, 3)))
        try:
            return "right" if torch.equal(function(x), x.sin() * gain) else "wrong"
        except Exception:
            traceback.print_exc()
            return "failed"

    with ThreadPoolExecutor(THREADS) as threads:
        while True:
            is_kept = is_watched or random.random() < 0.7
            gain = random.randrange(KEPT_EDITS) if is_kept else random.randrange(KEPT_EDITS, 10**6)
            module = sys.modules["edited"] = types.ModuleType("edited")
            exec(f"GAIN = {gain}\ndef step(x): return x.sin() * GAIN", vars(module))
            tag, before = "kept" if is_kept else "passing", magicache.stats()
            function = magicache.compile(module.step, backend="aot_eager", dynamic=False, model_tag=tag)
            row = collections.Counter(threads.map(call, [function] * 2 * THREADS, [gain] * 2 * THREADS))
            row |= {name: magicache.stats()[name] - before[name] for name in ("hits", "misses", "remote_errors")}
            torch.compiler.reset()
            gc.collect()
            if is_watched:
                row["pages"] = int(Path("/proc/self/statm").read_text().split()[1])
                row["descriptors"] = len(os.listdir("/proc/self/fd"))
            with open(log, "a") as file:
                file.write(json.dumps(row) + "\n")
            time.sleep(0.2)


def kept_in(folder):
    """The records of the tag `kept` whose blobs all verify."""
    local = Store(Settings(dir=str(folder), signing_keys=(samples.SIGNING_KEY,))).local
    entries = [entry for entry in take_inventory(local).entries if entry.is_frame and entry.variant.tag == "kept"]
    for entry in entries:
        for blob in entry.variant.blobs.values():
            local.check_blob(blob)
    return {entry.name for entry in entries}


def soak(seconds, folder, proxy):
    def start(index, *arguments):
        settings = {"remote": servers.redis_url(proxy.port), "signing_key": samples.SIGNING_KEY.decode()}
        environment = samples.environment(dir=folder / f"store{min(index, 1)}", lease_time=3, log="error", **settings)
        environment |= {"MAGI_COMPILE_AOT": "1", "OMP_NUM_THREADS": "1"}
        environment["MAGICACHE_ON_MISS"] = "compile" if index else "eager"
        arguments = arguments or ("tests.soak", "work", str(index), folder / "log")
        return subprocess.Popen([sys.executable, "-m", *arguments], env=environment, stdout=subprocess.DEVNULL)

    workers, counts, seen = [*map(start, range(WORKERS))], collections.Counter(), set()
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            time.sleep(5)
            counts["crashed"] += sum(worker.poll() is not None for worker in workers)
            event = random.choice(["kills", "prunes", "prunes", "outages", "delays", "quiet", "quiet", "quiet"])
            counts[event] += 1
            proxy.delay = 0.3 if event == "delays" else 0.0
            proxy.flowing.clear() if event == "outages" else proxy.flowing.set()
            if event == "kills":
                workers[index := random.randrange(1, WORKERS)].kill()
                workers[index].wait()
                workers[index] = start(index)
            elif event == "prunes":
                for index, *verb in ((1, "rm", "passing"), (1, "prune", "--max-size", "1GB"), (0, "clear", "--yes")):
                    start(index, "magicache", *verb).wait()
            now = kept_in(folder / "store1")
            counts["lost"], seen = counts["lost"] + len(seen - now), now
    finally:
        for worker in workers:
            worker.kill()
    return counts


def main(minutes="20"):
    with tempfile.TemporaryDirectory() as scratch, servers.redis() as port:
        counts = soak(float(minutes) * 60, Path(scratch), servers.Proxy(port))
        rows = [json.loads(line) for line in Path(scratch, "log").read_text().splitlines()]
    watched = [row for row in rows if "pages" in row]
    early, late = watched[len(watched) // 4 : len(watched) // 2], watched[-len(watched) // 4 :]
    for row in rows:
        counts.update({name: number for name, number in row.items() if name not in ("pages", "descriptors")})
    pages, descriptors = (
        [statistics.median(row[name] for row in part) for part in (early, late)] for name in ("pages", "descriptors")
    )
    faults = {name: counts.pop(name, 0) for name in ("wrong", "failed", "crashed", "lost")}
    print(faults, dict(counts), f"memory grew {pages[1] / pages[0]:.3f} times; descriptors {descriptors}", sep="\n")
    is_flat = pages[1] <= MAX_GROWTH * pages[0] and descriptors[1] <= descriptors[0] + MAX_MORE_DESCRIPTORS
    return int(any(faults.values()) or not is_flat or not (counts["hits"] and counts["misses"]))


if __name__ == "__main__":
    sys.exit(work(sys.argv[2] == "0", sys.argv[3]) if sys.argv[1:2] == ["work"] else main(*sys.argv[1:]))
