"""Do clients that are killed at random ever read a wrong byte? `python -m benchmarks.store_stress`

The clients publish, load and discard in one store that is too small for them all, so that eviction
runs throughout. Every variant's content follows from its record, so each read is compared with what
it must be, apart from the store's own checksums.
"""

import argparse
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from magicache import errors
from magicache.config import Settings
from magicache.errors import Damaged
from magicache.store import Event, Store, eviction
from tests.store.samples import files, noise, sample

KEYS = [f"{number:02x}" * 16 for number in range(40)]
MAX_SIZE = 4_000_000


def contents(seed: int) -> dict[str, bytes]:
    large = {"large": noise(1000, seed) * 1100} if seed % 10 == 0 else {}
    return {"own": noise(1000 + seed % 80_000, seed), "shared": noise(20_000, seed % 5)} | large


def client(settings: Settings, tally: Path) -> None:
    errors.log.setLevel(logging.ERROR)
    store, rng = Store(settings), random.Random()
    with tally.open("ab", buffering=0) as out:  # a byte for each outcome, so that a kill loses none
        while True:
            key, choice = rng.choice(KEYS), rng.random()
            if choice < 0.2:
                seed = rng.randrange(10**9)
                made = sample(rng.randrange(4), key=key, contents=contents(seed), reason=str(seed), created=time.time())
                with store.lock(key, "model"):
                    out.write(b"p" if store.publish(*made) else b"F")
                if choice < 0.02:
                    store.note(Event("miss"))
                continue
            for variant in store.variants(key):
                try:
                    read = {role: store.read(variant, role) for role in variant.blobs}
                except Damaged as error:
                    out.write(b"m" if "is missing" in str(error) else b"T")
                    store.discard(variant)
                    continue
                out.write(b"r" if variant.key == key and read == contents(int(variant.reason)) else b"W")
                store.used(variant)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    import magicache.store.locks  # noqa: F401  (once, and not in each new client)

    with tempfile.TemporaryDirectory() as folder:
        settings, tally = Settings(dir=f"{folder}/store", max_size=MAX_SIZE), Path(folder, "tally")

        def start() -> multiprocessing.process.BaseProcess:
            process = multiprocessing.get_context("fork").Process(target=client, args=(settings, tally), daemon=True)
            process.start()
            return process

        def kill(process: multiprocessing.process.BaseProcess) -> bool:
            process.kill()
            process.join()
            return process.exitcode != -9

        clients = [start() for _ in range(options.clients)]
        kills = crashes = 0
        deadline = time.monotonic() + options.seconds
        while time.monotonic() < deadline:
            time.sleep(random.uniform(0, 0.1))
            victim = random.randrange(len(clients))
            crashes += kill(clients[victim])
            clients[victim] = start()
            kills += 1
        crashes += sum(map(kill, clients))

        outcomes = Counter(tally.read_text())
        at_end = sum(map(os.path.getsize, files(settings.dir, "variants", "blobs", "tmp")))
        swept = eviction.sweep(Store(settings).local.folder, MAX_SIZE, now=time.time() + 60)
    print(f"{options.clients} clients, {options.seconds:g} s, {kills} kills, {crashes} crashes")
    print(f"{outcomes['p']} publishes, {outcomes['F']} failed")
    print(f"{outcomes['r']} right loads, {outcomes['m']} evicted while loading")
    print(f"{outcomes['W']} wrong loads, {outcomes['T']} torn files")
    print(f"{at_end} bytes at the end and {swept} after a later sweep; the limit is {MAX_SIZE}")
    sys.exit(bool(crashes or outcomes["W"] or outcomes["T"] or not outcomes["r"]))


if __name__ == "__main__":
    main()
