"""This process's counts of events, which `magicache.stats()` gives."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Mapping
from typing import Any, get_args

from magicache.store.records import Event, EventKind

_COUNTER_OF_KIND = {kind: kind + ("es" if kind.endswith("miss") else "s") for kind in get_args(EventKind)}
_ZERO: dict[str, int | float] = {
    **dict.fromkeys([*_COUNTER_OF_KIND.values(), "remote_hits", "remote_errors"], 0),
    "compile_seconds": 0.0,
    "saved_seconds": 0.0,
}

_lock = threading.Lock()
_counters = dict(_ZERO)
_events_file = ""


def increments(event: Event) -> dict[str, int | float]:
    """What `event` adds to the counters. `miss:shape` counts by cause, and `hits@Llama` by model."""
    added: dict[str, int | float] = {_COUNTER_OF_KIND[event.kind]: 1}
    if event.kind == "miss":
        added["compile_seconds"] = event.seconds
    elif event.kind in ("hit", "graph_hit"):
        added["saved_seconds"] = event.seconds
        if event.tier == "remote":
            added["remote_hits"] = 1
    elif event.kind in ("error", "timeout") and event.tier == "remote":
        added["remote_errors"] = 1
    if event.kind in ("miss", "fallback") and event.cause:
        added[f"{event.kind}:{event.cause}"] = 1
    return added | {f"{name}@{event.tag}": amount for name, amount in added.items()}


def by_model(counters: Mapping[str, int | float]) -> dict[str, dict[str, Any]]:
    """Each model's counts, with its misses by cause."""
    models: dict[str, dict[str, Any]] = {}
    for full_name, amount in counters.items():
        name, has_tag, tag = full_name.partition("@")
        if has_tag and not name.startswith("fallback:"):
            counts = models.setdefault(tag, {**_ZERO, "misses_by_cause": {}})
            (counts["misses_by_cause"] if ":" in name else counts)[name.removeprefix("miss:")] = amount
    return models


def count(event: Event) -> None:
    with _lock:
        for name, amount in increments(event).items():
            _counters[name] = _counters.get(name, 0) + amount
    if _events_file:
        flags = os.O_WRONLY | os.O_APPEND  # not O_CREAT: the reader may have ended before this process
        with contextlib.suppress(OSError), open(os.open(_events_file, flags), "wb", buffering=0) as file:
            file.write(json.dumps(vars(event)).encode() + b"\n")


def copy_events_to(path: str) -> None:
    """Append each later event to an existing file, at once, so that a process that is killed counts too."""
    global _events_file
    _events_file = path


def stats(*, per_model: bool = False) -> dict[str, Any]:
    """This process's counts of hits, misses and faults, and the seconds of compiling spent and saved.

    With `per_model`, such counts for each model's tag, and its `misses_by_cause`.
    """
    with _lock:
        return by_model(_counters) if per_model else {name: _counters[name] for name in _ZERO}


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()  # another thread may have held it at the fork
    _counters.clear()
    _counters.update(_ZERO)


os.register_at_fork(after_in_child=_start_afresh)
