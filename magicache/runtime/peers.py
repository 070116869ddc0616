"""Keep a rank that is ready from timing out in a collective while another still compiles.

Note [A cold rank]
A collective takes its timeout when it starts, and a warm rank may start one before a cold rank has even missed. So a
rank that is ready with a frame raises its timeouts at once, unless it is the last. It never waits for the others:

    rank 0 loads `forward`, raises its timeouts, and enters an all-reduce
    rank 1 compiles `forward`, and joins    # all are ready and none compiles, so rank 0 has its own timeouts again

Ranks need not run the same frames. Then the timeouts come back once the usual one has passed and no rank compiles.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch

from magicache.config import Settings
from magicache.errors import log
from magicache.state import distributed

SLOWER = 4  # how many times as long another rank may take to compile
_FIRST_POLL, _LONGEST_POLL = 0.005, 1.0
_COMPILING = "compiling"

_lock = threading.Lock()
_ending = threading.Event()
_times_ready: collections.Counter[str] = collections.Counter()  # by frame
_awaited: dict[str, float] = {}  # counters of ranks that are ready -> when a rank that never came would have timed out
_raised: dict[Any, tuple[timedelta, timedelta]] = {}  # backend -> its usual timeout, and ours


def usual_timeout() -> float:
    """Return the seconds after which the first of this rank's groups gives up on a collective, ignoring our raise."""
    limits = (_usual(backend, limit) for backend, limit in distributed.timeouts().items())
    return min((limit.total_seconds() for limit in limits), default=math.inf)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Let the other ranks see that this one is compiling, for the time of the block."""
    is_counted = _has_peers() and _add(_COMPILING, 1) is not None
    try:
        yield
    finally:
        if is_counted:
            _add(_COMPILING, -1)


def note_ready(frame: str, settings: Settings, compile_seconds: float) -> None:
    """Note that this rank has loaded or compiled a variant of the frame. Raise its timeouts unless it is the last."""
    if not _has_peers():
        return
    _times_ready[frame] += 1
    counter = f"ready/{frame}/{_times_ready[frame]}"
    if (ready := _add(counter, 1)) is None or ready >= torch.distributed.get_world_size():
        return
    more = timedelta(seconds=math.ceil(max(settings.lock_timeout, SLOWER * compile_seconds)))
    with _lock:
        is_watched = bool(_awaited)
        _awaited[counter] = time.monotonic() + usual_timeout()
        for backend, limit in distributed.timeouts().items():
            usual = _usual(backend, limit)
            _raised[backend] = (usual, max(limit, usual + more))
            distributed.set_timeout(backend, _raised[backend][1])
    if not is_watched:
        threading.Thread(target=_watch, args=(torch.distributed.get_world_size(),), daemon=True).start()


def _has_peers() -> bool:
    return not _ending.is_set() and bool(distributed.timeouts()) and torch.distributed.get_world_size() > 1


def _usual(backend: object, limit: timedelta) -> timedelta:
    """Return a backend's timeout without our raise. If the program has set another since, that one counts."""
    usual, ours = _raised.get(backend, (limit, limit))
    return usual if limit == ours else limit


def _add(counter: str, amount: int) -> int | None:
    try:
        return distributed.add_to_counter(counter, amount)
    except (RuntimeError, ValueError):
        log.debug("the other ranks cannot be reached", exc_info=True)
        return None


def _watch(ranks: int) -> None:
    """Wait until no rank is awaited any more, and then restore the usual timeouts."""
    pause = _FIRST_POLL
    while not _ending.wait(pause):
        pause = min(2 * pause, _LONGEST_POLL)
        with _lock:
            if _ending.is_set():
                return
            while _awaited and _is_over(counter := next(iter(_awaited)), ranks):
                del _awaited[counter]
            if not _awaited:
                for backend, limit in distributed.timeouts().items():
                    distributed.set_timeout(backend, _usual(backend, limit))
                _raised.clear()
                return


def _is_over(counter: str, ranks: int) -> bool:
    ready = _add(counter, 0)
    return ready is None or ready >= ranks or (time.monotonic() > _awaited[counter] and not _add(_COMPILING, 0))


@atexit.register
def _end() -> None:
    """Stop the watcher, since Python aborts if it ends while that thread is inside torch."""
    _ending.set()
    with _lock:
        _raised.clear()


def _in_child() -> None:
    """Keep a rank's child, such as a data loader's worker, from using the connection that it shares with the rank."""
    global _lock, _ending
    _lock, _ending = threading.Lock(), threading.Event()
    if distributed.has_ranks():
        _ending.set()


os.register_at_fork(after_in_child=_in_child)
