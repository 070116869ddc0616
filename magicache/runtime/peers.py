"""Keep a rank that is ready from timing out in a collective while another still compiles.

Note [A cold rank]
A collective takes its timeout when it starts, and a warm rank may start one before a cold rank has even missed. So a
rank that is ready with a frame raises its timeouts at once, and a thread finds out when to restore them:

    rank 0 loads `forward`, raises its timeouts, and enters an all-reduce
    rank 1 compiles `forward`, and joins    # all are ready, so both have their own timeouts again

Only that thread talks to the store, so a call never waits for it. Ranks need not run the same frames. Then the timeouts
come back once the usual one has passed and no rank compiles, and at the latest when the raised one has passed.

torchrun keeps the store over a restart, with the counts of ranks that have died. So a rank never adds to one counter
twice, and a full counter is believed only once every rank has confirmed it, which a dead one cannot do.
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

import torch.distributed as dist

from magicache.config import Settings
from magicache.runtime.counters import Counters
from magicache.torch_compat import distributed

SLOWER = 4  # how many times as long another rank may take to compile
_FIRST_POLL, _LONGEST_POLL = 0.005, 1.0
_EXIT_SECONDS = 1.0  # that an ending process waits for a store that does not answer
_COMPILING = "compiling"


class _Wait:
    """The wait until all ranks are ready with one frame."""

    def __init__(self, frame: str, usual_seconds: float, more_seconds: float) -> None:
        self.frame = frame
        self.usual_end = time.monotonic() + usual_seconds  # when a rank that never came would have timed out
        self.last_end = self.usual_end + more_seconds
        self.counter = ""  # of the ranks that are ready, once this one is among them
        self.has_confirmed = False


class _Peers:
    """What this rank knows of the others, for the life of one default group."""

    def __init__(self, store: Any) -> None:
        self.store, self.rank, self.ranks = store, dist.get_rank(), dist.get_world_size()
        self.lock = threading.Lock()  # never held during a request to the store
        self.raised: dict[Any, tuple[timedelta, timedelta]] = {}  # backend or store -> its usual timeout, and ours
        self.waits: collections.deque[_Wait] = collections.deque()
        self.compiles: collections.deque[int] = collections.deque()  # 1 for each start and -1 for each end, to be told
        self.thread: threading.Thread | None = None
        self.has_news, self.is_ending = threading.Event(), False
        self.counters = Counters(store, self.ranks)

    def usual(self, owner: object, limit: timedelta) -> timedelta:
        """Return a timeout without our raise. If the program has set another since, that one counts."""
        usual, ours = self.raised.get(owner, (limit, limit))
        return usual if limit == ours else limit

    def note_compile(self, change: int) -> None:
        with self.lock:
            self.compiles.append(change)
            self._wake()

    def note_ready(self, wait: _Wait, more: timedelta) -> None:
        with self.lock:
            for owner, limit in self._timeouts().items():
                usual = self.usual(owner, limit)
                self.raised[owner] = (usual, max(limit, usual + more))
                distributed.set_timeout(owner, self.raised[owner][1])
            self.waits.append(wait)
            self._wake()

    def end(self) -> None:
        """Stop the thread, since Python aborts if it ends while that is inside torch."""
        self.is_ending = True
        self.has_news.set()
        if thread := self.thread:
            thread.join(_EXIT_SECONDS)

    def _timeouts(self) -> dict[Any, timedelta]:
        """Return the timeouts to raise. NCCL waits under the store's at a group's first collective."""
        of_store = {self.store: self.store.timeout} if self.store.timeout else {}  # zero stands for none
        return distributed.timeouts() | of_store

    def _wake(self) -> None:
        self.has_news.set()
        if self.thread is None:
            self.thread = threading.Thread(target=self._watch, name="magicache-peers", daemon=True)
            self.thread.start()

    def _watch(self) -> None:
        """Tell the other ranks what there is to tell, and restore the timeouts once no wait is left."""
        pause = _FIRST_POLL
        while not self.is_ending:
            self.has_news.clear()
            while self.compiles:
                self.counters.add(_COMPILING, self.compiles.popleft())
            for wait in [wait for wait in self.waits.copy() if not wait.counter]:
                self._join(wait)
            while self.waits and self.waits[0].counter and self._is_over(self.waits[0]):
                self.waits.popleft()
                pause = _FIRST_POLL
            with self.lock:
                if not (self.waits or self.compiles):
                    self._restore()
                    self.thread = None
                    return
            self.has_news.wait(pause)
            pause = min(2 * pause, _LONGEST_POLL)

    def _join(self, wait: _Wait) -> None:
        times = self.counters.add(f"times/{wait.frame}/{self.rank}", 1)
        wait.counter = f"{wait.frame}/{times}"
        self.counters.add(f"ready/{wait.counter}", 1)

    def _is_over(self, wait: _Wait) -> bool:
        add, now = self.counters.add, time.monotonic()
        if not wait.has_confirmed and add(f"ready/{wait.counter}", 0) == self.ranks:
            wait.has_confirmed = True
            add(f"confirmed/{wait.counter}", 1)
        if wait.has_confirmed and add(f"confirmed/{wait.counter}", 0) == self.ranks:
            return True
        return now > wait.last_end or (now > wait.usual_end and not add(_COMPILING, 0))

    def _restore(self) -> None:
        with contextlib.suppress(RuntimeError, ValueError):  # the program may be destroying its groups
            for owner, limit in self._timeouts().items() if self.raised else ():
                distributed.set_timeout(owner, self.usual(owner, limit))
        self.raised.clear()


_peers: _Peers | None = None
_is_child = False


def _current() -> _Peers | None:
    """Return the peers in the present job, or None if there is none whose collectives can time out."""
    global _peers
    if _is_child or not distributed.timeouts() or dist.get_world_size() == 1:
        return None
    if _peers is None or _peers.store is not distributed.default_store():
        _end()
        _peers = _Peers(distributed.default_store())
    return _peers


def usual_timeout() -> float:
    """Return the seconds after which the first of this rank's groups gives up on a collective, ignoring our raise."""
    peers, limits = _current(), distributed.timeouts()
    usual = (peers.usual(backend, limit) if peers else limit for backend, limit in limits.items())
    return min((limit.total_seconds() for limit in usual), default=math.inf)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Let the other ranks see that this one is compiling, for the time of the block."""
    if peers := _current():
        peers.note_compile(1)
    try:
        yield
    finally:
        if peers:
            peers.note_compile(-1)


def note_ready(frame: str, settings: Settings, compile_seconds: float) -> None:
    """Note that this rank has loaded or compiled a variant of the frame, and raise its timeouts."""
    if peers := _current():
        more = math.ceil(max(settings.lock_timeout, SLOWER * compile_seconds))
        peers.note_ready(_Wait(frame, usual_timeout(), more), timedelta(seconds=more))


def are_timeouts_raised() -> bool:
    """Say whether this rank still allows for another that compiles."""
    return _peers is not None and bool(_peers.raised)


@atexit.register
def _end() -> None:
    global _peers
    if _peers is not None:
        _peers.end()
        _peers.counters.close()
        _peers = None


def _in_child() -> None:
    """Keep a rank's child, such as a data loader's worker, from using the connection that it shares with the rank."""
    global _is_child, _inherited, _peers
    _is_child = dist.is_available() and dist.is_initialized()
    _inherited, _peers = _peers, None  # freeing the store here could close what the parent uses


_inherited: _Peers | None = None
os.register_at_fork(after_in_child=_in_child)
