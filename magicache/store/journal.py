"""Counts events, holds them until the index is worth opening, and turns faults into events."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from magicache.errors import log, raise_if_fatal, warn_once
from magicache.store.counters import count
from magicache.store.local import Local
from magicache.store.records import Event

_MOST_BUFFERED = 1000


class Journal:
    def __init__(self, local: Local, *, writable: bool) -> None:
        self._local = local
        self._writable = writable
        self._buffer: list[tuple[float, Event]] = []
        self._lock = threading.Lock()
        self._process = os.urandom(4).hex()  # not the pid, which is the same in every container

    def note(self, event: Event) -> None:
        count(event)
        if not self._writable:
            return
        with self._lock:
            self._buffer.append((time.time(), replace(event, process=self._process)))
            due = event.kind in ("miss", "fallback") or len(self._buffer) >= _MOST_BUFFERED
        if due:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            events, self._buffer = self._buffer, []
        if not events:
            return
        try:
            from magicache.store.index import Index

            self._local.check_trust()
            Index(self._local.folder).add(events)
        except Exception as error:
            raise_if_fatal(error)
            # No warning: a read-only store works as it should, and other faults show where they cost a hit.
            log.debug("could not record events in the index: %r", error)

    def trouble(self, event: Event, *, topic: str) -> None:
        """Count an error or a timeout, and warn if it is this store's first on `topic`."""
        message = f"{event.tag}: {event.message}" if event.tag else event.message
        log.debug("%s", message)
        warn_once(message, topic=f"{self._local.folder.root}: {topic}")
        self.note(event)

    @contextmanager
    def tolerate(self, action: str, *, tag: str = "", key: str = "", tier: str = "local") -> Iterator[None]:
        """The one place where a cache fault is caught."""
        try:
            yield
        except Exception as error:
            raise_if_fatal(error)
            message = f"could not {action}: {str(error) or type(error).__name__}"
            self.trouble(
                Event("error", tag=tag, message=message, cause="store", key=key, tier=tier),
                topic=f"{tier} {type(error).__name__} {getattr(error, 'errno', '')}",
            )
