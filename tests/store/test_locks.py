import threading

import pytest

from magicache.store import counters, mounts
from tests.store.samples import KEY, files, finish, hex32, start

COMPILE = """
print("ready")
sys.stdin.readline()
if not loadable(store):
    with store.lock(KEY, "model"):
        if not loadable(store):
            import time; time.sleep(0.2)
            put(store)
            print("compiled")
"""

HOLD = """
with store.lock(KEY, "model"):
    print("holding")
    sys.stdin.readline()
"""


def race(processes):
    """Release processes that run COMPILE all at once, and count those that compiled."""
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        process.stdin.write("\n")
        process.stdin.flush()
    results = [finish(process) for process in processes]
    assert [errors for _, errors in results if errors] == []
    return sum(output == "compiled\n" for output, _ in results)


def test_six_processes_compile_once(tmp_path):
    assert race([start(COMPILE, dir=tmp_path) for _ in range(6)]) == 1


def test_eight_machines_compile_once(remote, tmp_path):
    settings = {"remote": remote, "trust": 1, "remote_timeout": 30}
    assert race([start(COMPILE, dir=tmp_path / str(number), **settings) for number in range(8)]) == 1


@pytest.mark.parametrize("network", [False, True], ids=["flock", "lease file"])
def test_another_thread_waits_and_then_goes_ahead(new_store, monkeypatch, warnings, network):
    monkeypatch.setattr(mounts, "is_network", lambda path: network)
    store, ran = new_store(lock_timeout=0.05), []

    def contend():
        with store.lock(KEY, "model"):
            ran.append(counters.stats()["timeouts"])

    with store.lock(KEY, "model"):
        thread = threading.Thread(target=contend)
        thread.start()
        thread.join()
    contend()
    assert ran == [1, 1]
    [warning] = warnings()
    assert "MAGICACHE_LOCK_TIMEOUT" in warning


def test_a_killed_holder_leaves_the_lock_free(new_store):
    store = new_store(lock_timeout=5)
    with start(HOLD, dir=store.settings.dir) as holder:
        assert holder.stdout.readline() == "holding\n"
        holder.kill()
    with store.lock(KEY, "model"):
        assert counters.stats()["timeouts"] == counters.stats()["errors"] == 0


@pytest.mark.parametrize("error", [ValueError, OSError, TimeoutError])
def test_an_error_of_the_body_passes_through_and_frees_the_lock(new_store, error):
    store = new_store(lock_timeout=0.05)
    with pytest.raises(error, match="mine"), store.lock(KEY, "model"):
        raise error("mine")
    with store.lock(KEY, "model"):
        assert counters.stats()["timeouts"] == counters.stats()["errors"] == 0


def test_keys_share_lock_files(store):
    for number in range(20):
        with store.lock(hex32(number), "model"):
            pass
    assert len(files(store.settings.dir, "locks")) == 2  # the lock, and who has it


def test_the_deepest_mount_decides_the_file_system(tmp_path, monkeypatch):
    monkeypatch.setattr(mounts.psutil, "PROCFS_PATH", str(tmp_path))
    (tmp_path / "self").mkdir()
    table = tmp_path / "self/mounts"
    table.write_text("a / ext4 rw 0 0\nb:/ /team\\040data nfs4 rw 0 0\nc /team\\040data/fast xfs rw 0 0\n")
    paths = ["/team data/cache", "/team data/fast", "/team database"]
    assert [mounts.file_system(path) for path in paths] == ["nfs4", "xfs", "ext4"]
