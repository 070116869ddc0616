"""The records of calls are bounded, and their counts hold when only some calls are described."""

import json
import time

import pytest
import torch

from magicache.config import Settings
from magicache.explain.calls import spelt
from magicache.runtime.calls.log import call_log
from magicache.runtime.calls.recorder import Recorder
from magicache.store import Store, calls, eviction


@pytest.fixture
def store(tmp_path):
    store = Store(Settings(dir=str(tmp_path / "store")))
    yield store
    store.close()


def record(store, all_arguments):
    """Count these calls as one process would, and return the count of each signature in the store."""
    store = Store(store.settings)
    recorder = Recorder(store, "f", record, 0, False, None)
    for arguments in all_arguments:
        recorder.count(arguments, {})
    call_log(store, "f").write(uploads=True)
    store.close()
    return {spelt(each.signature): each.times for each in store.recorded_calls("f")}


def test_counts_add_up_over_processes(store):
    record(store, [(torch.ones(2), True)] * 3)
    assert record(store, [(torch.ones(3), None), (torch.zeros(2), True)]) == {
        "(float32[2], True)": 4,
        "(float32[3], None)": 1,
    }


def test_calls_that_take_turns_in_a_quick_loop_are_all_counted(store):
    counts = record(store, [(1,), (2,)] * 200_000)
    assert all(150_000 < count < 250_000 for count in counts.values()) and len(counts) == 2


def test_a_number_that_keeps_changing_does_not_push_out_a_rare_call(store):
    record(store, [(None,)])
    for start in range(0, 1000, 100):
        counts = record(store, [(position,) for position in range(start, start + 100) for _ in range(2)])
    assert len(counts) == calls.MAX_SIGNATURES and counts["(None)"] == 1


def test_token_ids_in_a_list_and_huge_arguments_are_not_kept(store):
    nested = []
    nested.append(nested)
    record(store, [([*range(70_001, 70_020)],), ([[None] * 1000] * 1000,), ({"rows": [[0] * 10**6]},), (nested,)])
    stored = json.dumps(store.recorded_calls("f"))
    assert len(store.recorded_calls("f")) == 4 and "70005" not in stored and len(stored) < 100_000


def test_only_a_word_that_the_source_has_is_kept(store):
    texts = ["train", "a short prompt", "sword" + "fish".upper()]
    assert record(store, [(texts,)]) == {"(['train', <text>, <text>])": 1}


def test_a_signature_that_nobody_has_used_for_a_month_is_dropped(store, monkeypatch):
    now = time.time()
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda: now - 40 * 86400)
        assert record(store, [(1,)]) == {"(1)": 1}
    assert record(store, [(2,)]) == {"(2)": 1}


def test_a_damaged_record_is_replaced(store):
    record(store, [(1,)])
    [(name, _)] = store.local.folder.records()
    store.local.folder.put(name, b"")
    assert record(store, [(2,)]) == {"(2)": 1}
    assert [each for each, _ in store.local.folder.records()] == [name]


def test_the_remote_adds_up_stores_and_keeps_a_limited_number(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "MAX_RECORDS", 3)
    for number in range(5):
        store = Store(Settings(dir=str(tmp_path / str(number)), remote=f"file://{tmp_path}/remote", trust=True))
        record(store, [(None,)])
        store.close()
        assert store.recorded_calls("f")[0].times == min(number + 1, 3)


def test_a_sweep_evicts_calls_last(store):
    record(store, [(1,)])
    [(name, status)] = store.local.folder.records()
    for number in range(3):
        store.publish(store.local.record(*name.split("/")[1:]).replace(key=f"{number:032}", frame="f"), {})
    eviction.sweep(store.local.folder, 3 * status.st_size)
    assert len([*store.local.folder.records()]) == 2 and store.recorded_calls("f")
