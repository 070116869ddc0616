import os
from pathlib import Path

import pytest

from magicache.errors import Damaged
from magicache.store import blob_id, format, trust
from tests.store.samples import (
    KEY,
    OTHER_SIGNING_KEY,
    SIGNING_KEY,
    files,
    hex32,
    loadable,
    put,
    record_path,
    run,
    sample,
)

LARGE = {"kernel": b"compressible " * 100_000}


@pytest.mark.parametrize("writer_keys", [(), (OTHER_SIGNING_KEY,)], ids=["unsigned", "another key"])
def test_what_our_keys_did_not_sign_is_refused_and_left_in_place(new_store, warnings, writer_keys):
    writer = new_store(signing_keys=writer_keys)
    variant = put(writer)
    assert list(new_store(signing_keys=(SIGNING_KEY,)).variants(KEY)) == []
    assert "not signed" in warnings()[0]
    assert loadable(writer) == [variant]


def test_keys_rotate(new_store):
    old = put(new_store(signing_keys=(SIGNING_KEY,)), 1, contents=LARGE)
    both = new_store(signing_keys=(OTHER_SIGNING_KEY, SIGNING_KEY))
    assert loadable(both) == [old]
    new, _ = sample(2, contents=LARGE)
    assert both.publish(new, {})
    assert loadable(new_store(signing_keys=(OTHER_SIGNING_KEY,))) == [new]


def test_a_signed_record_under_another_name_is_refused(new_store):
    store = new_store(signing_keys=(SIGNING_KEY,))
    header, _, payload = record_path(store, put(store)).read_bytes().partition(b"\n")
    name = format.record_name(hex32(7), hex32(1))
    # The checksum takes no key, so whoever moves the record can make it fit.
    moved = format.seal("json", name, payload, ()).replace(b" -\n", b" %s\n" % header.split()[-1], 1)
    store.local.folder.put(name, moved)
    assert list(store.variants(hex32(7))) == []
    with pytest.raises(format.Untrusted):
        format.decode_record(name, moved, (SIGNING_KEY,))
    with pytest.raises(Damaged, match="another name"):
        format.decode_record(name, moved, ())


def test_nothing_is_decoded_before_its_signature_holds(monkeypatch):
    variant, blobs = sample(contents=LARGE)
    [(sha256, data)] = blobs.items()
    record = format.encode_record(variant, (OTHER_SIGNING_KEY,))
    blob = format.encode_blob(sha256, data, (OTHER_SIGNING_KEY,), compress_from=0)
    monkeypatch.setattr(format, "json", None)
    monkeypatch.setattr(format, "_zstd", None)
    with pytest.raises(format.Untrusted):
        format.decode_record(format.record_name(variant.key, variant.id), record, (SIGNING_KEY,))
    with pytest.raises(format.Untrusted):
        format.decode_blob(sha256, blob, (SIGNING_KEY,))


def test_a_plain_blob_cannot_be_swapped():
    with pytest.raises(Damaged, match="checksum"):
        format.decode_blob(blob_id(b"ours"), b"magicache/1 raw\ntheirs", (SIGNING_KEY,))


@pytest.mark.parametrize("folder", [".", "v1", "v1/variants"])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(store, new_store, warnings, folder):
    variant = put(store)
    Path(store.settings.dir, folder).chmod(0o777)
    before = files(store.settings.dir)
    with store.lock(KEY, "model"):
        assert list(store.variants(KEY)) == store.catalog("model") == []
        assert not store.publish(*sample(2))
    store.flush()
    assert files(store.settings.dir) == before
    [warning] = warnings()
    assert "MAGICACHE_SIGNING_KEY" in warning and "MAGICACHE_TRUST" in warning

    assert loadable(new_store(trust=True)) == [variant]
    signed = new_store(signing_keys=(SIGNING_KEY,))
    assert [put(signed, 2)] == loadable(signed)


def test_a_record_that_others_can_write_is_refused(store):
    record_path(store, put(store)).chmod(0o666)
    assert list(store.variants(KEY)) == []


@pytest.mark.parametrize(
    ("mode", "uid", "gid", "who"),
    [(0o755, 0, 0, None), (0o755, 54321, 0, "another user"), (0o775, 0, 54321, "group"), (0o1777, 0, 0, "every user")],
)
def test_who_else_can_write(mode, uid, gid, who):
    found = trust.other_writers(os.stat_result((mode, 0, 0, 0, uid, gid, 0, 0, 0, 0)))
    assert found is None if who is None else who in found


def test_a_store_made_under_a_loose_umask_is_still_trusted(store):
    run("os.umask(0); put(store)", dir=store.settings.dir)
    assert len(loadable(store)) == 1
