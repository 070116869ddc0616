"""Decide which objects are fetched from the remote and uploaded to it, and when."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from magicache.config import Settings
from magicache.errors import Damaged
from magicache.policy import Policy
from magicache.store import format
from magicache.store.folder import retried
from magicache.store.journal import Journal
from magicache.store.locks import Hold
from magicache.store.records import Identity, Unavailable, Variant
from magicache.store.remote.backend import Progress, RemoteBackend
from magicache.store.remote.lease import Lease
from magicache.store.remote.link import Link

COMPRESS_FROM = 1 << 10
CONCURRENT_READS = 8
_MAX_VARIANTS_IN_MEMORY = 8
_MAX_REMOVALS = 4  # by one writer, as all ranks of a job may come at once


class Remote:
    """The remote tier of a store."""

    def __init__(self, settings: Settings, journal: Journal) -> None:
        self._settings = settings
        self._keys = settings.signing_keys
        self._writable = Policy.of(settings).may_upload
        self._journal = journal
        format.import_codecs()
        self.link = Link(settings, journal)
        self._records_fetched: set[Identity] = set()
        self._uploaded: set[str] = set()
        self._incomplete: set[Identity] = set()  # variants with a blob that the remote lacks, or has damaged
        # Blobs of the variants being loaded, until the local store takes them.
        self._blobs_fetched: dict[Identity, dict[str, bytes | Damaged]] = {}
        self._lock = threading.Lock()
        self._leases: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()

    def ids(self, key: str) -> dict[str, float]:
        """Return the id of each record under `key`, with the time at which it was written."""
        with suppress(Unavailable):
            [listed] = self.link.call(lambda backend, _: backend.ids(key))
            return {variant_id: when for variant_id, when in listed.items() if format.is_hex(variant_id, 32)}
        return {}

    def variants(self, keys_and_ids: list[tuple[str, str]]) -> list[Variant]:
        """Fetch and verify these records. Those that are missing or unusable are left out."""
        found = []
        with suppress(Unavailable):
            keys = {format.record_name(key, variant_id): key for key, variant_id in keys_and_ids}
            for name, stored in self._get_many(list(keys)).items():
                with self._journal.tolerate(f"use a variant in {self.link.name}", key=keys[name], tier="remote"):
                    if isinstance(stored, Damaged):
                        raise stored
                    if stored is not None:
                        found.append(self._decode_record(name, stored))
        self._records_fetched.update(variant.identity for variant in found)
        return found

    def _decode_record(self, name: str, stored: bytes) -> Variant:
        try:
            return format.decode_record(name, stored, self._keys)
        except Damaged as error:
            if format.is_damage(error):
                self._delete_record(name, matches=lambda current: current == stored)
            raise

    def blob(self, variant: Variant, sha256: str, prefetch: Iterable[str]) -> bytes:
        """Return one blob, and fetch those in `prefetch` in the same batch. Raises Damaged or Unavailable."""
        with self._lock:
            fetched = self._blobs_fetched.setdefault(variant.identity, {})
            if len(self._blobs_fetched) > _MAX_VARIANTS_IN_MEMORY:
                del self._blobs_fetched[next(iter(self._blobs_fetched))]
        if sha256 not in fetched:
            wanted = {format.blob_name(blob): blob for blob in (sha256, *prefetch) if blob not in fetched}
            for name, stored in self._get_many(list(wanted)).items():
                fetched[wanted[name]] = self._decode_blob(wanted[name], stored)
        content = fetched[sha256]
        if isinstance(content, Damaged):
            del fetched[sha256]
            self._uploaded.discard(sha256)
            if format.is_damage(content):
                self._incomplete.add(variant.identity)
            raise content
        return content

    def delete_if_incomplete(self, variant: Variant) -> None:
        """Delete the record of a variant that failed to load, if the remote lacked one of its blobs.

        A missing blob alone is no reason to delete a record, since most loads need only some of the blobs.
        """
        if variant.identity in self._incomplete:
            name = format.record_name(variant.key, variant.id)
            self._delete_record(name, matches=partial(_is_record_of, variant))

    def blobs(self, wanted: Iterable[str]) -> dict[str, bytes]:
        """Fetch these blobs, and return the sound ones by id."""
        names = {format.blob_name(sha256): sha256 for sha256 in wanted}
        with suppress(Unavailable):
            found = {
                names[name]: self._decode_blob(names[name], stored)
                for name, stored in self._get_many(list(names)).items()
            }
            return {sha256: content for sha256, content in found.items() if isinstance(content, bytes)}
        return {}

    def _decode_blob(self, sha256: str, stored: bytes | Damaged | None) -> bytes | Damaged:
        if stored is None:
            return Damaged(f"{format.blob_name(sha256)} is neither in the local store nor in {self.link.name}")
        try:
            return stored if isinstance(stored, Damaged) else format.decode_blob(sha256, stored, self._keys)
        except Damaged as error:
            return error

    def _get_many(self, names: Sequence[str]) -> dict[str, bytes | Damaged | None]:
        results = []
        for start in range(0, len(names), CONCURRENT_READS):
            results += self.link.call(
                *(partial(_get_or_damage, name) for name in names[start : start + CONCURRENT_READS])
            )
        return dict(zip(names, results, strict=True))

    def _delete_record(self, name: str, matches: Callable[[bytes], bool]) -> None:
        """Remove a record that can serve nobody, unless someone has published it anew."""

        def delete(backend: RemoteBackend, progress: Progress) -> None:
            stored = _get_or_damage(name, backend, progress)
            if isinstance(stored, bytes) and matches(stored):
                backend.delete(name)

        if self._writable:
            self.link.write_later(delete)

    def served(self, variant: Variant) -> bool:
        """Say whether the variant's record or any of its blobs came from the remote."""
        return variant.identity in self._records_fetched or bool(self._blobs_fetched.get(variant.identity))

    def forget(self, variant: Variant) -> None:
        """Drop all that this process has fetched of the variant."""
        self._records_fetched.discard(variant.identity)
        self._incomplete.discard(variant.identity)
        with self._lock:
            self._blobs_fetched.pop(variant.identity, None)

    def upload(self, variant: Variant, contents: Mapping[str, bytes]) -> bool:
        """Start to upload the blobs, and then the record.

        Each process sends a blob once even if the remote has it, since that copy may be damaged. After that it sends
        the blob again only if the remote has lost it.
        """
        self.forget(variant)
        if not (self._writable and self.link.is_up):
            return False
        record = format.encode_record(variant, self._keys)

        def send(backend: RemoteBackend, progress: Progress) -> None:
            for sha256, data in contents.items():
                name = format.blob_name(sha256)
                if sha256 not in self._uploaded or not backend.has_blob(name):
                    stored = format.encode_blob(sha256, data, self._keys, compress_from=COMPRESS_FROM)
                    backend.put(name, stored)
                    self._uploaded.add(sha256)
            backend.put(format.record_name(variant.key, variant.id), record)

        self.link.write_later(partial(retried, send), len(record) + sum(map(len, contents.values())))
        return True

    def upload_calls(self, record: Variant, most_under_key: int) -> None:
        """Start to upload a record of calls. If it is new there, remove those that are then too many, oldest first."""
        name, stored = format.record_name(record.key, record.id), format.encode_record(record, self._keys)

        def send(backend: RemoteBackend, progress: Progress) -> None:
            backend.put(name, stored)
            if name not in self._uploaded:
                self._uploaded.add(name)
                written = backend.ids(record.key)
                others = sorted((each for each in written if each != record.id), key=written.__getitem__)
                for old in others[: 1 - most_under_key][:_MAX_REMOVALS]:
                    backend.delete(format.record_name(record.key, old))

        self.link.write_later(send, len(stored))

    def delete(self, key: str, ids: Iterable[str]) -> None:
        """Start to remove these records, if this process may write to the remote."""
        for variant_id in ids:
            self._delete_record(format.record_name(key, variant_id), matches=lambda stored: True)

    def lease(self, hold: Hold, key: str, tag: str, timeout: float, can_stop: Callable[[], bool]) -> None:
        """Take the key's lease until `hold` is released, if it can be had."""
        if not self._writable:
            return
        if lease := self._leases.get(key):
            hold.releases.append(partial(lease.release, hold))
            if lease.hold_again(hold):
                return
        lease = Lease(self.link, key, self._settings.lease_time, hold)
        hold.releases.append(partial(lease.release, hold))
        with suppress(Unavailable):
            if lease.acquire(tag, timeout, can_stop):
                self._leases[key] = lease


def _get_or_damage(name: str, backend: RemoteBackend, progress: Progress) -> bytes | Damaged | None:
    try:
        return backend.get(name, progress)
    except Damaged as error:  # a fault of this object, not of the remote
        return error


def _is_record_of(variant: Variant, stored: bytes) -> bool:
    with suppress(Damaged):
        return format.decode_record(format.record_name(variant.key, variant.id), stored, ()).created == variant.created
    return False
