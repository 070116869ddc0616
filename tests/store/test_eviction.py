import errno
import fcntl
import os
import sys
import threading
import time
from pathlib import Path

import pytest

from magicache.store import eviction
from tests.store import faults
from tests.store.samples import (
    KEY,
    blob_path,
    files,
    hex32,
    left_behind,
    loadable,
    noise,
    put,
    record_path,
    run,
    sample,
)
from tests.store.servers import until

DAY = 86400


def size(root):
    return sum(path.stat().st_size for path in files(root, "variants", "blobs", "tmp"))


def put_aged(store, number, **contents):
    """A variant of about 10 kB, last used `number` seconds into 1970."""
    variant = put(store, number, contents={"own": noise(10_000, number), **contents})
    for path in (record_path(store, variant), blob_path(store, variant.blobs["own"])):
        os.utime(path, (number, number))
    return variant


def test_the_least_recently_used_go_first_and_shared_blobs_stay(new_store):
    store = new_store(max_size=50_000)
    first, _, third, fourth = (put_aged(store, number, shared=b"runtime") for number in range(1, 5))
    store.used(first)
    fifth = put_aged(store, 5, shared=b"runtime")
    assert list(store.variants(KEY)) == loadable(store) == [first, third, fourth, fifth]


def test_many_writers_stay_under_the_limit(new_store):
    for number in range(40):
        store = new_store(max_size=100_000)
        latest = put(store, number, key=hex32(number), tag=str(number), contents={"own": noise(10_000, number)})
        assert size(store.settings.dir) <= 100_000
        assert loadable(store, latest.key) == [latest]
    top = Path(store.settings.dir, "v1")
    assert 7 <= len(os.listdir(top / "variants")) == len(os.listdir(top / "tags")) < 10


def test_a_variant_larger_than_the_store_is_refused_and_evicts_nothing(new_store, warnings):
    store = new_store(max_size=20_000)
    kept = put(store)
    assert not store.publish(*sample(2, contents={"own": noise(30_000)}))
    assert loadable(store) == [kept]
    assert "MAGICACHE_MAX_SIZE" in warnings()[0]


def test_orphans_and_temporary_files_go_once_no_writer_can_need_them(store):
    kept = put(store, 1)
    store.discard(put(store, 2))
    left_behind(store, b"of a killed writer")
    before = size(store.settings.dir)
    assert eviction.sweep(store.local.folder, 10**9) == before
    assert eviction.sweep(store.local.folder, 10**9, now=time.time() + DAY) == size(store.settings.dir) < before
    assert files(store.settings.dir, "tmp") == []
    assert {path.name for path in files(store.settings.dir, "blobs")} == set(kept.blobs.values())


def test_a_write_sweeps_daily_even_below_the_limit(store, monkeypatch):
    put(store, 1)
    left = Path(left_behind(store, b"of a killed writer"))
    os.utime(left, (1, 1))
    put(store, 2)
    assert left.exists()
    tomorrow = time.time() + DAY + 1
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    put(store, 3)
    assert not left.exists()


def test_files_that_are_not_ours_are_left_alone(store):
    put(store)
    names = ["notes.txt", "v1/tmp/notes.txt", "v1/blobs/ab/notes.txt", f"v1/variants/{KEY}/notes.txt"]
    foreign = [Path(store.settings.dir, name) for name in names]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    eviction.sweep(store.local.folder, 1, now=time.time() + DAY)
    assert [path.read_text() for path in foreign] == ["mine"] * 4


def test_a_sweep_in_the_middle_of_a_write_spares_its_blobs(store, monkeypatch):
    put_aged(store, 1)
    put_aged(store, 2)
    variant, blobs = sample(3, contents={"own": noise(10_000, 1), "new": b"new"})
    survived = []

    def sweep_before_the_record(name, arguments):
        if "variants" in arguments[1]:
            eviction.sweep(store.local.folder, 1)
            survived.extend(blob_path(store, sha256).exists() for sha256 in blobs)

    faults.interpose(sweep_before_the_record, ["replace"], monkeypatch.setattr)
    assert store.publish(variant, blobs)
    assert survived == [True, True]
    assert [variant.id for variant in loadable(store)] == [hex32(2), hex32(3)]


