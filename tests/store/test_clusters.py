"""What pods, shared file systems and other machines' clocks do to a store."""

import logging
import os
import pwd
import threading
import time
from pathlib import Path

import pytest

from magicache.config import Settings
from magicache.errors import ConfigError
from magicache.store import counters, locks, mounts, trust
from magicache.store.remote.shared_folder import FolderBackend
from tests.store.samples import KEY, SIGNING_KEY, hex32, loadable, noise, put, record_path, run


@pytest.mark.parametrize("mode", [0o777, 0o2775], ids=["emptyDir", "fsGroup"])
def test_a_volume_that_others_can_write_gets_a_private_folder(new_store, tmp_path, warnings, monkeypatch, mode):
    monkeypatch.setattr(trust, "_is_private_group", lambda gid, uid: False)
    (volume := tmp_path / "store").mkdir()
    volume.chmod(mode)
    variant = put(new_store())
    assert loadable(new_store()) == [variant] and warnings() == []
    [own] = volume.iterdir()
    assert not own.stat().st_mode & 0o022
    own.rename(tmp_path / "elsewhere")
    own.symlink_to(tmp_path / "elsewhere")
    assert loadable(new_store()) == [] and "fsGroupChangePolicy" in warnings()[0]


def test_group_0_is_not_private():
    assert "group" in trust.other_writers(os.stat_result((0o775, 0, 0, 0, 0, 0, 0, 0, 0, 0)))


def test_a_user_with_no_home_gets_a_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert Path(Settings.from_environment({}).dir).parent == tmp_path


def test_the_variables_of_a_kubernetes_service_get_no_warning(warnings):
    endings = ("PORT", "SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_TLS", "PORT_6379_TCP", "PORT_6379_TCP_ADDR")
    Settings.from_environment({f"MAGICACHE_{service}{end}": "1" for end in endings for service in ("", "REDIS_")})
    assert warnings() == []


@pytest.mark.parametrize("path", ["$SCRATCH/x", "${SCRATCH}/x", "$(SCRATCH)/x"])
def test_an_unset_variable_in_a_path_is_named(monkeypatch, path):
    monkeypatch.delenv("SCRATCH", raising=False)
    with pytest.raises(ConfigError, match="SCRATCH is not"):
        Settings.from_environment({"MAGICACHE_DIR": path})


def test_a_comment_may_follow_a_key(tmp_path):
    (tmp_path / "keys").write_bytes(SIGNING_KEY + b"#1  # made in March\n")
    settings = Settings.from_environment({"MAGICACHE_SIGNING_KEY_FILE": str(tmp_path / "keys")})
    assert settings.signing_keys == (SIGNING_KEY + b"#1",)


def test_a_name_that_nfs_remembers_as_missing_is_found(new_store, monkeypatch):
    """A client keeps "no such file" until it revalidates the folder, as it does when that is opened."""
    missing, listdir, scandir = set(), os.listdir, os.scandir

    def remembering(path):
        if path in missing or not os.path.exists(path):
            missing.add(path)
            raise FileNotFoundError(path)
        return listdir(path)

    def revalidating(folder):
        missing.difference_update([path for path in missing if os.path.dirname(path) == folder])
        return scandir(folder)

    reader = new_store()
    put(reader, key=hex32(1))
    monkeypatch.setattr(os, "listdir", remembering)
    monkeypatch.setattr(os, "scandir", revalidating)
    assert loadable(reader) == [] and missing
    run("put(store)", dir=reader.settings.dir)
    assert len(loadable(reader)) == 1


@pytest.mark.parametrize("kind", ["fuse", "virtiofs", "fuse.gcsfuse", "nfs4", "one of next year"])
def test_only_a_known_file_system_counts_as_local(monkeypatch, kind):
    monkeypatch.setattr(mounts, "file_system", lambda path: "ext4" if path == "/" else kind)
    assert mounts.is_network("/mnt") and not mounts.is_network("/")


def test_a_clock_that_was_set_back_evicts_no_new_entry(new_store, monkeypatch):
    store, fsync = new_store(max_size=100_000), os.fsync

    def fill(numbers):
        return [put(store, number, contents={"kernel": noise(9000, number)}) for number in numbers]

    with monkeypatch.context() as ahead:
        ahead.setattr(os, "fsync", lambda file: (fsync(file), os.utime(file, (time.time() + 86400,) * 2)))
        old = fill(range(8))
    new = fill(range(8, 14))
    assert set(map(str, new)) <= set(map(str, loadable(store)))
    assert not all(record_path(store, variant).exists() for variant in old)


def test_a_fast_clock_steals_no_lease(new_store, tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "is_network", lambda path: True)
    store = new_store(lock_timeout=0.3)
    with store.lock(KEY, "model"):
        for path in (tmp_path / "store/v1/locks").iterdir():
            os.utime(path, (time.time() - 3600,) * 2)
        with new_store(lock_timeout=0.3).lock(KEY, "model"):
            assert counters.stats()["timeouts"] == 1


def test_a_fast_clock_ends_no_turn_at_a_remote_lease(tmp_path, monkeypatch):
    first, second = (FolderBackend(Settings(remote=f"file://{tmp_path}")) for _ in range(2))
    assert first.swap("leases/a", None, b"1", 30)
    get, now, outcomes = first._folder.get, time.time(), []

    def get_in_its_turn(name):
        monkeypatch.setattr(time, "time", lambda: now + 3600)
        outcomes.extend(second.swap("leases/a", b"1", b"stolen", 30) for _ in range(2))
        return get(name)

    first._folder.get = get_in_its_turn
    assert first.swap("leases/a", b"1", b"2", 30) and outcomes == [False, False]


def test_a_waiter_says_whom_it_waits_for(new_store, monkeypatch, warnings):
    monkeypatch.setattr(locks, "WARN_AFTER", 0.05)
    store = new_store(lock_timeout=0.3)

    def contend():
        with store.lock(KEY, "model"):
            pass

    with store.lock(KEY, "model"):
        (thread := threading.Thread(target=contend)).start()
        thread.join()
    assert "waiting for another thread" in warnings()[0]
    assert f"pid {os.getpid()} on ".encode() in next(Path(store.settings.dir).rglob("*.holder")).read_bytes()


def test_a_repeated_fault_is_told_once_with_a_count(tmp_path):
    (tmp_path / "file").touch()
    _, errors = run("for n in range(40): store.publish(*sample(n, tag=str(n)))", dir=tmp_path / "file")
    assert len(errors.splitlines()) == 2 and "39 more times" in errors


def test_control_characters_do_not_reach_a_log(caplog):
    logging.getLogger("magicache").warning("%s: loaded", "\x1b[2Jmodel\nforged")
    assert caplog.messages == [r"\x1b[2Jmodel\nforged: loaded"]
