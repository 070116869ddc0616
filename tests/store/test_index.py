import pickle
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from magicache.store import Event, counters, index, mounts
from magicache.store.index import Index
from tests.store.samples import files, noise, run


def database(store):
    return Path(store.settings.dir, "v1/index/cache.db")


def indexed(store, event):
    store.note(event)
    store.flush()


def test_events_count_alike_in_the_spool_and_in_the_database(store):
    events = [Event("hit", "a", tier="remote", seconds=2.0), Event("miss", "b", "x changed", "shape", seconds=3.0)]
    of_hit = {"hits": 1, "remote_hits": 1, "saved_seconds": 2.0}
    of_miss = {"misses": 1, "miss:shape": 1, "compile_seconds": 3.0}
    for event in events:
        store.note(event)
    for _ in ("spooled", "flushed"):
        assert [event for _, event in Index(store.local.folder).events()] == events
        assert Index(store.local.folder).counters().items() >= (of_hit | of_miss | {"hits@a": 1}).items()
        store.flush()
    assert counters.stats(per_model=True)["b"]["misses_by_cause"] == {"shape": 1}
    assert [path.name for path in files(store.settings.dir, "index")] == ["cache.db"]


def test_a_readonly_process_records_on_its_machine_and_leaves_the_store_alone(new_store, store):
    indexed(store, Event("miss", "old"))
    before = {path: path.read_bytes() for path in files(store.settings.dir)}
    indexed(new_store(mode="readonly"), Event("miss", "new"))
    assert {path: path.read_bytes() for path in files(store.settings.dir)} == before
    assert [event.tag for _, event in Index(store.local.folder).events()] == ["old", "new"]


def test_the_index_of_a_shared_store_follows_the_umask(tmp_path):
    run('os.umask(0o002); store.note(Event("miss"))', dir=tmp_path, trust=1)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "v1/index").rglob("*")} == {0o664, 0o775}


def test_each_process_records_its_own_events_once_at_exit(store):
    run(
        """
        import multiprocessing
        store.note(Event("hit", "parent"))
        child = multiprocessing.get_context("fork").Process(target=lambda: store.note(Event("hit", "worker")))
        child.start()
        child.join()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        """,
        dir=store.settings.dir,
    )
    assert [event.tag for _, event in Index(store.local.folder).events()] == ["parent", "worker"]


def test_old_events_go_but_hits_do_not_push_out_a_miss(store, monkeypatch):
    monkeypatch.setattr(index, "_EVENTS_KEPT", 3)
    indexed(store, Event("miss", "the miss"))
    for number in range(10):
        store.note(Event("hit", str(number)))
    store.flush()
    assert [event.tag for _, event in Index(store.local.folder).events()] == ["the miss", "7", "8", "9"]
    assert Index(store.local.folder).counters()["hits"] == 10


@pytest.mark.parametrize(
    "damage",
    [lambda data: noise(len(data)), lambda data: data[:5000], lambda data: data[:4096] + noise(len(data) - 4096)],
    ids=["overwritten", "cut short", "pages overwritten"],
)
def test_a_corrupt_index_is_started_anew(store, damage, warnings):
    indexed(store, Event("miss", "before"))
    database(store).write_bytes(damage(database(store).read_bytes()))
    indexed(store, Event("miss", "after"))
    assert [event.tag for _, event in Index(store.local.folder).events()] == ["after"]
    assert warnings() == []


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_row_reaches_pickle_or_a_file(store, tmp_path):
    mine = tmp_path / "mine"
    mine.touch()
    indexed(store, Event("miss"))
    with closing(sqlite3.connect(database(store))) as connection, connection:
        row = (pickle.dumps(Touches(tmp_path / "unpickled")), str(mine))
        connection.execute("UPDATE Cache SET mode = 4, value = ?, filename = ?", row)
    indexed(store, Event("miss"))
    assert mine.exists()
    assert not (tmp_path / "unpickled").exists()
    assert Index(store.local.folder).counters()["misses"] == 1


def test_a_busy_index_loses_no_event(store, monkeypatch):
    monkeypatch.setattr(index, "_BUSY_SECONDS", 0.02)
    indexed(store, Event("miss"))
    with closing(sqlite3.connect(database(store))) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        indexed(store, Event("miss"))
    monkeypatch.undo()
    assert Index(store.local.folder).counters()["misses"] == 2


def test_on_a_network_file_system_the_index_stays_on_the_node(store, monkeypatch, tmp_path):
    monkeypatch.setattr(mounts, "is_network", lambda path: True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "node"))
    indexed(store, Event("miss"))
    assert not database(store).exists()
    assert len(list((tmp_path / "node").rglob("cache.db"))) == 1
    assert Index(store.local.folder).counters()["misses"] == 1
