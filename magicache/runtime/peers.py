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
from magicache.torch_compat import distributed

SLOWER = 4  # how many times as long another rank may take to compile
_FIRST_POLL, _LONGEST_POLL = 0.005, 1.0
_COMPILING = "compiling"

_lock = threading.Lock()
_ending = threading.Event()
_times_ready: collections.Counter[str] = collections.Counter()  # by frame
_awaited: dict[str, float] = {}  # counters of ranks that are ready -> when a rank that never came would have timed out
_raised: dict[Any, tuple[timedelta, timedelta]] = {}  # backend -> its usual timeout, and ours


def usual_timeout() -> float:
    """The seconds after which the first of this rank's groups gives up on a collective, but for us."""
    limits = (_usual(backend, limit) for backend, limit in distributed.timeouts().items())
    return min((limit.total_seconds() for limit in limits), default=math.inf)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    is_counted = _has_peers() and _add(_COMPILING, 1) is not None
    try:
        yield
    finally:
        if is_counted:
            _add(_COMPILING, -1)


def is_ready(frame: str, settings: Settings, compile_seconds: float) -> None:
    """This rank has loaded or compiled a variant of the frame."""
    if not _has_peers():
        return
    _times_ready[frame] += 1
    counter = f"ready/{frame}/{_times_ready[frame]}"
    if (ready := _add(counter, 1)) is None or ready >= torch.distributed.get_world_size():
        return
    more = timedelta(seconds=math.ceil(max(settings.lock_timeout, SLOWER * compile_seconds)))
    with _lock:
        is_watched, _awaited[counter] = bool(_awaited), time.monotonic() + usual_timeout()
        for backend, limit in distributed.timeouts().items():
            usual = _usual(backend, limit)
            _raised[backend] = (usual, max(limit, usual + more))
            distributed.set_timeout(backend, _raised[backend][1])
    if not is_watched:
        threading.Thread(target=_watch, args=(torch.distributed.get_world_size(),), daemon=True).start()


def _has_peers() -> bool:
    return not _ending.is_set() and bool(distributed.timeouts()) and torch.distributed.get_world_size() > 1


def _usual(backend: object, limit: timedelta) -> timedelta:
    """The program may have set another since ours."""
    usual, ours = _raised.get(backend, (limit, limit))
    return usual if limit == ours else limit


def _add(counter: str, amount: int) -> int | None:
    try:
        return distributed.add_to_counter(counter, amount)
    except (RuntimeError, ValueError):
        log.debug("the other ranks cannot be reached", exc_info=True)
        return None


def _watch(ranks: int) -> None:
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
    """Python aborts if it ends while the watcher is inside torch."""
    _ending.set()
    with _lock:
        _raised.clear()


def _in_child() -> None:
    """A rank's child, such as a data loader's worker, shares its connection and must not use it."""
    global _lock, _ending
    _lock, _ending = threading.Lock(), threading.Event()
    if distributed.has_ranks():
        _ending.set()


os.register_at_fork(after_in_child=_in_child)
