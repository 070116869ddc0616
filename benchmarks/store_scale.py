"""Does a hit slow down as the store grows? `python -m benchmarks.store_scale`

Times the store's part of a hit (variants, 20 reads, used, note) in new processes, alternating between
a store of 10 variants and one of 10,000. Also times what does grow: a sweep, and `magicache ls`.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

from magicache.config import Settings
from magicache.store import Store, blob_id, eviction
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


def python(store: Store, *arguments: str) -> str:
    # With bytecode cached, as in an installed package.
    cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{store.settings.dir}-bytecode"}
    env = environment(dir=store.settings.dir) | cached
    return subprocess.check_output([sys.executable, *arguments], env=env, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=41)
    runs = parser.parse_args().runs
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
