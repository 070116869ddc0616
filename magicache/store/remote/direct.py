"""Give the command line the remote, with no time budget and with errors that reach the user."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from magicache.config import Settings
from magicache.errors import ConfigError, Damaged, MagicacheError
from magicache.store import format
from magicache.store.entries import NO_VERSION, SHARDS, Entry, Shard, ShowProgress, without_progress
from magicache.store.index import Index
from magicache.store.inventory import Inventory
from magicache.store.records import Variant
from magicache.store.remote import redact
from magicache.store.remote.backend import Listed, ignore_progress
from magicache.store.remote.connect import connect
from magicache.store.remote.tier import COMPRESS_FROM, CONCURRENT_READS

_PROBE_BYTES = (2 << 20) + 1  # so that Redis takes it in parts


class DirectRemote:
    def __init__(self, settings: Settings) -> None:
        if not settings.remote:
            raise ConfigError("there is no remote: set MAGICACHE_REMOTE")
        self.name = redact.public_url(settings.remote)
        self._url, self._keys = settings.remote, settings.signing_keys
        with self._reporting_errors():
            # To a folder, `readonly` means only that a read does not count as a use.
            self._backend = connect(settings.replace(remote_mode="readonly"))

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, ConfigError):
            raise
        except Exception as error:
            raise MagicacheError(f"the remote {self.name} failed: {redact.describe(error, self._url)}") from None

    def inventory(self, progress: ShowProgress = without_progress) -> Inventory:
        """List the remote, and fetch the records that have changed since they were indexed.

        A remote does not know when a variant was used, so its entries have the time at which it was compiled.
        """
        with self._reporting_errors():
            listed = self._backend.list_all()
        inventory = Inventory([], {}, {})
        records: dict[str, dict[str, Listed]] = defaultdict(dict)  # by shard, and then by name
        for name in sorted(filter(re.compile(format.OBJECT_NAME).fullmatch, listed)):
            if name.startswith("blobs/"):
                inventory.blob_bytes[name[-64:]] = listed[name].size
            else:
                records[name.removeprefix("variants/")[:2]][name] = listed[name]
        with Index(self.name, (self._url, self._keys), self.variant) as index, ExitStack() as stack:
            pool = ThreadPoolExecutor(CONCURRENT_READS)
            stack.callback(pool.shutdown, cancel_futures=True)
            # Every read is started before the first is waited for, since a shard of a small remote has few.
            known = {shard: index.load(shard).entries for shard in SHARDS}
            started = {shard: self._start_reads(pool, records[shard], known[shard]) for shard in SHARDS}
            for shard in progress(SHARDS, "Indexing the remote"):
                entries = []
                for name, read in started.pop(shard).items():
                    try:
                        if entry := read if isinstance(read, Entry) else read.result():
                            entries.append(entry)
                    except Damaged as error:
                        inventory.unreadable[name] = error
                if entries != known[shard]:
                    index.save(shard, Shard({}, entries))
                inventory.entries.extend(entries)
        return inventory

    def _start_reads(
        self, pool: ThreadPoolExecutor, records: dict[str, Listed], known: list[Entry]
    ) -> dict[str, Entry | Future[Entry | None]]:
        """Return each record's entry if the known one is up to date, and else a read of it that has been started."""
        by_version = {(entry.name, entry.version): entry for entry in known if entry.version != NO_VERSION}
        return {
            name: by_version.get((name, listed.version)) or pool.submit(self._read_entry, name, listed.version)
            for name, listed in records.items()
        }

    def _read_entry(self, name: str, version: int) -> Entry | None:
        stored = self._get(name)
        if stored is None:
            return None
        variant = format.decode_record(name, stored, self._keys)
        return Entry.of(variant, len(stored), variant.created, version, self.variant)

    def variant(self, key: str, variant_id: str) -> Variant:
        """Fetch and verify one record. Raises Damaged if it is gone."""
        name = format.record_name(key, variant_id)
        stored = self._get(name)
        if stored is None:
            raise Damaged(f"{name} is missing in {self.name}")
        return format.decode_record(name, stored, self._keys)

    def blob(self, sha256: str) -> bytes:
        """Fetch and verify one blob. Raises Damaged if it is missing."""
        stored = self._get(format.blob_name(sha256))
        if stored is None:
            raise Damaged(f"{format.blob_name(sha256)} is missing in {self.name}")
        return format.decode_blob(sha256, stored, self._keys)

    def put_blob(self, sha256: str, content: bytes) -> None:
        stored = format.encode_blob(sha256, content, self._keys, compress_from=COMPRESS_FROM)
        with self._reporting_errors():
            self._backend.put(format.blob_name(sha256), stored)

    def put_record(self, variant: Variant) -> None:
        with self._reporting_errors():
            self._backend.put(format.record_name(variant.key, variant.id), format.encode_record(variant, self._keys))

    def probe(self, *, writing: bool) -> None:
        """Try each request that the store makes, under random names. Without `writing`, only list and read."""
        key, sha256 = os.urandom(16).hex(), os.urandom(32).hex()
        objects = {format.blob_name(sha256): bytes(_PROBE_BYTES), format.record_name(key, key): b"probe"}
        if self._url.startswith("file:"):  # there a record is a file as a blob is, and writing one may evict others
            objects.popitem()
        with self._reporting_errors(), ExitStack() as written:
            self._backend.ids(key)
            for name, content in objects.items():
                if writing:
                    self._backend.put(name, content)
                    written.callback(self._backend.delete, name)
                    if name.startswith("blobs/") and not self._backend.has_blob(name):
                        raise OSError("it does not keep what was written")
                if self._backend.get(name, ignore_progress) != (content if writing else None):
                    raise OSError("it does not give back what was written")
            if writing:
                for old, new in ((None, b"probe"), (b"probe", None)):
                    if not self._backend.swap(f"leases/{key}", old, new, 60):
                        raise OSError("it refused a conditional write, which leases need")

    def _get(self, name: str) -> bytes | None:
        with self._reporting_errors():
            return self._backend.get(name, ignore_progress)
