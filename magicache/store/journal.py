"""Decide which log an event goes to, and turn faults into events. See Note [The event log]."""

from __future__ import annotations

import atexit
import os
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from magicache.errors import log, raise_if_fatal, warn_once
from magicache.store import counters, runs, trust
from magicache.store.events import EventLog, Summary
from magicache.store.folder import Folder
from magicache.store.local import Local, Refused
from magicache.store.records import Event

# Set by `magicache run` to the folder of a log that gets a copy of each event, whichever store it is about.
RUN_LOG_VARIABLE = "_MAGICACHE_RUN_LOG"
_SECONDS_BETWEEN_COUNTS = 1.0
LEFT_TO_TORCH, WARM_UP = "left to torch", "warm-up"  # the causes of events that only that log has


class Journal:
    """Records the events and faults of one process."""

    def __init__(self, local: Local, *, writable: bool) -> None:
        self._local = local
        self._writable = writable
        self.process = os.urandom(4).hex()  # not the pid, which is the same in every container
        self._pid = os.getpid()
        self._is_introduced = False
        self._uncompiled: deque[str] = deque()  # the tags of calls that are not in the log yet
        self._next_write: float | None = None

    def note(self, event: Event) -> None:
        """Count the event, and write it to the store's log or, failing that, to a log in the temporary folder."""
        counters.count(event)
        self._write(event)

    def note_uncompiled_call(self, tag: str) -> None:
        """Count a call that ran uncompiled. The log gets their number at most once a second, and at the exit."""
        counters.count(Event("uncompiled", tag, fields={"calls": 1}))
        self._uncompiled.append(tag)
        if self._next_write is None:
            atexit.register(self._write_uncompiled)
        if time.monotonic() >= (self._next_write or 0.0):
            self._next_write = time.monotonic() + _SECONDS_BETWEEN_COUNTS
            self._write_uncompiled()

    def _write_uncompiled(self) -> None:
        calls = Counter[str]()
        with suppress(IndexError):  # other threads add and take at the same time
            while self._pid == os.getpid():  # a forked child has a copy of its parent's
                calls[self._uncompiled.popleft()] += 1
        for tag, number in calls.items():
            self._write(Event("uncompiled", tag, fields={"calls": number}))

    def _write(self, event: Event) -> None:
        about = {} if self._is_introduced else {runs.ABOUT: runs.this_process()}
        event, self._is_introduced = event.replace(process=self.process, fields=event.fields | about), True
        _tell_run(event)
        with suppress(OSError, Refused):
            if self._writable:
                self._local.check_trust()
                return EventLog(self._local.folder).append(event)
        with suppress(OSError):  # no warning: other faults show where they cost a hit
            root = trust.make_private_folder(trust.temporary_folder(self._local.folder.root))
            _private_log(root).append(event)

    def report(self, event: Event, *, topic: str) -> None:
        """Count an error or a timeout, and warn if it is this store's first on `topic`."""
        message = f"{event.tag}: {event.message}" if event.tag else event.message
        log.debug("%s", message)
        warn_once(message, is_counted=True, topic=f"{self._local.folder.root}: {topic}")
        self.note(event)

    @contextmanager
    def tolerate(self, action: str, *, tag: str = "", key: str = "", tier: str = "local") -> Iterator[None]:
        """Turn an error in the block into a warning and an event. This is the only place that catches faults."""
        try:
            yield
        except Exception as error:
            raise_if_fatal(error)
            message = f"could not {action}: {str(error) or type(error).__name__}"
            self.report(
                Event("error", tag=tag, message=message, cause="store", key=key, tier=tier),
                topic=f"{tier} {type(error).__name__} {getattr(error, 'errno', '')}",
            )


def note_left_to_torch(why: str) -> None:
    """Tell `magicache run` that a compile goes to torch. No store has a part in that, so none logs it."""
    _tell_run(Event("fallback", message=why, cause=LEFT_TO_TORCH))


def _tell_run(event: Event) -> None:
    with suppress(OSError):  # the folder is not there on another node, or once `run` has ended
        if root := os.environ.get(RUN_LOG_VARIABLE):
            _private_log(root).append(event)


def logs_of(local: Local) -> list[EventLog]:
    """Return the logs that a report reads.

    The log of a store that cannot be written is left out, since it tells only of the build of an image.
    """
    logs = [EventLog(local.folder)] if os.access(local.folder.path("events"), os.W_OK) else []
    with suppress(OSError):
        logs.append(_private_log(trust.temporary_folder(local.folder.root)))
    return logs


def summary_of(local: Local) -> Summary:
    """Return what all logs of a store know together."""
    parts = [log.read() for log in logs_of(local)]
    events = sorted((row for part in parts for row in part.events), key=lambda row: row[0])
    by_process = {process: run for part in parts for process, run in part.runs.items()}
    hits = sum((Counter(part.hits) for part in parts), Counter[str]())
    return Summary(counters.combined(*(part.counts for part in parts)), events, by_process, hits)


def note_build(failures: int, calls: int) -> None:
    """Tell `magicache run --warm-up` how many recorded calls a process has built, and how many it could not."""
    _tell_run(Event("trace", cause=WARM_UP, fields={"calls": calls, "failures": failures}))


def _private_log(root: str) -> EventLog:
    return EventLog(Folder(trust.check_private_folder(root), shared=False))
