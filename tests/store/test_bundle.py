import errno
import io
import itertools
import tracemalloc

import pytest
import xxhash

from magicache.errors import Damaged, MagicacheError
from magicache.store import blob_id, format
from magicache.store.bundle import import_bundle, write_bundle
from tests.store import faults
from tests.store.samples import OTHER_SIGNING_KEY, SIGNING_KEY, blob_path, files, loadable, put, sample


@pytest.fixture
def exported(new_store, tmp_path):
    source, file = new_store(dir=str(tmp_path / "source"), signing_keys=(SIGNING_KEY,)), io.BytesIO()
    variants = [put(source, 1), put(source, 2, contents={"kernel": b"compressible " * 100_000})]
    put(source, 3)
    write_bundle(source.settings, variants, file)
    return file.getvalue(), variants


def contents(store):
    return {path: path.read_bytes() for path in files(store.settings.dir)}


def forge(objects):
    body = b"magicache-bundle/1\n" + b"".join(b"%s %d\n%s" % (name.encode(), len(data), data) for name, data in objects)
    return io.BytesIO(body + b"end %s\n" % xxhash.xxh3_128_hexdigest(body).encode())


def test_a_bundle_carries_the_chosen_variants_with_their_signatures(exported, store, new_store):
    data, variants = exported
    assert import_bundle(store.settings, io.BytesIO(data)) == variants
    assert loadable(new_store(signing_keys=(SIGNING_KEY,))) == store.catalog("model")[::-1] == variants


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (lambda data: b"", {}, "not a magicache bundle"),
        (lambda data: data[:-1], {}, "cut short"),
        (lambda data: data[: len(data) // 2], {}, "cut short"),
        (lambda data: data + b"more", {}, "checksum"),
        (lambda data: data.replace(b"code 1", b"code 2"), {}, "checksum"),
        (lambda data: data, {"signing_keys": (OTHER_SIGNING_KEY,)}, "not signed"),
        (lambda data: data, {"max_size": 2000}, "MAGICACHE_MAX_SIZE"),
    ],
)
def test_a_refused_bundle_changes_nothing(exported, store, change, settings, cause):
    put(store, 1, reason="was here")
    before = contents(store)
    with pytest.raises(MagicacheError, match=cause):
        import_bundle(store.settings.replace(**settings), io.BytesIO(change(exported[0])))
    assert contents(store) == before


def test_only_whole_variants_under_their_own_names_come_in(store, tmp_path):
    variant, _ = sample(contents={"code": b"x"})
    record = (format.record_name(variant.key, variant.id), format.encode_record(variant, ()))
    blob = (format.blob_name(blob_id(b"x")), b"magicache/1 raw\nx")
    for objects in ([record], [blob], [record, blob, blob], [record, blob, ("../../outside", b"x")]):
        with pytest.raises(Damaged):
            import_bundle(store.settings, forge(objects))
        assert files(tmp_path) == []
    assert import_bundle(store.settings, forge([record, blob])) == [variant]


@pytest.mark.parametrize("failing_step", range(5))
def test_a_disk_that_fills_during_an_import_undoes_it(exported, store, monkeypatch, failing_step):
    put(store, 1, contents={"code": b"was here"})
    before, steps = contents(store), itertools.count()

    def fail_once(name, arguments):
        if next(steps) == failing_step:
            faults.failing(errno.ENOSPC)(name, arguments)

    faults.interpose(fail_once, ["replace"], monkeypatch.setattr)
    with pytest.raises(OSError, match="No space"):
        import_bundle(store.settings, io.BytesIO(exported[0]))
    assert contents(store) == before


def test_a_damaged_variant_is_not_exported(store):
    variant = put(store)
    blob_path(store, variant.blobs["code"]).write_bytes(b"magicache/1 raw\nother")
    with pytest.raises(Damaged):
        write_bundle(store.settings, [variant], io.BytesIO())


def test_a_bundle_that_expands_hugely_is_refused_before_it_is_expanded(new_store, tmp_path, monkeypatch):
    source, file = new_store(), io.BytesIO()
    write_bundle(source.settings, [put(source, contents={"zeros": bytes(300 << 20)})], file)
    monkeypatch.setattr("magicache.store.format._decompressed_parts", None)
    with pytest.raises(MagicacheError, match="expands to more than"):
        import_bundle(new_store(dir=str(tmp_path / "target")).settings, io.BytesIO(file.getvalue()))


def test_a_large_blob_is_imported_in_parts(new_store, tmp_path):
    source, file = new_store(), io.BytesIO()
    write_bundle(source.settings, [put(source, contents={"zeros": bytes(200 << 20)})], file)
    tracemalloc.start()
    import_bundle(new_store(dir=str(tmp_path / "target")).settings, io.BytesIO(file.getvalue()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80 << 20


@pytest.mark.parametrize(("is_needed", "cause"), [(True, "MAGICACHE_MAX_SIZE"), (False, "none of its variants needs")])
def test_a_blob_that_will_be_refused_is_not_read(new_store, is_needed, cause):
    variant, blobs = sample(contents={"large": bytes(1_000_000)})
    record = (format.record_name(variant.key, variant.id), format.encode_record(variant, ()))
    blob = (format.blob_name(variant.blobs["large"]), b"magicache/1 raw\n" + blobs[variant.blobs["large"]])
    file = forge([record, blob] if is_needed else [blob])
    with pytest.raises(MagicacheError, match=cause):
        import_bundle(new_store(max_size=100_000).settings, file)
    assert file.tell() < 2000
