"""The index saves reading records, and no state of it changes an answer."""

import itertools
import os
import pickle
import shutil
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from magicache.cli import display
from magicache.explain.reasons import Code
from magicache.store import Store, entries, format, index, mounts, trust
from magicache.store.inventory import indexed_inventory
from tests.cli.records import data, frame, ids, missed, snapshot
from tests.store.samples import OTHER_SIGNING_KEY, SIGNING_KEY, loadable, put, record_path, run


@pytest.fixture(autouse=True)
def _index_any_store(monkeypatch):
    monkeypatch.setattr(index, "_SMALLEST_INDEXED_STORE", 0)
    monkeypatch.setattr(index, "_LOCK_SECONDS", 0.05)
    monkeypatch.setattr(entries, "_SETTLING_NANOSECONDS", 0)


@pytest.fixture
def decoded(monkeypatch):
    """The names of the records that are decoded."""
    names, decode = [], format.decode_record

    def note_and_decode(name, *arguments, **options):
        names.append(name)
        return decode(name, *arguments, **options)

    monkeypatch.setattr(format, "decode_record", note_and_decode)
    return names


def databases(store):
    return list(Path(trust.temporary_folder(store.settings.dir)).rglob("cache.db"))


def answers(cli):
    return [data(cli(*verb, "--json")) for verb in (["ls", "-v"], ["ls"], ["explain"], ["prune", "-n", "--tag", "Net"])]


def execute(database, *statement):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(*statement)


def test_a_record_is_decoded_once_until_it_changes(store, cli, decoded):
    variants = [frame(store, number, tag=f"model{number}") for number in range(1, 6)]
    first = data(cli("ls", "--json"))
    cli("prune")
    decoded.clear()
    assert data(cli("ls", "--json")) == first
    cli("prune")
    assert decoded == []
    cli("explain", "model3")
    assert set(decoded) <= {format.record_name(variant.key, variant.id) for variant in variants[:3]}
    decoded.clear()
    os.utime(record_path(store, variants[0]), (5, 5))
    assert data(cli("ls", "-v", "--json"))[-1]["last_used"] == 5
    assert decoded == [format.record_name(variants[0].key, variants[0].id)]


def test_a_record_that_changed_just_now_is_not_taken_from_the_index(store, cli, decoded, monkeypatch):
    monkeypatch.setattr(entries, "_SETTLING_NANOSECONDS", 3600 * 10**9)
    put(store)
    decoded.clear()
    assert ids(cli) == ids(cli) and len(decoded) == 2


def test_what_writers_do_beside_the_index_shows(store, cli):
    replaced, removed, damaged = (frame(store, number, reason="one") for number in (1, 2, 3))
    answers(cli)
    frame(store, 1, reason="two", created=9.0)
    record_path(store, removed).unlink()
    added = frame(store, 4, factors={"torch": "2.11.0"})
    assert data(cli("explain", "--json"))["reason"] == "two"
    status = record_path(store, damaged).stat()
    record_path(store, damaged).write_bytes(bytes(status.st_size))
    os.utime(record_path(store, damaged), ns=(status.st_atime_ns, status.st_mtime_ns))
    for _ in range(2):
        assert ids(cli) == {replaced.public_id, added.public_id}
        assert "1 unusable record" in cli("ls").stderr


def test_a_blob_that_a_replaced_record_now_needs_is_not_removed(store, cli):
    put(store, 1, tag="stays", contents={"code": b"before"})
    put(store, 2, tag="goes", contents={"code": b"shared"})
    cli("prune")
    replaced = put(store, 1, tag="stays", contents={"code": b"shared"})
    cli("rm", "goes")
    assert loadable(store) == [replaced]


