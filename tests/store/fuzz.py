"""Fuzzes the record, blob and bundle parsers: `python -m tests.store.fuzz [--seconds N] [--seed N]`.

A parser must refuse with Damaged, or give something valid. Checksums stop nearly every blind
change, so half of the cases are changed first and checksummed afterwards, as only a forger could.
"""

import argparse
import functools
import io
import itertools
import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import xxhash

from magicache.config import Settings
from magicache.errors import Damaged
from magicache.store import Store, blob_id, format
from magicache.store.bundle import import_bundle, write_bundle
from tests.store.samples import KEY, SIGNING_KEY, files, loadable, noise, put, sample

TOKENS = [b"\n", b" ", b"\0", b"\xff", b"../", b"-1", b"9" * 12, b"9" * 5000, b"NaN", b"[" * 3000, b'"', b"\\ud800"]
VALUES = [None, True, -1, 1e308, 10**400, float("inf"), "", "../x", "f" * 32, [], [[]], {}, {"a": None}, {"a": "b"}]
VARIANT, _ = sample(factors={"torch": "2.13"}, details={"premises": [["x", 1]]})
CONTENT = noise(200) * 20


def mutate(data, rng):
    for _ in range(rng.choice([0, *[1] * 8, 2, 2, 5])):
        start = rng.randrange(len(data) + 1)
        end = min(len(data), start + rng.choice([0, 1, 1, 4, 64, len(data)]))
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start:end])
        middle = rng.choice([b"", flipped, data[start:end] * 2, rng.choice(TOKENS), rng.randbytes(rng.randrange(9))])
        data = data[:start] + middle + data[end:]
    return data


def record(rng):
    name, keys = format.record_name(VARIANT.key, VARIANT.id), rng.choice([(), (SIGNING_KEY,)])
    stored = format.encode_record(VARIANT, keys)
    if rng.random() < 0.5:
        assert format.decode_record(name, mutate(stored, rng), keys) == VARIANT
        return
    fields = json.loads(stored.partition(b"\n")[2])
    if rng.random() < 0.5:
        fields[rng.choice(list(fields))] = rng.choice(VALUES)
    variant = format.decode_record(
        name, format.seal("json", name, mutate(json.dumps(fields).encode(), rng), keys), keys
    )
    assert (variant.key, variant.id) == (VARIANT.key, VARIANT.id)
    assert format.encode_record(variant, keys)


def blob(rng):
    sha256, keys = blob_id(CONTENT), rng.choice([(), (SIGNING_KEY,)])
    if rng.random() < 0.5:
        stored = mutate(format.encode_blob(sha256, CONTENT, keys, compress_from=rng.choice([0, 1 << 20])), rng)
    else:
        packed = format.encode_blob(sha256, CONTENT, keys, compress_from=0).partition(b"\n")[2]
        stored = format.seal("zstd", format.blob_name(sha256), mutate(packed, rng), keys)
    assert format.decode_blob(sha256, stored, keys) == CONTENT


@functools.cache
def _valid_bundle():
    with tempfile.TemporaryDirectory() as folder:
        store, file = Store(Settings(dir=folder)), io.BytesIO()
        variants = [put(store, number, contents={"own": b"%d" % number, "shared": b"shared"}) for number in (1, 2)]
        write_bundle(store.settings, variants, file)
        return file.getvalue(), variants


def bundle(rng):
    data, variants = _valid_bundle()
    if rng.random() < 0.5:
        data = mutate(data, rng)
    else:
        body = mutate(data[: data.rindex(b"end ")], rng)
        data = body + b"end %s\n" % xxhash.xxh3_128_hexdigest(body).encode()
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(dir=f"{folder}/deep/store")
        try:
            imported = import_bundle(settings, io.BytesIO(data))
        except Damaged:
            assert files(folder) == []
            raise
        assert loadable(Store(settings), KEY) == imported
        assert all(variant in variants for variant in imported)
        assert all(path.is_relative_to(Path(settings.dir)) for path in files(folder))


TARGETS = {"record": record, "blob": blob, "bundle": bundle}


def run(target, seeds):
    outcomes = Counter()
    for seed in seeds:
        try:
            TARGETS[target](random.Random(seed))
            outcomes["accepted"] += 1
        except Damaged:
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"The {target} fuzzer found this; `--seed {seed}` starts with the same case.")
            raise
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=20, help="for each parser")
    parser.add_argument("--seed", type=int, default=random.randrange(10**12))
    options = parser.parse_args()
    for target in TARGETS:
        deadline = time.monotonic() + options.seconds
        seeds = itertools.takewhile(lambda _, end=deadline: time.monotonic() < end, itertools.count(options.seed))
        outcomes = run(target, seeds)
        print(f"{target}: {outcomes['refused']} refused, {outcomes['accepted']} accepted, from seed {options.seed}")


if __name__ == "__main__":
    main()
