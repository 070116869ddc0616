"""Keep the log of events that `magicache stats`, `explain`, `run` and `compare` read. No result depends on it.

Note [The event log]
Each event is a small file, written at once, so that a process that is killed counts too and no writer waits for
another, on NFS either. Now and then a writer merges the files into one summary, and deletes them:

    events/18f2...9c    [1798301738.1, {"kind": "miss", "tag": "Net", ...}]
    events/summary      {"counts": {"Net": {"hits": 41, ...}}, "events": [the latest], "merged": ["18f2...9c"]}

The summary names the files that went into it. So an event counts once even if its file is still there, because the
merge has not finished or was killed.
"""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from contextlib import suppress
from math import inf
from typing import NamedTuple

from magicache.errors import Damaged
from magicache.store import counters, runs
from magicache.store.folder import Folder
from magicache.store.records import Event

TimedEvents = list[tuple[float, Event]]

_KEPT_OF_EACH_KIND = 500  # so that many hits do not push out the miss to explain
_EVENTS_PER_MERGE = 256  # on average
_MAX_MESSAGE_LENGTH = 4000
_SUMMARY = "events/summary"
_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError)


class Summary(NamedTuple):
    """All that a log knows."""

    counts: counters.ByModel
    events: TimedEvents  # the latest, with the oldest first
    runs: dict[str, runs.Run]  # by process
    hits: dict[str, int]  # by the public id of the variant


class EventLog:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def append(self, event: Event) -> None:
        """Write the event as a file of its own, and now and then merge the files."""
        row = [time.time(), vars(event) | {"message": event.message[:_MAX_MESSAGE_LENGTH]}]
        name = f"events/{time.time_ns():016x}{os.urandom(8).hex()}"
        self.folder.put(name, json.dumps(row).encode(), sync=False)
        if int.from_bytes(os.urandom(4)) % _EVENTS_PER_MERGE == 0:  # `random` would disturb the user's seed
            with suppress(OSError):  # the files stay for the next merge
                self.merge(wait=False)

    def read(self) -> Summary:
        """Add up the summary and the events that have come since."""
        while True:
            summary = self._read_file(_SUMMARY)
            found = self._combine(summary, self._event_files())
            if self._read_file(_SUMMARY) == summary:  # else a merge has taken files away meanwhile
                return found

    def merge(self, *, wait: bool = True, zero: bool = False) -> None:
        """Move the events into the summary. With `zero`, start the counts anew."""
        if os.path.isdir(self.folder.path("events")):
            with self.folder.locked("events/lock", inf if wait else 0) as is_held:
                if is_held:
                    self._merge(zero)

    def _merge(self, zero: bool) -> None:
        names = self._event_files()
        counts, events, all_runs, hits = self._combine(self._read_file(_SUMMARY), names)
        remaining = Counter(event.kind for _, event in events)
        latest = []
        for when, event in events:
            remaining[event.kind] -= 1
            if remaining[event.kind] < _KEPT_OF_EACH_KIND:
                latest.append([when, vars(event)])
        summary = {"counts": {} if zero else counts, "events": latest, "merged": names}
        summary["runs"], summary["hits"] = runs.latest(all_runs, hits)
        self.folder.put(_SUMMARY, json.dumps(summary).encode(), sync=False)
        for name in names:
            self.folder.delete(name)

    def clear(self) -> None:
        for name in (*self._event_files(), _SUMMARY):
            self.folder.delete(name)

    def _event_files(self) -> list[str]:
        return [f"events/{name}" for name in sorted(self.folder.list("events", 32))]

    def _read_file(self, name: str) -> bytes:
        with suppress(OSError, Damaged):
            return self.folder.get(name) or b""
        return b""

    def _combine(self, stored_summary: bytes, names: list[str]) -> Summary:
        """Add the events of these files to those of the summary, unless the summary has them already."""
        try:
            stored = json.loads(stored_summary)
            events = [(float(when), Event(**fields)) for when, fields in stored["events"]]
            by_process, hits = dict(stored.get("runs", {})), dict(stored.get("hits", {}))
            summary, merged = (
                Summary(counters.combined(stored["counts"]), events, by_process, hits),
                {*stored["merged"]},
            )
        except _UNREADABLE:
            summary, merged = Summary({}, [], {}, {}), set()
        for name in names:
            if name not in merged:
                with suppress(*_UNREADABLE):
                    when, fields = json.loads(self._read_file(name))
                    counters.add(summary.counts, event := Event(**fields))
                    runs.add(summary.runs, summary.hits, float(when), event)
                    summary.events.append((float(when), event))
        summary.events.sort(key=lambda row: row[0])
        return summary