DAMAGE = {
    "deleted": lambda path: shutil.rmtree(path.parent),
    "noise": lambda path: path.write_bytes(b"noise" * 9000),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "a changed value": lambda path: path.write_bytes(path.read_bytes().replace(b'"Net"', b'"Not"')),
    "a wrong setting": lambda path: execute(path, "INSERT INTO Settings VALUES ('disk_unknown', 1)"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_index_changes_no_answer_and_is_rebuilt(store, cli, decoded, damage):
    frame(store, 1)
    missed(store, 2, Code.NEW("new"))
    before = answers(cli)
    assert len([DAMAGE[damage](path) for path in databases(store)]) == 2
    assert answers(cli) == before
    cli("ls")
    decoded.clear()
    assert data(cli("ls", "--json")) == before[1] and decoded == []


def test_a_locked_index_is_not_waited_for(store, cli):
    first = frame(store, 1)
    cli("ls")
    second = frame(store, 2)
    with closing(sqlite3.connect(*databases(store))) as other:
        other.execute("BEGIN EXCLUSIVE")
        began = time.monotonic()
        assert ids(cli) == {first.public_id, second.public_id}
        assert time.monotonic() - began < 30 and len(databases(store)) == 1


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_row_that_asks_for_pickle_or_names_a_file_is_ignored(store, cli, tmp_path):
    variant = frame(store, 1)
    cli("ls")
    (tmp_path / "precious").touch()
    pickled = pickle.dumps(MakesAFolder(str(tmp_path / "unpickled")))
    execute(*databases(store), "UPDATE Cache SET mode = 4, value = ?, filename = ?", (pickled, f"{tmp_path}/precious"))
    assert ids(cli) == {variant.public_id}
    assert ((tmp_path / "unpickled").exists(), (tmp_path / "precious").exists()) == (False, True)


def test_what_one_key_indexed_is_not_shown_to_another(store, cli):
    variant = frame(Store(store.settings.replace(signing_keys=(SIGNING_KEY,))))
    assert ids(cli, signing_key=SIGNING_KEY.decode()) == {variant.public_id}
    assert ids(cli, signing_key=OTHER_SIGNING_KEY.decode()) == set()


@pytest.mark.parametrize("place", ["on a network", "open to others"])
def test_no_index_is_kept_in_an_unsafe_place(store, cli, monkeypatch, place):
    variant = frame(store)
    if place == "on a network":
        monkeypatch.setattr(mounts, "file_system", lambda path: "nfs4")
    else:
        os.chmod(trust.make_private_folder(trust.temporary_folder(store.settings.dir)), 0o777)
    assert ids(cli) == {variant.public_id} and databases(store) == []


def test_the_index_lies_outside_the_store_and_goes_with_clear(store, cli, tmp_path):
    frame(store)
    before = snapshot(tmp_path)
    cli("ls", mode="readonly")
    assert snapshot(tmp_path) == before and len(databases(store)) == 1
    cli("clear", "--yes")
    assert databases(store) == []


def test_a_remotes_records_are_fetched_once_until_they_change(store, cli, remote, decoded):
    settings = {"remote": remote, "trust": 1}
    variants = [frame(store, number, reason="one") for number in (1, 2)]
    cli("push", **settings)
    cli("ls", "--remote", **settings)
    frame(store, 2, reason="two", created=3.0)
    cli("push", **settings)
    decoded.clear()
    rows = data(cli("ls", "--remote", "-v", "--json", **settings))
    assert [row["reason"] for row in rows] == ["two", "one"]
    assert decoded == [format.record_name(variants[1].key, variants[1].id)]


def test_a_hit_from_the_remote_does_not_import_the_index(store, cli, tmp_path):
    settings = {"remote": tmp_path / "remote", "trust": 1, "remote_timeout": 30}
    put(store)
    cli("push", **settings)
    code = "print(store.used(*loadable(store)), {'diskcache', 'sqlite3'} & set(sys.modules))"
    assert run(code, dir=tmp_path / "other", **settings)[0] == "remote set()\n"


def test_a_terminal_sees_progress_while_the_index_is_built(store, capsys, monkeypatch):
    variant = put(store)
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert [entry.variant for entry in indexed_inventory(store.local, display.progress).entries] == [variant]
    assert "Indexing the store" in capsys.readouterr().err
