"""Workers with threads, edits, kills, prunes and a flaky remote, for a long time: python -m tests.soak [MINUTES]

Variants tagged `kept` must never leave the shared store. Those tagged `passing` are removed as the workers run.
Worker 0 is never killed, and shows whether memory and descriptors stay flat. Its own store is emptied again and again.
It only loads, so that what torch's compiler keeps does not count.
The remote loses single blobs, or everything. A blob that no load needs must cost it no record, and after it has lost
everything, each variant that the running workers upload must be whole.
"""

import collections
import gc
import itertools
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
from contextlib import suppress
from pathlib import Path

from magicache.config import Settings
from magicache.errors import Damaged
from magicache.store import Store, format
from magicache.store.inventory import take_inventory
from magicache.store.remote.connect import connect
from magicache.store.remote.direct import DirectRemote
from tests.store import samples, servers

WORKERS, THREADS, KEPT_EDITS = 3, 3, 12
MAX_GROWTH, MAX_MORE_DESCRIPTORS = 1.05, 4
EVENTS = ["kills", "prunes", "prunes", "outages", "delays", "quiet", "quiet", "lost blobs", "lost remotes"]
FAULTS = ["wrong", "failed", "crashed", "lost", "lost in the remote", "uploaded without blobs"]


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


class RemoteLosses:
    """Takes data from the remote, behind the proxy, and counts what is lost beyond that."""

    def __init__(self, port):
        self.url = servers.redis_url(port)
        settings = Settings(remote=self.url, signing_keys=(samples.SIGNING_KEY,))
        self.backend, self.remote = connect(settings), DirectRemote(settings)
        self.taken = set()  # the blobs that we deleted
        self.must_stay = set()  # the frames that have lost no blob which a load needs
        self.excused = set()  # the variants whose upload may have begun before everything was lost

    def lose_blob(self, role):
        frames = [entry for entry in self.remote.inventory().entries if entry.is_frame and entry.tag == "kept"]
        if frames:
            self.taken.add(blob := random.choice(frames).variant.blobs[role])
            self.backend.delete(format.blob_name(blob))
            if role != "summary":
                self.must_stay.clear()

    def lose_everything(self):
        import redis

        with redis.Redis.from_url(self.url) as client:
            client.flushall()
        self.taken.clear()
        self.must_stay.clear()
        time.sleep(1)
        self.excused = {(entry.name, entry.created) for entry in self.remote.inventory().entries}

    def check(self, counts):
        inventory = self.remote.inventory()
        counts["lost in the remote"] += len(self.must_stay - {entry.name for entry in inventory.entries})
        self.must_stay = set()
        for entry in inventory.entries:
            missing = set(entry.blobs) - inventory.blob_bytes.keys()
            if missing - self.taken and (entry.name, entry.created) not in self.excused:
                counts["uploaded without blobs"] += 1
                self.excused.add((entry.name, entry.created))
            with suppress(Damaged):  # a worker has just deleted the record, for a blob that it needed
                if entry.is_frame and missing <= {entry.variant.blobs["summary"]}:
                    self.must_stay.add(entry.name)


def soak(seconds, folder, proxy, losses):
    def start(index, *arguments):
        settings = {"remote": servers.redis_url(proxy.port), "signing_key": samples.SIGNING_KEY.decode()}
        environment = samples.environment(dir=folder / f"store{min(index, 1)}", lease_time=3, log="error", **settings)
        environment |= {"MAGI_COMPILE_AOT": "1", "OMP_NUM_THREADS": "1"}
        environment["MAGICACHE_ON_MISS"] = "compile" if index else "eager"
        arguments = arguments or ("tests.soak", "work", str(index), folder / "log")
        return subprocess.Popen([sys.executable, "-m", *arguments], env=environment, stdout=subprocess.DEVNULL)

    workers, counts, seen = [*map(start, range(WORKERS))], collections.Counter(), set()
    deadline = time.monotonic() + seconds
    events = (event for _ in itertools.count() for event in random.sample(EVENTS, len(EVENTS)))
    try:
        while time.monotonic() < deadline:
            time.sleep(5)
            counts["crashed"] += sum(worker.poll() is not None for worker in workers)
            event = next(events)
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
            elif event == "lost blobs":
                losses.lose_blob("frame")
                losses.lose_blob("summary")
            elif event == "lost remotes":
                losses.lose_everything()
            losses.check(counts)
            now = kept_in(folder / "store1")
            counts["lost"], seen = counts["lost"] + len(seen - now), now
    finally:
        for worker in workers:
            worker.kill()
    return counts


def main(minutes="20"):
    with tempfile.TemporaryDirectory() as scratch, servers.redis() as port:
        counts = soak(float(minutes) * 60, Path(scratch), servers.Proxy(port), RemoteLosses(port))
        rows = [json.loads(line) for line in Path(scratch, "log").read_text().splitlines()]
    watched = [row for row in rows if "pages" in row]
    early, late = watched[len(watched) // 4 : len(watched) // 2], watched[-len(watched) // 4 :]
    for row in rows:
        counts.update({name: number for name, number in row.items() if name not in ("pages", "descriptors")})
    pages, descriptors = (
        [statistics.median(row[name] for row in part) for part in (early, late)] for name in ("pages", "descriptors")
    )
    faults = {name: counts.pop(name, 0) for name in FAULTS}
    print(faults, dict(counts), f"memory grew {pages[1] / pages[0]:.3f} times; descriptors {descriptors}", sep="\n")
    is_flat = pages[1] <= MAX_GROWTH * pages[0] and descriptors[1] <= descriptors[0] + MAX_MORE_DESCRIPTORS
    return int(any(faults.values()) or not is_flat or not (counts["hits"] and counts["misses"]))


if __name__ == "__main__":
    sys.exit(work(sys.argv[2] == "0", sys.argv[3]) if sys.argv[1:2] == ["work"] else main(*sys.argv[1:]))
