"""The remote as the command line uses it: with no time budget, and with errors that reach the user."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from magicache.config import Settings
from magicache.errors import ConfigError, Damaged, MagicacheError
from magicache.store import format
from magicache.store.inventory import Entry, Inventory, ShowProgress, without_progress
from magicache.store.records import Variant
from magicache.store.remote import redact
from magicache.store.remote.backend import ignore_progress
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
        """A remote does not know when a variant was used, so its entries have the time it was compiled."""
        with self._reporting_errors():
            sizes = {name: n for name, n in self._backend.sizes().items() if re.fullmatch(format.OBJECT_NAME, name)}
        names = [name for name in sizes if name.startswith("variants/")]
        entries, unreadable = [], dict[str, Damaged | OSError]()
        pool = ThreadPoolExecutor(CONCURRENT_READS)
        try:
            for name, read in progress([(name, pool.submit(self._get, name)) for name in names], "Listing the remote"):
                try:
                    if (stored := read.result()) is not None:
                        variant = format.decode_record(name, stored, self._keys)
                        entries.append(Entry(variant, len(stored), variant.created))
                except Damaged as error:
                    unreadable[name] = error
        finally:
            pool.shutdown(cancel_futures=True)
        blobs = {name.rpartition("/")[2]: size for name, size in sizes.items() if name.startswith("blobs/")}
        return Inventory(entries, blobs, unreadable)

    def blob(self, sha256: str) -> bytes:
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
        """Do what the store does, under names that nobody else wants: list and read, or write, lease and delete too."""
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
                if self._backend.get(name, ignore_progress) != (content if writing else None):
                    raise OSError("it does not give back what was written")
            if writing:
                for old, new in ((None, b"probe"), (b"probe", None)):
                    if not self._backend.swap(f"leases/{key}", old, new, 60):
                        raise OSError("it refused a conditional write, which leases need")

    def _get(self, name: str) -> bytes | None:
        with self._reporting_errors():
            return self._backend.get(name, ignore_progress)
