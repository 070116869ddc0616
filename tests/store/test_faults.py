"""After any fault, no read is wrong, nothing raises, and what is published next is found."""

import errno
import fcntl
import itertools
import multiprocessing
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from magicache.errors import Damaged
from magicache.store import counters, format
from tests.store import faults
from tests.store.samples import KEY, SIGNING_KEY, blob_path, files, loadable, put, record_path, run, sample

LARGE = {"code": b"code", "kernel": b"compressible " * 100_000}


def compile_once(store, *args, **kwargs):
    """What a miss does."""
    variant, blobs = sample(*args, **kwargs)
    with store.lock(KEY, "model"):
        return variant in loadable(store) or store.publish(variant, blobs)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_step_of_a_write_leaves_the_old_or_the_new(new_store, tmp_path):
    old, new = sample(), sample(contents={"code": b"new code", "kernel": b"new kernel"}, created=2.0)

    def write_until(last_step, store):
        steps = itertools.count()

        def kill(name, arguments):
            if next(steps) == last_step:
                if name == "write":
                    real_write(arguments[0], arguments[1][: len(arguments[1]) // 2])
                os.kill(os.getpid(), signal.SIGKILL)

        real_write = os.write
        faults.interpose(kill)
        with store.lock(KEY, "model"):
            store.publish(*new)

    outcomes = []
    for step in itertools.count():
        store = new_store(dir=str(tmp_path / str(step)), lock_timeout=5)
        with store.lock(KEY, "model"):
            store.publish(*old)
        writer = multiprocessing.get_context("fork").Process(target=write_until, args=(step, store))
        writer.start()
        writer.join()
        [survivor] = loadable(store)
        outcomes.append(survivor)
        with store.lock(KEY, "model"):
            assert store.publish(*new)
        assert loadable(store) == [new[0]]
        if writer.exitcode == 0:
            break
        assert writer.exitcode == -signal.SIGKILL
    assert [variant for variant, _ in itertools.groupby(outcomes)] == [old[0], new[0]]
    assert step > 15
    assert counters.stats()["errors"] == counters.stats()["timeouts"] == 0


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :] if data else b"\1"


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "header flipped": lambda path: path.write_bytes(flip(path.read_bytes(), 3)),
    "content flipped": lambda path: path.write_bytes(flip(path.read_bytes(), path.stat().st_size - 2)),
    "missing": lambda path: path.unlink(),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "far too large": lambda path: os.truncate(path, 2 * format.MAX_BLOB_BYTES),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("keys", [(), (SIGNING_KEY,)], ids=["unsigned", "signed"])
def test_damage_to_each_file_is_a_miss_that_the_next_publish_heals(new_store, damage, keys):
    store = new_store(signing_keys=keys)
    variant = put(store, contents=LARGE)
    for path in files(store.settings.dir, "variants", "blobs"):
        DAMAGE[damage](path)
        assert loadable(store) == []
        assert compile_once(store, contents=LARGE)
        assert loadable(new_store(signing_keys=keys)) == [variant]


@pytest.mark.parametrize("damage", ["emptied", "cut short", "header flipped", "missing"])
def test_damage_to_the_bookkeeping_costs_no_hit(store, damage):
    compile_once(store)
    for path in [*files(store.settings.dir, "tags", "locks"), Path(store.local.folder.path("usage"))]:
        DAMAGE[damage](path)
    assert compile_once(store, 2)
    assert loadable(store) == [sample(1)[0], sample(2)[0]]
    assert counters.stats()["errors"] == 0


def test_a_damaged_record_is_removed_with_one_warning(store, warnings):
    paths = [record_path(store, put(store, number)) for number in (1, 2)]
    for path in paths:
        DAMAGE["content flipped"](path)
    assert list(store.variants(KEY)) == []
    assert not any(path.exists() for path in paths)
    [warning] = warnings()
    assert "checksum" in warning
    assert counters.stats()["errors"] == 2


@pytest.mark.parametrize(
    ("call", "code"), [("open", errno.EIO), ("write", errno.ENOSPC), ("fsync", errno.EDQUOT), ("replace", errno.ESTALE)]
)
def test_a_failed_write_leaves_nothing_behind(store, warnings, monkeypatch, code, call):
    kept = put(store, 1)
    with monkeypatch.context() as patch:
        faults.interpose(faults.failing(code, only_writes=True), [call], patch.setattr)
        assert not compile_once(store, 2)
        assert not compile_once(store, 3)
        assert loadable(store) == [kept]
    [warning] = warnings()
    assert os.strerror(code) in warning
    assert files(store.settings.dir, "tmp") == []
    assert compile_once(store, 2)
    assert len(loadable(store)) == 2


def test_a_limit_that_the_kernel_enforces_is_a_fault_like_any_other(store):
    output, errors = run(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        print(store.publish(*sample()))
        store.note(Event("miss"))
        """,
        dir=store.settings.dir,
    )
    assert (output, errors.count("\n")) == ("False\n", 1)
    assert os.strerror(errno.EFBIG) in errors
    assert compile_once(store)


def test_a_store_that_cannot_be_written_still_hits(new_store):
    with tempfile.TemporaryDirectory() as folder:  # unlike tmp_path, other users can reach it
        put(new_store(dir=folder))
        for parent, _, _ in os.walk(folder):
            os.chmod(parent, 0o555)
        output, errors = run(
            """
            import tempfile, magicache.store.eviction, magicache.store.locks
            if os.geteuid() == 0:  # as in an image that root built and another user runs
                os.seteuid(65534)
            [variant] = loadable(store)
            store.note(Event("hit", tier=store.used(variant)))
            print(counters.stats()["errors"])
            with store.lock(KEY, "model"):
                print(store.publish(*sample(2)))
            """,
            dir=folder,
        )
    assert output.split() == ["0", "False"]
    assert errors.count("\n") == 1


def test_a_store_that_is_a_file_is_a_miss(new_store, tmp_path, warnings):
    (tmp_path / "file").write_text("mine")
    assert not compile_once(new_store(dir=str(tmp_path / "file")))
    assert len(warnings()) == 1
    assert (tmp_path / "file").read_text() == "mine"


def test_a_store_deleted_while_in_use_comes_back(store):
    variant = put(store)
    with store.lock(KEY, "model"):
        shutil.rmtree(store.settings.dir)
        with pytest.raises(Damaged, match="missing"):
            store.read(variant, "code")
        store.used(variant)
        store.discard(variant)
        put(store)
    assert loadable(store) == [variant]


def test_a_store_deleted_in_the_middle_of_a_write_is_whole_afterwards(store, monkeypatch):
    def delete_before_the_record(name, arguments):
        if "variants" in arguments[1]:
            shutil.rmtree(store.local.folder.path("blobs"))

    faults.interpose(delete_before_the_record, ["replace"], monkeypatch.setattr)
    assert [put(store)] == loadable(store)


def test_without_locks_the_compile_goes_ahead(store, monkeypatch, warnings):
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: faults.failing(errno.ENOLCK)("flock", arguments))
    assert compile_once(store, 1)
    assert compile_once(store, 2)
    assert len(loadable(store)) == 2
    [warning] = warnings()
    assert os.strerror(errno.ENOLCK) in warning


def test_a_stale_handle_is_opened_again(store, monkeypatch):
    variant, calls = put(store), itertools.count()

    def stale_every_other_time(name, arguments):
        if next(calls) % 2 == 0:
            faults.failing(errno.ESTALE)(name, arguments)

    with monkeypatch.context() as patch:
        faults.interpose(stale_every_other_time, ["fstat"], patch.setattr)
        assert loadable(store) == [variant]


@pytest.mark.parametrize("call", ["listdir", "open", "stat"])
def test_a_mount_that_stays_stale_is_a_miss_that_removes_nothing(store, monkeypatch, call):
    variant = put(store)
    with monkeypatch.context() as patch:
        faults.interpose(faults.failing(errno.ESTALE, under=store.settings.dir), [call], patch.setattr)
        assert loadable(store) == store.catalog("model") == []
    assert loadable(store) == [variant]


def test_eviction_during_a_load_is_a_miss(store, new_store):
    variant = put(store)
    assert store.read(variant, "code") == b"code 1"
    put(new_store(max_size=4000), 2)
    assert not blob_path(store, variant.blobs["kernel"]).exists()
    with pytest.raises(Damaged):
        store.read(variant, "kernel")
    assert compile_once(store)
    assert variant in loadable(store)


@pytest.mark.parametrize("fatal", [MemoryError, AssertionError, KeyboardInterrupt])
def test_fatal_errors_are_never_swallowed(store, monkeypatch, fatal):
    variant = put(store)

    def hook(name, arguments):
        if str(arguments[0]).startswith(store.settings.dir):
            raise fatal

    actions = [
        lambda: list(store.variants(KEY)),
        lambda: store.read(variant, "code"),
        lambda: store.publish(*sample(2)),
        lambda: store.used(variant),
        lambda: store.discard(variant),
        lambda: store.catalog("model"),
        lambda: store.lock(KEY, "model").__enter__(),
    ]
    with monkeypatch.context() as patch:
        faults.interpose(hook, ["open", "utime"], patch.setattr)
        for action in actions:
            with pytest.raises(fatal):
                action()
