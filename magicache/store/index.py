"""Counters and recent events of every process that uses a store. Disposable: no result depends on it."""

from __future__ import annotations

import json
import os
import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import diskcache

from magicache.errors import Damaged, log
from magicache.store import mounts, spool
from magicache.store.counters import increments
from magicache.store.folder import Folder
from magicache.store.records import Event

_EVENTS_KEPT = 1000  # of hits, and of all other kinds: many hits must not push out the miss to explain
_MESSAGE_CHARACTERS = 4000
_BUSY_SECONDS = 1.0
_RAW = diskcache.core.MODE_RAW
_CORRUPT = (sqlite3.Error, Damaged, ValueError, TypeError, AttributeError, LookupError)


class _TextDisk(diskcache.Disk):  # type: ignore[misc]
    """Keeps text in the database and nothing else, so that no row leads to pickle or to a file."""

    def put(self, key: str) -> tuple[str, bool]:
        return key, True

    def get(self, key: object, raw: bool) -> str:
        if not raw or not isinstance(key, str):
            raise Damaged("the index holds a key that is not text")
        return key

    def store(self, value: object, read: bool, key: object = None) -> tuple[int, int, None, str]:
        return 0, _RAW, None, json.dumps(value)

    def fetch(self, mode: int, filename: str | None, value: object, read: bool) -> Any:
        if mode != _RAW or not isinstance(value, str):
            raise Damaged("the index holds a value that is not text")
        return json.loads(value)

    def remove(self, file_path: str) -> None:
        pass


class Index:
    """A store's own database, and one on this machine for what cannot go there. Reading adds both, and their spools."""

    def __init__(self, folder: Folder) -> None:
        self._folders = [folder]
        with suppress(OSError):
            nearby = spool.on_this_machine(folder)
            if not os.path.lexists(nearby.root) or os.lstat(nearby.root).st_uid == os.geteuid():
                self._folders.append(nearby)
        self._is_network = mounts.is_network(folder.root)  # SQLite's log needs memory that all its users share

    def take_from(self, folder: Folder) -> None:
        """Move the events of that folder's spool into a database. A corrupt one is started anew."""
        home = self._folders[1] if self._is_network else folder
        if home is not self._folders[0]:
            spool.require_own(home)
        try:
            _add(home, folder)
        except (OSError, diskcache.Timeout):
            raise
        except _CORRUPT as error:
            if getattr(error, "sqlite_errorname", "").startswith(_NOT_CORRUPT):
                raise
            log.info("the index in %s is corrupt (%s); starting it anew", home.root, error)
            _remove(home)
            _add(home, folder)

    def counters(self) -> dict[str, int | float]:
        """The sums of `increments`."""
        total: Counter[str] = Counter()
        for counters in self._read(lambda cache: dict(cache.get("counters", {}))):
            total.update(counters)
        for _, event in self._spooled():
            total.update(increments(event))
        return dict(total)

    def events(self) -> list[tuple[float, Event]]:
        """Recent events with their times, oldest first."""
        return sorted([*chain(*self._read(_events)), *self._spooled()], key=lambda row: row[0])

    def zero(self) -> None:
        """Start the counters anew, and keep the events."""
        for folder in self._folders:
            if not spool.is_empty(folder):
                self.take_from(folder)
        self._read(lambda cache: cache.set("counters", {}))

    def clear(self) -> None:
        for folder in self._folders:
            _remove(folder)
            list(spool.read(folder, take=True))

    def _spooled(self) -> list[tuple[float, Event]]:
        return [row for folder in self._folders for row in spool.read(folder, take=False)]

    def _read(self, action: Callable[[Any], Any]) -> list[Any]:
        results = []
        for folder in self._folders[self._is_network :]:
            try:
                if os.path.exists(_database(folder)):  # reading must not make one
                    with _open(folder) as cache:
                        results.append(action(cache))
            except (OSError, diskcache.Timeout, *_CORRUPT) as error:
                if os.access(_database(folder), os.W_OK):  # else it is of a read-only image, and cannot be opened
                    raise Damaged(f"the index in {folder.path('index')} cannot be read: {error}") from None
        return results


def _database(folder: Folder) -> str:
    return folder.path(f"index/{diskcache.core.DBNAME}")


def _open(folder: Folder) -> Any:
    path = folder.make("index")
    with suppress(FileExistsError):  # SQLite would ignore the umask, but gives its other files the mode of this one
        os.close(os.open(_database(folder), os.O_WRONLY | os.O_CREAT | os.O_EXCL, folder.file_mode))
    return _Cache(path, timeout=_BUSY_SECONDS, disk=_TextDisk, eviction_policy="none", cull_limit=0)


def _remove(folder: Folder) -> None:
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            os.unlink(_database(folder) + suffix)


def _add(home: Folder, spooling: Folder) -> None:
    with _open(home) as cache, cache.transact():
        counters, positions = Counter(cache.get("counters", {})), Counter(cache.get("positions", {}))
        for when, event in spool.read(spooling, take=True):
            counters.update(increments(event))
            ring = "hit" if event.kind in ("hit", "graph_hit") else "other"
            fields = vars(event) | {"message": event.message[:_MESSAGE_CHARACTERS]}
            cache.set(f"event/{ring}/{positions[ring] % _EVENTS_KEPT}", [when, positions[ring], fields])
            positions[ring] += 1
        cache.set("counters", counters)
        cache.set("positions", positions)


def _events(cache: Any) -> list[tuple[float, Event]]:
    rows = [cache[name] for name in cache if name.startswith("event/")]
    return [(float(when), Event(**fields)) for when, _, fields in sorted(rows, key=lambda row: row[:2])]


_NOT_CORRUPT = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN")


class _Cache(diskcache.Cache):  # type: ignore[misc]
    """Gives up on a busy database after a moment. As it opens one, diskcache would insist for a minute."""

    def __init__(self, directory: str, **options: Any) -> None:
        self._deadline = time.monotonic() + 2 * _BUSY_SECONDS
        super().__init__(directory, **options)

    @property
    def _sql(self) -> Any:
        execute = self._con.execute

        def execute_until_deadline(*arguments: Any) -> Any:
            try:
                return execute(*arguments)
            except sqlite3.OperationalError as error:
                if str(error) == "database is locked" and time.monotonic() > self._deadline:
                    raise diskcache.Timeout("the index is busy") from None
                raise

        return execute_until_deadline
