"""The remote tier: which objects are fetched and uploaded, and when."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from magicache.config import Settings
from magicache.errors import Damaged
from magicache.policy import Policy
from magicache.store import format
from magicache.store.journal import Journal
from magicache.store.records import Variant
from magicache.store.remote.backend import Backend, Progress
from magicache.store.remote.lease import Lease
from magicache.store.remote.link import Link, Unavailable

COMPRESS_FROM = 1 << 10
CONCURRENT_READS = 8
_MAX_VARIANTS_IN_MEMORY = 8
_MAX_RECORDS_PER_LOOKUP = 256
_BLOBS_READ_TO_CHECK_PREMISES = 2  # a caller that reads more is loading the variant

_Identity = tuple[str, str, float]  # a variant that replaces another has a later `created`


class Remote:
    def __init__(self, settings: Settings, journal: Journal) -> None:
        self._settings = settings
        self._keys = settings.signing_keys
        self._writable = Policy.of(settings).may_upload
        self._journal = journal
        format.import_codecs()
        self.link = Link(settings, journal)
        self._offered: set[_Identity] = set()
        self._rejected: set[_Identity] = set()
        self._uploaded: set[str] = set()
        # Blobs of the variants being loaded, until the local store takes them.
        self._fetched: dict[_Identity, dict[str, bytes | Damaged]] = {}
        self._lock = threading.Lock()
        self._leases: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()

    def ids(self, key: str) -> list[str]:
        with suppress(Unavailable):
            [listed] = self.link.call(lambda backend, _: backend.ids(key))
            return sorted(entry for entry in listed if format.is_hex(entry, 32))
        return []

    def variants(self, key: str, ids: list[str]) -> list[Variant]:
        found = []
        with suppress(Unavailable):
            names = [format.record_name(key, entry) for entry in ids[:_MAX_RECORDS_PER_LOOKUP]]
            for name, stored in self._get(names).items():
                with self._journal.tolerate(f"use a variant in {self.link.name}", key=key, tier="remote"):
                    if isinstance(stored, Damaged):
                        raise stored
                    if stored is not None:
                        found.append(self._decode(name, stored))
        self._offered.update(map(_identity, found))
        return [variant for variant in found if _identity(variant) not in self._rejected]

    def _decode(self, name: str, stored: bytes) -> Variant:
        try:
            return format.decode_record(name, stored, self._keys)
        except Damaged as error:
            if not isinstance(error, format.Untrusted):
                self._delete_record(name, matches=lambda current: current == stored)
            raise

    def blob(self, variant: Variant, sha256: str, is_local: Callable[[str], bool]) -> bytes:
        """One blob. Once the variant is evidently being loaded, fetches all the rest along with it."""
        with self._lock:
            fetched = self._fetched.setdefault(_identity(variant), {})
            if len(self._fetched) > _MAX_VARIANTS_IN_MEMORY:
                del self._fetched[next(iter(self._fetched))]
        if sha256 not in fetched:
            rest = variant.blobs.values() if len(fetched) >= _BLOBS_READ_TO_CHECK_PREMISES else ()
            others = [other for other in rest if not (other in fetched or is_local(other))]
            wanted = {format.blob_name(blob): blob for blob in (sha256, *others)}
            for name, stored in self._get(list(wanted)).items():
                fetched[wanted[name]] = self._verify(wanted[name], stored)
        content = fetched[sha256]
        if isinstance(content, Damaged):
            del fetched[sha256]
            self._uploaded.discard(sha256)
            if not isinstance(content, format.Untrusted):
                self._delete_record(
                    format.record_name(variant.key, variant.id), matches=partial(_is_record_of, variant)
                )
            raise content
        return content

    def _verify(self, sha256: str, stored: bytes | Damaged | None) -> bytes | Damaged:
        if stored is None:
            return Damaged(f"{format.blob_name(sha256)} is neither in the local store nor in {self.link.name}")
        try:
            return stored if isinstance(stored, Damaged) else format.decode_blob(sha256, stored, self._keys)
        except Damaged as error:
            return error

    def _get(self, names: Sequence[str]) -> dict[str, bytes | Damaged | None]:
        results = []
        for start in range(0, len(names), CONCURRENT_READS):
            results += self.link.call(*(partial(_get, name) for name in names[start : start + CONCURRENT_READS]))
        return dict(zip(names, results, strict=True))

    def _delete_record(self, name: str, matches: Callable[[bytes], bool]) -> None:
        """Remove a record that can serve nobody, unless someone has published it anew."""

        def delete(backend: Backend, progress: Progress) -> None:
            stored = _get(name, backend, progress)
            if isinstance(stored, bytes) and matches(stored):
                backend.delete(name)

        if self._writable:
            self.link.later(delete)

    def served(self, variant: Variant) -> bool:
        """Whether the variant's record or any of its blobs came from here."""
        return _identity(variant) in self._offered or bool(self._fetched.get(_identity(variant)))

    def forget(self, variant: Variant) -> None:
        self._offered.discard(_identity(variant))
        with self._lock:
            self._fetched.pop(_identity(variant), None)

    def reject(self, variant: Variant) -> None:
        self.forget(variant)
        self._rejected.add(_identity(variant))

    def upload(self, variant: Variant, contents: Mapping[str, bytes]) -> bool:
        """Start to upload the blobs, and then the record.

        Each process sends a blob once even if the remote has it, since that copy may be damaged.
        """
        self.forget(variant)
        self._rejected.discard(_identity(variant))
        if not (self._writable and self.link.up):
            return False
        record = format.encode_record(variant, self._keys)

        def send(backend: Backend, progress: Progress) -> None:
            for sha256, data in contents.items():
                if sha256 not in self._uploaded:
                    stored = format.encode_blob(sha256, data, self._keys, compress_from=COMPRESS_FROM)
                    backend.put(format.blob_name(sha256), stored)
                    self._uploaded.add(sha256)
            backend.put(format.record_name(variant.key, variant.id), record)

        self.link.later(send, len(record) + sum(map(len, contents.values())))
        return True

    def lease(self, key: str, tag: str, timeout: float, can_stop: Callable[[], bool]) -> Callable[[], None] | None:
        """Take the key's lease, and return what releases it; None if there is none to be had."""
        if not self._writable:
            return None
        lease = self._leases.get(key)
        if not (lease and lease.hold_again()):
            lease = Lease(self.link, key, self._settings.lease_time)
            try:
                if not lease.acquire(tag, timeout, can_stop):
                    return None
            except Unavailable:
                return None
            self._leases[key] = lease
        return lease.release


def _identity(variant: Variant) -> _Identity:
    return variant.key, variant.id, variant.created


def _get(name: str, backend: Backend, progress: Progress) -> bytes | Damaged | None:
    try:
        return backend.get(name, progress)
    except Damaged as error:  # a fault of this object, not of the remote
        return error


def _is_record_of(variant: Variant, stored: bytes) -> bool:
    with suppress(Damaged):
        return format.decode_record(format.record_name(variant.key, variant.id), stored, ()).created == variant.created
    return False
