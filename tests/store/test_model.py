"""The store against a dictionary, under random publishing, damage, sweeps and restarts."""

import shutil
import tempfile
import time

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from magicache.config import Settings
from magicache.errors import Damaged
from magicache.store import Store, blob_id, eviction
from tests.store.samples import SIGNING_KEY, blob_path, files, hex32, record_path, sample

KEYS = [hex32(number) for number in range(2)]
CONTENTS = [b"", b"a", b"b" * 3000, b"c" * 5000]


class StoreAgainstModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        self.store = Store(Settings(dir=self.folder, signing_keys=(SIGNING_KEY,)))
        self.variants = {}
        self.blobs = {}

    def teardown(self):
        self.store.flush()
        shutil.rmtree(self.folder, ignore_errors=True)

    def pick(self, data):
        return self.variants[data.draw(st.sampled_from(sorted(self.variants)))]

    @rule(
        key=st.sampled_from(KEYS),
        number=st.integers(0, 3),
        created=st.integers(0, 3),
        contents=st.dictionaries(st.sampled_from("xyz"), st.sampled_from(CONTENTS)),
        left_out=st.sets(st.sampled_from(CONTENTS), max_size=1),
    )
    def publish(self, key, number, created, contents, left_out):
        variant, blobs = sample(number, key=key, contents=contents, created=float(created))
        given = {sha256: data for sha256, data in blobs.items() if data not in left_out}
        possible = blobs.keys() <= given.keys() | self.blobs.keys()
        assert self.store.publish(variant, given) == possible
        if possible:
            self.variants[key, variant.id] = variant
            self.blobs |= blobs

    @precondition(lambda self: self.variants)
    @rule(data=st.data(), how=st.sampled_from(["discard", "damage", "use"]))
    def change_a_variant(self, data, how):
        variant = self.pick(data)
        if how == "use":
            assert self.store.used(variant) == "local"
            return
        if how == "discard":
            self.store.discard(variant)
        else:
            path = record_path(self.store, variant)
            path.write_bytes(path.read_bytes()[: data.draw(st.integers(0, path.stat().st_size - 1))])
        del self.variants[variant.key, variant.id]

    @rule(content=st.sampled_from(CONTENTS))
    def damage_a_blob(self, content):
        if self.blobs.pop(blob_id(content), None) is not None:
            with blob_path(self.store, blob_id(content)).open("ab") as file:
                file.write(b"!")

    @rule(max_size=st.sampled_from([1, 6000, 10**9]))
    def sweep(self, max_size):
        last_used = {name: record_path(self.store, v).stat().st_mtime_ns for name, v in self.variants.items()}
        kept_bytes = eviction.sweep(self.store.local.folder, max_size, now=time.time() + 7200)
        kept = {name: v for name, v in self.variants.items() if record_path(self.store, v).exists()}
        evicted = self.variants.keys() - kept.keys()
        assert all(last_used[gone] <= last_used[name] for gone in evicted for name in kept)
        assert kept_bytes == sum(path.stat().st_size for path in files(self.folder, "variants", "blobs"))
        assert kept_bytes <= max_size or len(kept) == 1
        assert not evicted or max_size < 10**9
        needed = {sha256 for variant in kept.values() for sha256 in variant.blobs.values()}
        self.variants, self.blobs = kept, {sha256: data for sha256, data in self.blobs.items() if sha256 in needed}

    @rule(deleted=st.booleans())
    def restart(self, deleted):
        self.store.flush()
        self.store = Store(self.store.settings)
        if deleted:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.variants, self.blobs = {}, {}

    @invariant()
    def agrees(self):
        for key in KEYS:
            expected = [variant for variant in self.variants.values() if variant.key == key]
            assert list(self.store.variants(key)) == sorted(expected, key=lambda variant: (variant.created, variant.id))
        for variant in self.variants.values():
            for role, sha256 in variant.blobs.items():
                if sha256 in self.blobs:
                    assert self.store.read(variant, role) == self.blobs[sha256]
                else:
                    with pytest.raises(Damaged):
                        self.store.read(variant, role)


TestStoreAgainstModel = StoreAgainstModel.TestCase
TestStoreAgainstModel.settings = settings(
    max_examples=40,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
