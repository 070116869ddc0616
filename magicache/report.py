"""What this process tells its user: the log, and the counters behind `magicache.stats()`."""

import contextlib
import json
import logging
import os
import sys
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from magicache.store.records import Event

log = logging.getLogger("magicache")

_COUNTER_OF_KIND = {
    "hit": "hits",
    "miss": "misses",
    "graph_hit": "graph_hits",
    "graph_miss": "graph_misses",
    "fallback": "fallbacks",
    "error": "errors",
    "timeout": "timeouts",
}
_ZERO: dict[str, int | float] = {
    **dict.fromkeys([*_COUNTER_OF_KIND.values(), "remote_hits", "remote_errors"], 0),
    "compile_seconds": 0.0,
    "saved_seconds": 0.0,
}

_lock = threading.Lock()
_counters = dict(_ZERO)
_warned: set[str] = set()
_events_file = ""


def warn_once(message: str, *, topic: str | None = None) -> None:
    """Log a warning, unless this process has already given it, or another on the same `topic`."""
    with _lock:
        if (topic or message) in _warned:
            return
        _warned.add(topic or message)
    log.warning("%s", message)


def increments(event: "Event") -> dict[str, int | float]:
    """What `event` adds to the counters."""
    added: dict[str, int | float] = {_COUNTER_OF_KIND[event.kind]: 1}
    if event.kind == "miss":
        added["compile_seconds"] = event.seconds
    elif event.kind in ("hit", "graph_hit"):
        added["saved_seconds"] = event.seconds
        if event.tier == "remote":
            added["remote_hits"] = 1
    elif event.kind in ("error", "timeout") and event.tier == "remote":
        added["remote_errors"] = 1
    return added


def count(event: "Event") -> None:
    with _lock:
        for name, amount in increments(event).items():
            _counters[name] += amount
    if _events_file:
        flags = os.O_WRONLY | os.O_APPEND  # not O_CREAT: the reader may have ended before this process
        with contextlib.suppress(OSError), open(os.open(_events_file, flags), "wb", buffering=0) as file:
            file.write(json.dumps(vars(event)).encode() + b"\n")


def copy_events_to(path: str) -> None:
    """Append each later event to an existing file, at once, so that a process that is killed counts too."""
    global _events_file
    _events_file = path


def stats() -> dict[str, int | float]:
    """This process's counts of hits, misses and faults, and the seconds of compiling spent and saved."""
    with _lock:
        return dict(_counters)


class _Stderr(logging.Handler):
    """Prints only while the application has no handler of its own, so that no line appears twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) > 1 or (log.propagate and logging.root.handlers):
            return
        try:
            sys.stderr.write(f"magicache: {record.levelname.lower()}: {record.getMessage()}\n")
        except Exception:
            self.handleError(record)


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()  # another thread may have held it at the fork
    _counters.update(_ZERO)


log.addHandler(_Stderr())
os.register_at_fork(after_in_child=_start_afresh)
