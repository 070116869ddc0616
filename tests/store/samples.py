"""Variants to store, and ways to look at a store, shared by the tests, their child processes and the benchmarks."""

import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path

from magicache.errors import Damaged
from magicache.store import Variant, blob_id
from magicache.store.records import Details

ROOT = Path(__file__).parents[2]
KEY = "ab" * 16
SIGNING_KEY = b"dummy-signing-key-number-one"
OTHER_SIGNING_KEY = b"dummy-signing-key-number-two"


def hex32(number):
    return f"{number:032x}"


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def sample(number=1, *, key=KEY, contents=None, **fields):
    """A variant and its blobs, as `publish` takes them."""
    if contents is None:
        contents = {"code": b"code %d" % number, "kernel": b"kernel %d " % number * 300}
    fields = {"kind": "aot", "tag": "model", "frame": "forward", "created": float(number)} | fields
    fields["details"] = Details.from_json(fields.get("details", {}))
    variant = Variant(key, hex32(number), blobs={role: blob_id(data) for role, data in contents.items()}, **fields)
    return variant, {blob_id(data): data for data in contents.values()}


def put(store, *args, **kwargs):
    variant, blobs = sample(*args, **kwargs)
    assert store.publish(variant, blobs)
    return variant


def left_behind(store, data):
    """A temporary file, as a killed writer leaves it."""
    path = Path(store.local.folder.make("tmp"), os.urandom(16).hex())
    path.write_bytes(data)
    return str(path)


def loadable(store, key=KEY):
    """The variants whose every blob can be read. No read may give other bytes than were stored."""
    whole = []
    for variant in store.variants(key):
        try:
            for role, sha256 in variant.blobs.items():
                assert blob_id(store.read(variant, role)) == sha256
        except (Damaged, OSError):
            continue
        whole.append(variant)
    return whole


def files(root, *folders):
    tops = [Path(root, "v1", folder) for folder in folders] or [Path(root)]
    return sorted(path for top in tops for path in top.rglob("*") if path.is_file())


def record_path(store, variant):
    return Path(store.settings.dir, "v1/variants", variant.key, variant.id)


def blob_path(store, sha256):
    return Path(store.settings.dir, "v1/blobs", sha256[:2], sha256)


PRELUDE = """
import os, sys
from magicache import errors
from magicache.store import counters
from magicache.config import Settings
from magicache.store import Event, open_store
from tests.store.samples import KEY, hex32, loadable, put, sample
store = open_store(Settings.from_environment())
"""


def environment(**settings):
    """Ours, without any setting or cloud credential of the user's, and with MAGICACHE_<NAME> for each given."""
    foreign = ("MAGICACHE_", "MAGI_COMPILE_", "AWS_", "AZURE_", "GOOGLE_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    ours = {f"MAGICACHE_{name.upper()}": str(value) for name, value in settings.items()}
    return kept | ours | {"PYTHONPATH": str(ROOT), "NO_PROXY": "127.0.0.1"}


def start(code, *, dir, env=None, **settings):
    """Run `code` in a new process that has `store` open."""
    command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=environment(dir=dir, **settings) | (env or {}), text=True, **pipes)


def finish(process):
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors


def run(code, **settings):
    return finish(start(code, **settings))
