"""Hold a process's counts of calls, and decide when they go to the store and the remote."""

from __future__ import annotations

import os
import threading
import time

from magicache.runtime.calls.describing import family_of
from magicache.store import Store
from magicache.store.calls import MAX_SIGNATURES, Calls, OwnRecord, added_up, within_limits
from magicache.store.remote.exit_hook import ExitHook

_SHARE_OF_TIME = 0.003  # that writing new signatures may take
_SECONDS_BETWEEN_WRITES, _SECONDS_BETWEEN_UPLOADS = 10.0, 300.0


def call_log(store: Store, tag: str) -> CallLog:
    """Return this process's log for a tag. A forked child gets its own, so as not to count its parent's calls again."""
    place = (store, tag, os.getpid())
    return _logs.get(place) or _logs.setdefault(place, CallLog(store, tag))


class CallLog:
    """Holds the calls of all entry points with one tag until they are written to the store."""

    def __init__(self, store: Store, tag: str) -> None:
        self._store, self._own, self._lock = store, OwnRecord(store.local, tag), threading.RLock()
        self._pending: dict[str, Calls] = {}
        self._known = self._store.recorded_signatures(self._own)
        self._has_news = False
        self._written = self._uploaded = time.monotonic()
        self._next_news = 0.0  # the time from which a new signature may be written
        self._exit_hook = ExitHook(self._write_at_exit)

    def add(self, signature: str, times: int, is_needed: bool) -> None:
        self._exit_hook.arm()
        with self._lock:
            known = self._pending.get(signature) or Calls(signature, family_of(signature), 0, 0.0, False)
            needed = known.needed or is_needed
            self._pending[signature] = Calls(signature, known.family, known.times + times, time.time(), needed)
            if signature not in self._known and (is_needed or len(self._known) < MAX_SIGNATURES):
                self._has_news = True
                self._next_news = 0.0 if is_needed else self._next_news
            if len(self._pending) > 2 * MAX_SIGNATURES:
                self._pending = {each.signature: each for each in within_limits(added_up(self._pending.values()))}

    def write_if_due(self) -> None:
        """Write new signatures soon, since the process may be killed, and new counts now and then."""
        now = time.monotonic()
        if (self._has_news and now >= self._next_news) or now - self._written > _SECONDS_BETWEEN_WRITES:
            self.write(self._has_news or now - self._uploaded > _SECONDS_BETWEEN_UPLOADS)

    def write(self, uploads: bool) -> None:
        with self._lock:
            began, pending, self._pending = time.monotonic(), self._pending, {}
            if pending:
                record = self._store.add_calls(self._own, list(pending.values()), uploads)
                self._known = {row[0] for row in record.details.calls}
            self._has_news, self._written = False, time.monotonic()
            self._uploaded = self._written if uploads else self._uploaded
            pause = min((self._written - began) / _SHARE_OF_TIME, _SECONDS_BETWEEN_WRITES)
            self._next_news = self._written + pause

    def _write_at_exit(self) -> None:
        self.write(uploads=self._store.has_open_remote)  # Python starts no thread while it exits
        self._store.flush()


_logs: dict[tuple[Store, str, int], CallLog] = {}
