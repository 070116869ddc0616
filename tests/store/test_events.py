import errno
import fcntl
import os
import tempfile
from pathlib import Path

import pytest

from magicache.store import Event, counters, events, journal
from magicache.store.events import EventLog
from magicache.store.folder import Folder
from tests.store import faults
from tests.store.samples import files, finish, run, start


@pytest.fixture(autouse=True)
def _no_merge_by_chance(monkeypatch):
    monkeypatch.setattr(events, "_EVENTS_PER_MERGE", 1 << 32)


@pytest.fixture
def log(store):
    return EventLog(store.local.folder)


def tags(*logs):
    return [event.tag for log in logs for _, event in log.read()[1]]


def test_the_log_counts_as_the_process_does_before_and_after_a_merge(store, log):
    noted = [Event("hit", "a", tier="remote", seconds=2.0), Event("miss", "b", "x changed", "shape", seconds=3.0)]
    for event in noted:
        store.note(event)
    for _ in ("as files", "merged"):
        counts, found, runs, hits = log.read()
        assert [event for _, event in found] == noted
        assert counts == counters.stats(per_model=True) == runs[store.process]["counts"]
        assert (runs[store.process]["pid"], [*hits.values()]) == (os.getpid(), [1])
        assert (counts["a"]["remote_hits"], counts["b"]["misses_by_cause"]) == (1, {"shape": 1})
        log.merge()
    assert [path.name for path in files(store.settings.dir, "events")] == ["lock", "summary"]


def test_a_readonly_process_records_on_its_machine_and_leaves_the_store_alone(new_store, store):
    store.note(Event("miss", "old"))
    before = {path: path.read_bytes() for path in files(store.settings.dir)}
    new_store(mode="readonly").note(Event("miss", "new"))
    assert {path: path.read_bytes() for path in files(store.settings.dir)} == before
    assert tags(*journal.logs_of(store.local)) == ["old", "new"]


def test_the_misses_of_an_images_build_are_not_reported_where_it_runs(store, monkeypatch):
    store.note(Event("miss", "build"))
    read_only = faults.failing(errno.EROFS, under=store.settings.dir, only_writes=True)
    faults.interpose(read_only, patch=monkeypatch.setattr)
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root passes it whatever the file's mode
    store.note(Event("hit", "server"))
    assert tags(*journal.logs_of(store.local)) == ["server"]


def test_a_spare_folder_that_is_another_users_is_neither_written_nor_read(new_store, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    (store := new_store(mode="readonly")).note(Event("miss"))
    assert files(tmp_path) == journal.logs_of(store.local) == []


def test_the_log_of_a_shared_store_follows_the_umask(tmp_path):
    code = 'os.umask(0o002); store.note(Event("miss")); events.EventLog(store.local.folder).merge()'
    run(f"from magicache.store import events; {code}", dir=tmp_path, trust=1)
    assert {path.stat().st_mode & 0o777 for path in files(tmp_path, "events")} == {0o664}


def test_a_forked_child_is_another_process_in_the_log(store, log):
    code = 'store.note(Event("hit", "parent")); os.wait() if os.fork() else store.note(Event("hit", "child"))'
    run(code, dir=store.settings.dir)
    assert tags(log) == ["parent", "child"]
    assert len({event.process for _, event in log.read()[1]}) == 2


def test_old_events_go_but_hits_do_not_push_out_a_miss(store, log, monkeypatch):
    monkeypatch.setattr(events, "_KEPT_OF_EACH_KIND", 3)
    monkeypatch.setattr(events, "_EVENTS_PER_MERGE", 1)
    store.note(Event("miss", "the miss"))
    for number in range(10):
        store.note(Event("hit", str(number)))
    assert tags(log) == ["the miss", "7", "8", "9"]
    assert counters.total(log.read()[0].values())["hits"] == 10


def test_processes_that_write_and_merge_at_once_lose_no_count(store, log):
    code = """
        from magicache.store import events
        events._EVENTS_PER_MERGE = 5
        print(); input()
        for _ in range(150):
            store.note(Event("hit", "a"))
        """
    writers = [start(code, dir=store.settings.dir) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    for writer in writers:
        finish(writer)
    assert log.read()[0]["a"]["hits"] == 450


@pytest.mark.parametrize("call", ["replace", "unlink"])
def test_a_merge_that_stops_halfway_counts_each_event_once(store, log, monkeypatch, call):
    store.note(Event("miss", "a"))
    with monkeypatch.context() as patch, pytest.raises(OSError):
        faults.interpose(faults.failing(errno.EIO), [call], patch.setattr)
        log.merge()
    for _ in ("halfway", "merged again"):
        assert (log.read()[0]["a"]["misses"], tags(log)) == (1, ["a"])
        log.merge()


def test_a_merge_during_a_read_changes_no_count(store, log, monkeypatch):
    for _ in range(3):
        store.note(Event("hit", "a"))

    def get_and_merge(name):
        content = Folder.get(log.folder, name)
        EventLog(Folder(log.folder.root, shared=False)).merge()
        return content

    monkeypatch.setattr(log.folder, "get", get_and_merge)
    assert log.read()[0]["a"]["hits"] == 3


def test_a_file_system_without_locks_is_merged_too(store, log, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: faults.failing(errno.ENOLCK)("flock", arguments))
    store.note(Event("miss", "a"))
    log.merge()
    assert log.folder.list("events", 32) == [] and tags(log) == ["a"]


@pytest.mark.parametrize(
    "damaged",
    [b"", b"\xff{", b'[1, {"kind": "other"}]', b'{"counts": {"a": {"hits": "1"}}, "events": [], "merged": []}'],
)
def test_damaged_files_are_left_out_in_silence(store, log, damaged, warnings):
    store.note(Event("miss", "merged"))
    log.merge()
    store.note(Event("miss", "not merged"))
    for path in Path(log.folder.path("events")).iterdir():
        path.write_bytes(damaged)
    store.note(Event("miss", "after"))
    log.merge()
    assert tags(log) == list(log.read()[0]) == ["after"]
    assert warnings() == []
