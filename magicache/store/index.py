"""Counters and recent events of every process that uses a store. Disposable: no result depends on it."""

import json
import os
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from typing import Any

import diskcache

from magicache.errors import Damaged, log
from magicache.store import format, mounts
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
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        if mounts.is_network(folder.root):  # SQLite's write-ahead log needs memory shared by all its users
            name = f"magicache-{os.geteuid()}-{format.blob_id(os.fsencode(folder.root))[:16]}"
            self._folder = Folder(os.path.join(tempfile.gettempdir(), name), shared=False)
        self._on_node = self._folder is not folder
        self.path = self._folder.path("index")

    def add(self, events: Sequence[tuple[float, Event]]) -> None:
        """Record `events`, each with its time. A corrupt index is started anew."""
        try:
            self._add(events)
        except (OSError, diskcache.Timeout):
            raise
        except _CORRUPT as error:
            if getattr(error, "sqlite_errorname", "").startswith(_NOT_CORRUPT):
                raise
            log.info("the index in %s is corrupt (%s); starting it anew", self.path, error)
            self.clear()
            self._add(events)

    def _add(self, events: Sequence[tuple[float, Event]]) -> None:
        with self._open() as cache, cache.transact():
            counters = Counter(cache.get("counters", {}))
            positions = Counter(cache.get("positions", {}))
            for when, event in events:
                counters.update(increments(event))
                if event.kind in ("miss", "fallback") and event.cause:
                    counters[f"{event.kind}:{event.cause}"] += 1
                ring = "hit" if event.kind in ("hit", "graph_hit") else "other"
                fields = asdict(event) | {"message": event.message[:_MESSAGE_CHARACTERS]}
                cache.set(f"event/{ring}/{positions[ring] % _EVENTS_KEPT}", [when, positions[ring], fields])
                positions[ring] += 1
            cache.set("counters", counters)
            cache.set("positions", positions)

    def counters(self) -> dict[str, int | float]:
        """The sums of `increments`, and misses and fallbacks by cause, as in `miss:shape`."""
        with self._reading() as cache:
            return dict(cache.get("counters", {}))

    def events(self) -> list[tuple[float, Event]]:
        """Recent events with their times, oldest first."""
        with self._reading() as cache:
            rows = [cache[name] for name in cache if name.startswith("event/")]
            return [(when, Event(**fields)) for when, _, fields in sorted(rows, key=lambda row: row[:2])]

    def zero(self) -> None:
        """Start the counters anew, and keep the events."""
        with self._reading() as cache:
            cache["counters"] = {}

    @contextmanager
    def _reading(self) -> Iterator[Any]:
        try:
            exists = os.path.exists(os.path.join(self.path, diskcache.core.DBNAME))  # reading must not make one
            with self._open() if exists else nullcontext({}) as cache:
                yield cache
        except (OSError, diskcache.Timeout, *_CORRUPT) as error:
            raise Damaged(f"the index in {self.path} cannot be read: {error}") from None

    def clear(self) -> None:
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(self.path, diskcache.core.DBNAME + suffix))

    @contextmanager
    def _open(self) -> Iterator[Any]:
        if self._on_node:
            os.makedirs(self._folder.root, 0o700, exist_ok=True)
            if os.lstat(self._folder.root).st_uid != os.geteuid():
                raise PermissionError(f"{self._folder.root} belongs to another user")
        with _Cache(
            self._folder.make("index"), timeout=_BUSY_SECONDS, disk=_TextDisk, eviction_policy="none", cull_limit=0
        ) as cache:
            yield cache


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
