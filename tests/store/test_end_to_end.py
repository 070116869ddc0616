"""Faults under a real compiled call: it gives the right result, and the next start hits.

These are the faults that the code around the store has to handle. Those that the store hides are in test_faults.py.
"""

import json
import shutil

import pytest

from tests.store.samples import SIGNING_KEY, files, noise
from tests.store.servers import redis_url

SCRIPT = """
import errno, json, os, shutil, sys
import torch
import magicache
from magicache.store import Store
from tests.store import faults

CACHE = os.environ["MAGICACHE_DIR"]

def before(method, action):
    real = getattr(Store, method)
    setattr(Store, method, lambda *arguments: (action(), real(*arguments))[1])

exec(sys.argv[1])

@magicache.compile(backend="aot_eager")
def wave(x):
    return x.sin() * 2

x = torch.arange(4.0)
assert torch.equal(wave(x), x.sin() * 2)
print(json.dumps(magicache.stats()))
"""


def call(project, fault="", **settings):
    project.write("main.py", SCRIPT)
    run = project.run("main.py", fault, **settings)
    return json.loads(run.stdout), [line for line in run.stderr.splitlines() if line.startswith("magicache:")]


def assert_hits(project, fault="", **settings):
    stats, warnings = call(project, fault, **settings)
    assert (stats["hits"], stats["misses"], stats["errors"], warnings) == (1, 0, 0, [])
    return stats


@pytest.fixture(scope="module")
def filled_store(new_project):
    project = new_project()
    assert call(project)[0]["misses"] == 1
    return project.cache


@pytest.fixture
def warm(project, filled_store):
    shutil.copytree(filled_store, project.cache)
    return project


@pytest.mark.parametrize(
    ("folders", "damage"),
    [
        pytest.param(("blobs", "events"), lambda data: data[:-1] + bytes([data[-1] ^ 1]), id="blobs flipped"),
        pytest.param((), lambda data: noise(len(data)), id="everything overwritten", marks=pytest.mark.slow),
    ],
)
def test_damaged_files(warm, folders, damage):
    for path in files(warm.cache, *folders):
        path.write_bytes(damage(path.read_bytes()))
    stats, _ = call(warm)
    assert stats["misses"] == 1 and stats["errors"] > 0
    assert_hits(warm)


@pytest.mark.slow
def test_eviction_during_a_load(warm):
    evict = """
reads = []
def evict():
    reads.append(1)
    if len(reads) == 3:
        shutil.rmtree(f"{CACHE}/v1/blobs")
before("read", evict)
"""
    assert call(warm, evict)[0]["misses"] == 1
    assert_hits(warm)


@pytest.mark.slow
def test_a_read_only_file_system(warm):
    assert_hits(warm, "faults.interpose(faults.failing(errno.EROFS, under=CACHE, only_writes=True))")


@pytest.mark.slow
def test_a_store_that_is_deleted_while_compiling(project):
    fault = "once = iter([True]); before('publish', lambda: next(once, False) and shutil.rmtree(CACHE))"
    stats, warnings = call(project, fault)
    assert stats["misses"] == 1 and len(warnings) <= 1
    assert_hits(project)


@pytest.mark.slow
def test_a_full_disk(project):
    stats, [warning] = call(project, "faults.interpose(faults.failing(errno.ENOSPC, under=CACHE + '/v1/tmp'))")
    assert stats["misses"] == 1 and "No space left" in warning


@pytest.mark.slow
def test_a_new_machine_hits_through_the_remote_and_then_without_it(project, redis_client, redis_port):
    remote = redis_url(redis_port)
    signed = {"MAGICACHE_SIGNING_KEY": SIGNING_KEY.decode(), "MAGICACHE_REMOTE_TIMEOUT": 30}
    assert call(project, MAGICACHE_REMOTE=remote, **signed)[0]["misses"] == 1
    shutil.rmtree(project.cache)
    assert assert_hits(project, MAGICACHE_REMOTE=remote, new_machine=True, **signed)["remote_hits"] == 1
    assert assert_hits(project, new_machine=True, **signed)["remote_hits"] == 0
