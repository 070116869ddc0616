"""Keep the entries of a large store on this machine, so that its records need not be decoded again.

The index is a diskcache in this user's temporary folder. It only saves time: any fault in it reads as an empty index.
See Note [The index may be out of date].
"""

from __future__ import annotations

import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing, suppress
from itertools import repeat
from typing import Any, Self

import diskcache
import xxhash

from magicache.errors import log, raise_if_fatal
from magicache.store import format, mounts, trust
from magicache.store.entries import Entry, Shard

_SMALLEST_INDEXED_STORE = 256  # records; fewer are read in less time than it takes to make an index
_LOCK_SECONDS = 0.5
_COLUMNS = Entry._fields[:-1]
_REPETITIVE_COLUMNS = ("kind", "tag", "frame", "torch", "libraries", "rank", "layouts", "inputs", "reason", "fallback")


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    """Keeps text keys and bytes inside the database. diskcache's own Disk unpickles whatever a row tells it to."""

    def put(self, key: str) -> tuple[str, bool]:
        return key, True

    def get(self, key: str, raw: bool) -> str:
        return key

    def store(self, value: bytes, read: bool, key: object = None) -> tuple[int, int, None, bytes]:
        return 0, diskcache.core.MODE_RAW, None, value

    def fetch(self, mode: int, filename: str | None, value: object, read: bool) -> bytes:
        return value if isinstance(value, bytes) else b""

    def remove(self, file_path: str) -> None:
        """Do nothing: no value has a file, so a row that names one is not ours."""


class Index:
    """The index of one store or remote, as one kind of reader sees it."""

    def __init__(self, location: str, view: object, source: Any = None) -> None:
        """`view` holds all else that the entries depend on, such as the signing keys. `source` is given to each."""
        self._location = location
        self._name = format.blob_id(repr((_COLUMNS, view)).encode())[:16]
        self._path = os.path.join(_folder_of(location), self._name)
        self._source = source
        self._cache: Any = None
        self._may_write = True
        self._entries_offered = 0

    def __enter__(self) -> Self:
        if os.path.isdir(self._path):
            self._open()
        return self

    def __exit__(self, *error: object) -> None:
        if self._cache is not None:
            with suppress(sqlite3.Error):
                self._cache.close()

    def load(self, name: str) -> Shard:
        """Return the shard as it was saved, or an empty one."""
        try:
            stored = b"" if self._cache is None else self._cache.get(name, b"")
        except Exception as error:
            self._recover_from(error)
            stored = b""
        payload = stored[16:]
        if stored[:16] != self._checksum(name, payload):
            return Shard({}, [])
        folders, columns = json.loads(payload)
        for column in _REPETITIVE_COLUMNS:
            columns[column] = map(sys.intern, columns[column])
        rows = zip(*columns.values(), repeat(self._source))
        return Shard(folders, list(map(Entry._make, rows)))

    def save(self, name: str, shard: Shard) -> None:
        """Save the shard, if the index can be written and the store is large enough to need one."""
        self._entries_offered += len(shard.entries)
        if self._cache is None and self._may_write and self._entries_offered >= _SMALLEST_INDEXED_STORE:
            self._open()
        if self._cache is None or not self._may_write:
            return
        columns = {column: [entry[position] for entry in shard.entries] for position, column in enumerate(_COLUMNS)}
        payload = json.dumps([shard.folders, columns], separators=(",", ":")).encode()
        try:
            self._cache.set(name, self._checksum(name, payload) + payload)
        except Exception as error:
            self._recover_from(error)

    def _checksum(self, name: str, payload: bytes) -> bytes:
        checksum = xxhash.xxh3_128(f"{self._name}/{name}".encode())
        checksum.update(payload)
        return checksum.digest()

    def _open(self) -> None:
        try:
            private = trust.make_private_folder(trust.temporary_folder(self._location))
            if mounts.is_network(private):  # SQLite's write-ahead log is not safe there
                raise OSError(f"{private} is on a network file system")
            os.makedirs(self._path, 0o700, exist_ok=True)
            database = os.path.join(self._path, diskcache.core.DBNAME)
            # diskcache would wait a minute for a database that is locked when it opens.
            with closing(sqlite3.connect(database, timeout=_LOCK_SECONDS)) as connection:
                connection.execute("BEGIN IMMEDIATE")
            settings = {"eviction_policy": "none", "cull_limit": 0, "sqlite_mmap_size": 0, "sqlite_cache_size": 256}
            self._cache = diskcache.Cache(self._path, _LOCK_SECONDS, _BytesOnly, **settings)
        except Exception as error:
            self._recover_from(error)

    def _recover_from(self, error: Exception) -> None:
        """Stop writing an index that is locked or cannot be written. Delete a damaged one, so that it is made anew."""
        raise_if_fatal(error)
        log.debug("the index in %s cannot be used: %r", self._path, error)
        is_busy = getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL)
        if is_busy or isinstance(error, OSError | diskcache.Timeout):
            self._may_write = False
            return
        self.__exit__()
        self._cache, self._entries_offered = None, 0
        shutil.rmtree(self._path, ignore_errors=True)


def delete_indexes(location: str) -> None:
    """Delete every index that this user has of the store."""
    with suppress(OSError):
        trust.check_private_folder(trust.temporary_folder(location))
        shutil.rmtree(_folder_of(location))


def _folder_of(location: str) -> str:
    return os.path.join(trust.temporary_folder(location), "index")
