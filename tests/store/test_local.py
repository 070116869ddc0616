import os

import pytest

from magicache.config import Settings
from magicache.errors import Damaged
from magicache.store import blob_id, counters, open_store
from magicache.store.records import Details
from tests.store.samples import KEY, blob_path, files, hex32, loadable, put, record_path, run, sample


def test_what_is_published_is_read_by_the_next_process(store, new_store):
    contents = {"small": b"abc", "empty": b"", "large": b"compressible " * 200_000}
    variant = put(store, contents=contents, factors={"torch": "2.13"}, details={"é": [1, None, {"a": 0.5}]})

    later = new_store()
    assert list(later.variants(KEY)) == [variant]
    assert {role: later.read(variant, role) for role in contents} == contents
    assert later.used(variant) == "local"
    assert blob_path(store, variant.blobs["large"]).stat().st_size < 10_000


def test_opening_and_looking_create_nothing(tmp_path):
    settings = Settings(dir=str(tmp_path / "store"))
    store = open_store(settings)
    assert store is open_store(settings.replace(aot=True))
    assert store is not open_store(settings.replace(mode="readonly"))
    assert list(store.variants(KEY)) == store.catalog("model") == []
    assert not (tmp_path / "store").exists()


def test_variants_come_oldest_first_and_ties_by_id(store):
    for number, created in [(3, 1.0), (1, 2.0), (2, 1.0)]:
        put(store, number, created=created)
    assert [variant.id for variant in store.variants(KEY)] == [hex32(2), hex32(3), hex32(1)]


def test_the_same_id_replaces(store):
    put(store, reason="first")
    second = put(store, reason="second")
    assert list(store.variants(KEY)) == [second]


def test_a_stored_blob_may_be_left_out_and_is_kept_once(store):
    put(store, 1, contents={"kernel": b"shared"})
    second, _ = sample(2, contents={"kernel": b"shared"})
    assert store.publish(second, {})
    assert store.read(second, "kernel") == b"shared"
    assert len(files(store.settings.dir, "blobs")) == 1


@pytest.mark.parametrize(
    ("changes", "blobs", "cause"),
    [
        ({}, {}, "is missing"),
        ({}, {blob_id(b"x"): b"y"}, "the id"),
        ({"key": "../../escape"}, {blob_id(b"x"): b"x"}, "32 hex digits"),
        ({"details": Details(places={1})}, {blob_id(b"x"): b"x"}, "JSON"),
    ],
)
def test_what_cannot_be_stored_whole_is_not_published(store, warnings, changes, blobs, cause):
    variant, _ = sample(contents={"code": b"x"})
    assert not store.publish(variant.replace(**changes), blobs)
    assert files(store.settings.dir, "variants", "blobs") == []
    [warning] = warnings()
    assert cause in warning
    assert counters.stats()["errors"] == 1


def test_an_unknown_role_is_damage(store):
    with pytest.raises(Damaged, match="'absent'"):
        store.read(put(store), "absent")


def test_discard_removes_the_variant_but_not_its_successor(store):
    first = put(store, created=1.0)
    second = put(store, created=2.0)
    store.discard(first)
    assert list(store.variants(KEY)) == [second]
    store.discard(second)
    assert list(store.variants(KEY)) == []


def test_a_key_that_is_full_keeps_its_most_recently_used_variants(store, monkeypatch):
    monkeypatch.setattr("magicache.store.format.MAX_VARIANTS_PER_KEY", 64)
    variants = [put(store, number, contents={}) for number in range(64)]
    for age, variant in enumerate(variants):
        os.utime(record_path(store, variant), (age, age))
    store.used(variants[0])
    newest = put(store, 64, contents={})
    assert list(store.variants(KEY)) == [variants[0], *variants[2:], newest]


def test_the_catalog_has_the_latest_frames_of_a_tag_under_any_key(store):
    frames = []
    for number in range(20):
        frames.append(put(store, number, key=hex32(number), contents={}))
        [entry] = [path for path in files(store.settings.dir, "tags") if path.name.endswith(hex32(number))]
        os.utime(entry, (number, number))
    put(store, 50, kind="graph")
    other = put(store, 51, tag="other/../tag")
    store.discard(frames.pop())
    assert store.catalog("model") == frames[:3:-1]
    assert store.catalog("other/../tag") == [other]


def test_readonly_mode_changes_no_file(store, new_store):
    variant = put(store)
    record_path(store, put(store, 2)).write_bytes(b"damaged")

    def snapshot():
        return {path: path.stat().st_mtime_ns for path in files(store.settings.dir)}

    before, reader = snapshot(), new_store(mode="readonly")
    with reader.lock(KEY, "model"):
        assert loadable(reader) == [variant]
        assert not reader.publish(*sample(3))
    reader.used(variant)
    reader.discard(variant)
    reader.flush()
    assert snapshot() == before


def test_a_hit_imports_nothing_heavy(store):
    put(store)
    output, _ = run(
        """
        [variant] = loadable(store)
        store.note(Event("hit", tier=store.used(variant)))
        heavy = "torch filelock psutil click rich redis obstore platformdirs backports.zstd".split()
        print([name for name in heavy if name in sys.modules])
        """,
        dir=store.settings.dir,
    )
    assert output == "[]\n"