def test_a_shared_folder_is_bounded_too(machine, tmp_path):
    for number in range(8):
        store = machine(f"file://{tmp_path}/remote", max_size=40_000)
        put(store, number, contents={"own": noise(10_000, number)})
        store.flush()
    assert 20_000 < size(tmp_path / "remote") <= 40_000


def test_the_graph_and_kernels_of_a_frame_in_use_stay(new_store):
    store = new_store(max_size=50_000)
    parts = [
        put(store, 1, kind="graph", contents={"graph": b"graph", "kernel-0": b"kernel"}),
        put(store, 2, kind="graph", contents={"binary": b"kernel"}),
        put(store, 3, kind="graph", contents={"graph": b"graph", "tuned": b"tuned kernel"}),
        put(store, 4, kind="graph", contents={"binary": b"tuned kernel"}),
    ]
    stray = put(store, 5, kind="graph", contents={"graph": b"of no frame"})
    for variant in (*parts, stray):
        os.utime(record_path(store, variant), (1, 1))
    hot = put_aged(store, 6, graph=b"graph")
    for number in range(7, 15):
        store.used(hot)
        put_aged(store, number)
    kept = loadable(store)
    assert kept[:5] == [*parts, hot] and len(kept) < 9


def test_bytes_written_during_a_sweep_count_towards_the_next(store, monkeypatch):
    put(store)
    listed = eviction.list_blobs

    def list_while_another_writes(folder):
        eviction.note_write(folder, 5000, 10**9)
        return listed(folder)

    monkeypatch.setattr(eviction, "list_blobs", list_while_another_writes)
    kept = eviction.sweep(store.local.folder, 10**9)
    assert int(store.local.folder.get("usage").split()[-1]) == kept + 5000


@pytest.fixture
def large_and_due(store):
    """Makes the store too large to sweep in a call, with a sweep due. Gives a file that the sweep removes."""
    for number in range(300):
        store.local.write(*sample(number, key=hex32(number), contents={}), sync=False)
    left = Path(left_behind(store, b"of a killed writer"))
    os.utime(left, (1, 1))
    store.local.folder.put("usage", b"swept 1000\n1\n")
    return left


@pytest.mark.parametrize("has_locks", [True, False])
def test_one_other_process_sweeps_a_large_store(store, large_and_due, tmp_path, monkeypatch, has_locks):
    python = tmp_path / "python"
    wait = f"while [ ! -e {tmp_path}/go ]; do sleep 0.05; done"
    python.write_text(f'#!/bin/sh\necho >> {tmp_path}/starts\n{wait}\nexec {sys.executable} "$@"')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", lambda *arguments: faults.failing(errno.ENOLCK)("flock", arguments))
    try:
        written = [put(store, number) for number in (1, 2, 3)]
        assert large_and_due.exists()
    finally:
        (tmp_path / "go").touch()
    until(lambda: int(store.local.folder.get("usage").split()[2]) > 1)
    assert not large_and_due.exists() and loadable(store) == written
    assert (tmp_path / "starts").read_text() == "\n"


def test_the_sweep_of_a_large_store_outlives_its_writer(store, large_and_due):
    output, _ = run(f"put(store); print(os.path.exists('{large_and_due}'))", dir=store.settings.dir)
    assert output == "True\n"
    until(lambda: not store.local.folder.get("usage").startswith(b"swept 1000\n"))
    assert not large_and_due.exists()


@pytest.mark.parametrize("executable", ["", "/nonexistent", "/bin/false"])
def test_a_thread_sweeps_where_no_python_can_be_started(store, large_and_due, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    sweepers, sweep = [], eviction.sweep
    monkeypatch.setattr(eviction, "sweep", lambda *given: sweepers.append((sweep(*given), threading.get_ident())))
    put(store)
    [(_, thread)] = until(lambda: sweepers)
    assert thread != threading.get_ident() and not large_and_due.exists()
