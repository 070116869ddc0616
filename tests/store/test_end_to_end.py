"""Faults under a real compiled call: it gives the right result, and the next start hits."""

import json
import shutil
import signal
import socket

import pytest

from tests.store.samples import SIGNING_KEY, files, noise
from tests.store.servers import redis_url

SCRIPT = """
import errno, fcntl, json, os, shutil, signal, sys
import torch
import magicache
from magicache.store import Store
from tests.store import faults

CACHE = os.environ["MAGICACHE_DIR"]

def before(method, action):
    real = getattr(Store, method)
    setattr(Store, method, lambda *arguments: (action(), real(*arguments))[1])

def kill():
    os.kill(os.getpid(), signal.SIGKILL)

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
        pytest.param(("variants",), lambda data: data[:-9], id="records cut short", marks=pytest.mark.slow),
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
@pytest.mark.parametrize(
    "fault",
    [
        "fcntl.flock = lambda *arguments: faults.failing(errno.ENOLCK)('flock', arguments)",
        "faults.interpose(faults.failing(errno.ESTALE, under=CACHE + '/v1/variants'), ['listdir'])",
        "once = iter([True]); before('publish', lambda: next(once, False) and shutil.rmtree(CACHE))",
    ],
    ids=["ENOLCK", "ESTALE", "deleted while compiling"],
)
def test_a_fault_that_lets_the_write_through(project, fault):
    stats, warnings = call(project, fault)
    assert stats["misses"] == 1 and len(warnings) <= 1
    assert_hits(project)


@pytest.mark.slow
def test_a_full_disk(project):
    stats, [warning] = call(project, "faults.interpose(faults.failing(errno.ENOSPC, under=CACHE + '/v1/tmp'))")
    assert stats["misses"] == 1 and "No space left" in warning


@pytest.mark.slow
def test_a_kill_between_the_blobs_and_the_record_with_the_lock_held(project):
    project.write("main.py", SCRIPT)
    fault = "faults.interpose(lambda name, paths: '/v1/variants/' in str(paths[1]) and kill(), ['replace'])"
    assert project.run("main.py", fault, check=False).returncode == -signal.SIGKILL
    assert files(project.cache, "blobs") and files(project.cache, "tmp")
    stats, warnings = call(project, MAGICACHE_LOCK_TIMEOUT=5)
    assert (stats["misses"], warnings) == (1, [])
    assert_hits(project)


@pytest.mark.slow
def test_a_remote_that_never_answers(project):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        settings = {"MAGICACHE_REMOTE": redis_url(silent.getsockname()[1]), "MAGICACHE_TRUST": 1}
        stats, warnings = call(project, **settings)
        assert (stats["misses"], stats["remote_errors"], len(warnings)) == (1, 1, 1)
        assert_hits(project, **settings)


@pytest.mark.slow
def test_a_new_machine_hits_through_the_remote_and_then_without_it(project, remote):
    signed = {"MAGICACHE_SIGNING_KEY": SIGNING_KEY.decode(), "MAGICACHE_REMOTE_TIMEOUT": 30}
    assert call(project, MAGICACHE_REMOTE=remote, **signed)[0]["misses"] == 1
    shutil.rmtree(project.cache)
    assert assert_hits(project, MAGICACHE_REMOTE=remote, new_machine=True, **signed)["remote_hits"] == 1
    assert assert_hits(project, new_machine=True, **signed)["remote_hits"] == 0
