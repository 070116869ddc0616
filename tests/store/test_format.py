import json
import shutil
from pathlib import Path

import pytest

from magicache.errors import Damaged
from magicache.store import Variant, blob_id, format
from magicache.store.records import Details
from tests.store import fuzz
from tests.store.samples import KEY, SIGNING_KEY, hex32, sample

# Written by the first release. Never write it again: every later release must open it as it is.
VERSION_1 = Path(__file__).with_name("version1")
NAME = format.record_name(KEY, hex32(1))


@pytest.mark.parametrize("keys", [(), (SIGNING_KEY,)], ids=["without the key", "with the key"])
def test_the_committed_version_1_store_opens(new_store, tmp_path, keys):
    shutil.copytree(VERSION_1, tmp_path / "store")
    store = new_store(signing_keys=keys, trust=True)
    contents = {"code": b"plain bytes", "kernel": b"compressible " * 100_000}
    expected = Variant(
        key=KEY,
        id=hex32(1),
        kind="aot",
        tag="modèle",
        frame="Model.forward",
        created=1.5,
        factors={"torch": "2.13.0"},
        blobs={role: blob_id(data) for role, data in contents.items()},
        reason="first compile",
        compile_seconds=12.5,
        details=Details(),
    )
    assert list(store.variants(KEY)) == store.catalog("modèle") == [expected]
    assert next(store.variants(KEY)).details.to_json() == {"premises": [["x", "shape", [2, 3]]]}
    assert {role: store.read(expected, role) for role in contents} == contents


def record_with(**changes):
    fields = json.loads(format.encode_record(sample()[0], ()).partition(b"\n")[2])
    return format.seal("json", NAME, json.dumps(fields | changes).encode(), ())


def test_a_field_from_a_later_release_is_ignored():
    assert format.decode_record(NAME, record_with(added_later=1), ()) == sample()[0]


@pytest.mark.parametrize(
    "changes",
    [{"kind": "other"}, {"created": float("nan")}, {"tag": 3}, {"blobs": {"a": "../../x"}}, {"factors": {"a": []}}],
    ids=str,
)
def test_a_wrong_field_is_named(changes):
    with pytest.raises(Damaged, match=f"`{next(iter(changes))}`"):
        format.decode_record(NAME, record_with(**changes), ())


def test_endless_nesting_is_damage():
    with pytest.raises(Damaged):
        format.decode_record(NAME, format.seal("json", NAME, b"[" * 200_000, ()), ())


def test_records_past_the_limit_are_neither_written_nor_read(monkeypatch):
    variant, _ = sample(details={"padding": "x" * 2000})
    stored = format.encode_record(variant, ())
    monkeypatch.setattr(format, "MAX_RECORD_BYTES", 1000)
    with pytest.raises(ValueError, match="limit"):
        format.encode_record(variant, ())
    with pytest.raises(Damaged, match="limit"):
        format.decode_record(NAME, stored, ())


def test_a_small_blob_that_expands_past_the_limit_is_refused(monkeypatch):
    data = bytes(1_000_000)
    stored = format.encode_blob(blob_id(data), data, (), compress_from=0)
    monkeypatch.setattr(format, "MAX_BLOB_BYTES", 10_000)
    assert len(stored) < 1000
    with pytest.raises(Damaged, match="limit"):
        format.decode_blob(blob_id(data), stored, ())
    with pytest.raises(ValueError, match="limit"):
        format.encode_blob(blob_id(data), data, (), compress_from=0)


@pytest.mark.parametrize(("target", "cases"), [("record", 2000), ("blob", 2000), ("bundle", 200)])
def test_a_short_fuzzing_run_finds_nothing(target, cases):
    outcomes = fuzz.run(target, seeds=range(cases))
    assert outcomes["refused"] > cases / 2
    assert outcomes["accepted"] > 0
