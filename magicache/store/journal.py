"""Counts events, spools them for the index, and turns faults into events."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from magicache.errors import log, raise_if_fatal, warn_once
from magicache.store import spool
from magicache.store.counters import count
from magicache.store.folder import Folder
from magicache.store.local import Local, Refused
from magicache.store.records import Event


class Journal:
    def __init__(self, local: Local, *, writable: bool) -> None:
        self._local = local
        self._writable = writable
        self._folder: Folder | None = None  # that has our events
        self._process = os.urandom(4).hex()  # not the pid, which is the same in every container

    def note(self, event: Event) -> None:
        count(event)
        event = event.replace(process=self._process)
        for folder in self._folders():
            with suppress(OSError, Refused):
                self._local.check_trust() if folder is self._local.folder else spool.require_own(folder)
                spool.write(folder, event)
                self._folder = folder
                break
        if os.urandom(1) == b"\0":  # now and then, as processes that are killed never empty the spool
            self.flush()

    def _folders(self) -> Iterator[Folder]:
        if self._writable:
            yield self._local.folder
        with suppress(OSError):  # there may be no folder for temporary files either
            yield spool.on_this_machine(self._local.folder)

    def flush(self) -> None:
        folder, self._folder = self._folder, None
        if folder is None:
            return
        try:
            from magicache.store.index import Index

            Index(self._local.folder).take_from(folder)
        except Exception as error:
            raise_if_fatal(error)
            # No warning: the events stay in the spool, and other faults show where they cost a hit.
            log.debug("could not record events in the index: %r", error)

    def trouble(self, event: Event, *, topic: str) -> None:
        """Count an error or a timeout, and warn if it is this store's first on `topic`."""
        message = f"{event.tag}: {event.message}" if event.tag else event.message
        log.debug("%s", message)
        warn_once(message, is_counted=True, topic=f"{self._local.folder.root}: {topic}")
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
