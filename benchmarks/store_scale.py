"""Does a hit slow down as the store grows? `python -m benchmarks.store_scale`

Times the store's part of a hit (variants, 20 reads, used, note) in new processes, alternating between
a store of 10 variants and one of 10,000. Also times what does grow: a sweep, and `magicache ls`.

With `--large`, it checks the marks for a store of 100,000 variants instead: see `MARKS`.
"""

import argparse
import fcntl
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

from magicache.config import Settings
from magicache.store import Event, Store, blob_id, eviction, format, trust
from tests.store.samples import KEY, environment, noise, put, sample

HIT = f"""
import dataclasses, hashlib, json, logging, threading, time, typing  # torch has imported these
import magicache
began = time.perf_counter()
from magicache.config import Settings
from magicache.store import Event, open_store
imported = time.perf_counter()
store = open_store(Settings.from_environment())
variant = next(store.variants({KEY!r}))
for role in variant.blobs:
    store.read(variant, role)
store.note(Event("hit", tier=store.used(variant)))
print(imported - began, time.perf_counter() - imported)
"""


# As much text as a real record of a small model has.
RECORD = {
    "factors": {f"torch.backends.factor{number}": f"#{blob_id(b'%d' % number)[:32]}" for number in range(20)},
    "details": {
        "places": {f"model.Block{number}.forward": f"model.py:{number}" for number in range(10)},
        "inputs": [{"name": "x", "dtype": "torch.float32", "size": [8, 128], "device": "cpu", "placements": ""}],
    },
}


def fill(folder: str, count: int) -> Store:
    store = Store(Settings(dir=folder))
    put(store, contents={str(number): noise(50_000, number) for number in range(20)})
    for number in range(1, count):
        key = blob_id(b"%d" % number)[:32]
        store.local.write(*sample(number, key=key, tag=f"model{number % 50}", **RECORD), sync=False)
    return store


def environment_of(store: Store) -> dict[str, str]:
    # With bytecode cached, as in an installed package.
    cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{store.settings.dir}-bytecode"}
    return environment(dir=store.settings.dir) | cached


def python(store: Store, *arguments: str) -> str:
    return subprocess.check_output([sys.executable, *arguments], env=environment_of(store), text=True)


MARKS = {"explain": 1.0, "ls": 3.0, "stats": 3.0, "a write that starts a sweep": 0.1}  # seconds
MAX_MEGABYTES = 200

WRITE = """
import subprocess, time  # torch has imported these
from magicache.config import Settings
from magicache.store import open_store
from tests.store.samples import put
store = open_store(Settings.from_environment())
began = time.perf_counter()
put(store, 2)
print(time.perf_counter() - began)
"""


def fill_large(folder: str, count: int) -> Store:
    """Each variant has a key and a blob of its own, and five blobs that all share. The last one has just missed."""
    store = Store(Settings(dir=folder))
    shared = {role: role.encode() for role in ("checks", "frame", "graph", "summary")} | {"premises": b"{}"}
    for number in range(count):
        contents = shared | {"history": b"%d" % number * 50}
        key = blob_id(b"%d" % number)[:32]
        variant, blobs = sample(number, key=key, tag=f"model{number % 50}", contents=contents, **RECORD)
        files = {format.record_name(key, variant.id): format.encode_record(variant, ())}
        for sha256, content in blobs.items():
            files[format.blob_name(sha256)] = format.encode_blob(sha256, content, (), compress_from=1 << 20)
        for name, stored in files.items():
            if not os.path.exists(path := store.local.folder.path(name)):
                store.local.folder.make(os.path.dirname(name))
                with open(path, "wb") as file:
                    file.write(stored)
    store.note(Event("miss", variant.tag, "its code changed", "code", key, variant.id))
    return store


def measure(store: Store, *arguments: str) -> tuple[float, float, float]:
    """Run Python, and return its seconds, CPU seconds and peak megabytes."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], env=environment_of(store), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def write_with_a_sweep_due(store: Store) -> float:
    store.local.folder.put("usage", b"swept 1000\n1\n")
    python(store, "-c", WRITE.replace("put(store, 2)", ""))  # caches the bytecode
    seconds = float(python(store, "-c", WRITE))
    with store.local.folder.open_for_append("locks/sweep") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the sweeper holds it until it ends
    return seconds


def large(count: int) -> bool:
    """Print the figures, and say whether all are within their marks."""
    is_met = True
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        store = fill_large(f"{folder}/store", count)
        stack.callback(shutil.rmtree, trust.temporary_folder(store.settings.dir), ignore_errors=True)
        time.sleep(2)  # newer files are not indexed
        sweep = ("-m", "magicache.store.sweeper", store.settings.dir, "0", str(store.settings.max_size))
        jobs = [("ls, with no index", ("-m", "magicache", "ls"), 1), ("the sweeper, with no index", sweep, 1)]
        jobs += [(verb, ("-m", "magicache", verb), 3) for verb in ("explain", "ls", "stats")]
        jobs += [("the sweeper", sweep, 1)]
        print(f"{count:,} variants")
        for name, arguments, runs in jobs:
            figures = [measure(store, *arguments) for _ in range(runs)]
            seconds, cpu, megabytes = map(statistics.median, zip(*figures, strict=True))
            is_met &= seconds <= MARKS.get(name, seconds) and megabytes <= MAX_MEGABYTES
            print(f"{name:28} {seconds:6.2f} s {cpu:6.2f} CPU s {megabytes:5.0f} MB", flush=True)
        name, seconds = "a write that starts a sweep", write_with_a_sweep_due(store)
        print(f"{name:28} {seconds:6.3f} s")
    return is_met and seconds <= MARKS[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=41)
    parser.add_argument("--large", type=int, nargs="?", const=100_000, metavar="VARIANTS")
    arguments = parser.parse_args()
    if arguments.large:
        sys.exit(not large(arguments.large))
    runs = arguments.runs
    with tempfile.TemporaryDirectory() as folder:
        stores = {count: fill(f"{folder}/{count}", count) for count in (10, 10_000)}
        times: dict[int, list[list[float]]] = {count: [] for count in stores}
        for _ in range(runs):
            for count, store in stores.items():
                times[count].append([float(word) for word in python(store, "-c", HIT).split()])

        print(f"{'variants':>8} {'imports':>10} {'hit':>10} {'catalog':>10} {'publish':>10} {'sweep':>10} {'ls':>10}")
        hits = []
        for count, store in stores.items():
            figures = [statistics.median(column) for column in zip(*times[count], strict=True)]
            hits.append(figures[1])
            for action in (
                lambda store: store.catalog("model1"),
                lambda store: put(store, 2),
                lambda store: eviction.sweep(store.local.folder, store.settings.max_size),
                lambda store: python(store, "-m", "magicache", "ls"),
            ):
                seconds = []
                for _ in range(5):
                    began = time.perf_counter()
                    action(store)
                    seconds.append(time.perf_counter() - began)
                figures.append(statistics.median(seconds))
            print(f"{count:>8}", *(f"{1000 * figure:>7.2f} ms" for figure in figures))
        print(f"A hit at 10,000 variants takes {hits[1] / hits[0]:.3f} times as long as at 10 (medians of {runs}).")
        sys.exit(hits[1] > 1.1 * hits[0])


if __name__ == "__main__":
    main()
