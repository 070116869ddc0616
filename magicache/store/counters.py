"""Add events up to counts, for `magicache.stats()` and for every report of the command line."""

import os
import threading
from collections.abc import Iterable
from typing import Any, Literal, TypedDict, overload

from magicache.store.records import Event


class Stats(TypedDict):
    """The counts of events. docs/usage.md says what each one means."""

    hits: int
    misses: int
    graph_hits: int
    graph_misses: int
    uncompiled_calls: int
    fallbacks: int
    errors: int
    timeouts: int
    remote_hits: int
    remote_errors: int
    compile_seconds: float
    saved_seconds: float


class ModelStats(Stats):
    misses_by_cause: dict[str, int]


ByModel = dict[str, ModelStats]  # by tag

_ZERO = {name: 0.0 if name.endswith("_seconds") else 0 for name in Stats.__annotations__}
_lock = threading.Lock()
_of_this_process: ByModel = {}


def add(models: ByModel, event: Event) -> None:
    """Add the event to the counts of its model."""
    if event.kind == "trace":  # which only tells how long that took
        return
    counts: Any = total([models[event.tag]] if event.tag in models else [])
    if event.kind == "uncompiled":
        counts["uncompiled_calls"] += event.fields["calls"]
    else:
        counts[event.kind + ("es" if event.kind.endswith("miss") else "s")] += 1
    if event.kind == "miss":
        counts["compile_seconds"] += event.seconds
        causes, cause = counts["misses_by_cause"], event.cause or "other"
        causes[cause] = causes.get(cause, 0) + 1
    elif event.kind in ("hit", "graph_hit"):
        # A start that traces is no quicker than torch's would be with its own cache.
        counts["saved_seconds"] += event.seconds if event.kind == "hit" else 0.0
        counts["remote_hits"] += event.tier == "remote"
    elif event.kind in ("error", "timeout"):
        counts["remote_errors"] += event.tier == "remote"
    models[event.tag] = counts


def total(parts: Iterable[Any]) -> ModelStats:
    """Add up several ModelStats."""
    counts: Any = {**_ZERO, "misses_by_cause": {}}
    for part in parts:
        for name in _ZERO:
            counts[name] += part.get(name, 0)  # the log of an earlier release lacks some
        for cause, number in part["misses_by_cause"].items():
            counts["misses_by_cause"][cause] = counts["misses_by_cause"].get(cause, 0) + number
    return counts


def combined(*parts: ByModel) -> ByModel:
    """Add up several sets of counts, model by model."""
    tags = dict.fromkeys(tag for part in parts for tag in part)
    return {tag: total(part[tag] for part in parts if tag in part) for tag in tags}


def count(event: Event) -> None:
    """Add the event to this process's counts."""
    with _lock:
        add(_of_this_process, event)


@overload
def stats(*, per_model: Literal[False] = False) -> Stats: ...
@overload
def stats(*, per_model: Literal[True]) -> dict[str, ModelStats]: ...
def stats(*, per_model: bool = False) -> Any:
    """Return this process's counts of hits, misses and faults, and the seconds of compiling spent and saved.

    With `per_model`, return such counts for each model's tag, together with its `misses_by_cause`.
    """
    with _lock:
        if per_model:
            return combined(_of_this_process)
        return {name: number for name, number in total(_of_this_process.values()).items() if name in _ZERO}


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.Lock()  # another thread may have held it at the fork
    _of_this_process.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
