"""One compile across machines.

A lease is one line: `TOKEN BEAT SECONDS HOLDER`. Its holder raises BEAT four times in SECONDS. A waiter
takes over one that it has seen stay unchanged for nearly that long, so no two clocks have to agree.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from magicache.errors import Damaged, log
from magicache.store.folder import retried
from magicache.store.locks import WARN_AFTER
from magicache.store.remote.backend import Progress, RemoteBackend
from magicache.store.remote.link import Link
from magicache.store.remote.threads import in_thread

# The share of the lease time after which an unchanged lease is taken over. The rest is for the polls before and after.
_EXPIRY_SHARE = 0.8
_LONGEST_POLL = 0.25


class Lease:
    def __init__(self, link: Link, key: str, seconds: float, holder: object) -> None:
        self._link = link
        self._name = f"leases/{key}"
        self._seconds = seconds
        self._token = os.urandom(16).hex()
        self._beat = 0
        self._claim: Future[bool] | None = None
        self._contested = False
        self._holders = {holder}  # the compiles of this process that need it
        self._is_claimed = False  # the remote may have our line
        self._count_lock = threading.Lock()
        self._swap_lock = threading.Lock()  # keeps the claim, a renewal and the release apart
        self._ended = threading.Event()

    def _line(self, beat: int) -> bytes:
        return f"{self._token} {beat} {self._seconds:g} pid {os.getpid()} on {socket.gethostname()}".encode()

    def acquire(self, tag: str, timeout: float, can_stop: Callable[[], bool]) -> bool:
        """Take the lease, or return False if it changes hands and `can_stop` says so.

        Raises TimeoutError or Unavailable.
        """
        began = seen_at = time.monotonic()
        seen: bytes | None = None
        logged: tuple[str, bool] | None = None
        pause = 0.01
        while True:
            seconds, holder = _parse(seen, self._seconds)
            expired = seen if time.monotonic() - seen_at > _EXPIRY_SHARE * seconds else None
            [(taken, current)] = self._link.call(partial(self._attempt, expired), writes=True, charged=logged is None)
            if taken:
                if expired:
                    log.info("%s: %s stopped renewing its lease; taking over", tag, holder)
                in_thread(self._renew)
                return True
            now = time.monotonic()
            if seen and (current or b"")[:32] != seen[:32] and not self._claim and can_stop():
                return False
            if current != seen:
                seen, seen_at = current, now
            state = (_parse(current, self._seconds)[1], now - began > WARN_AFTER)
            if current is not None and state != logged:
                logged = state
                (log.warning if state[1] else log.info)("%s: waiting for %s, which is compiling it", tag, state[0])
            if now - began >= timeout:
                raise TimeoutError
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_POLL, self._seconds / 20)

    def _attempt(self, expired: bytes | None, backend: RemoteBackend, progress: Progress) -> tuple[bool, bytes | None]:
        """Claim the lease if it is free or `expired`. Returns whether it is ours, and what it reads otherwise.

        Some object stores keep the losers of a race waiting for seconds. That is no outage, so once
        a rival shows, the claim is left to run and later attempts collect its answer.
        """
        current = self._read(backend, progress)
        if not self._claim and current in (None, expired):
            self._claim = in_thread(self._take, backend, current)
            self._contested = False
        interval = 0.02
        while self._claim:
            if wait([self._claim], interval).done:
                claim, self._claim = self._claim, None
                return claim.result(), None
            current = self._read(backend, progress)
            self._contested |= current not in (None, expired)
            if self._contested:
                break
            interval *= 2
        return current == self._line(0), current

    def _take(self, backend: RemoteBackend, current: bytes | None) -> bool:
        with self._swap_lock:
            if self._ended.is_set():  # the caller was interrupted, and has left
                return False
            self._is_claimed = True  # a swap that raises may have landed
            self._is_claimed = backend.swap(self._name, current, self._line(0), self._seconds)
            return self._is_claimed

    def _read(self, backend: RemoteBackend, progress: Progress) -> bytes | None:
        try:
            return backend.get(self._name, progress)
        except Damaged:
            backend.delete(self._name)
            return None

    def _renew(self) -> None:
        while not self._ended.wait(self._seconds / 4) and self._holders:
            self._link.directly(self._beat_once)

    def _beat_once(self, backend: RemoteBackend, progress: Progress) -> None:
        with self._swap_lock:
            if self._ended.is_set():
                return
            if backend.swap(self._name, self._line(self._beat), self._line(self._beat + 1), self._seconds):
                self._beat += 1
            else:
                log.info("lost the lease %s; another process may compile the same", self._name)
                self._ended.set()

    def hold_again(self, holder: object) -> bool:
        """Keep the lease for another compile, unless it has ended. It may still be waiting for uploads."""
        with self._count_lock:
            if self._holders and not self._ended.is_set():
                self._holders.add(holder)
            return holder in self._holders

    def release(self, holder: object) -> None:
        """Give up this holder's hold, if it has one, once the uploads started so far have ended."""
        self._link.later(partial(retried, self._release, holder), otherwise=partial(self._drop, holder))

    def _drop(self, holder: object) -> bool:
        """Whether no holder is left."""
        with self._count_lock:
            self._holders.discard(holder)
            return not self._holders

    def _release(self, holder: object, backend: RemoteBackend, progress: Progress) -> None:
        if self._drop(holder):
            with self._swap_lock:
                self._ended.set()
                if self._is_claimed:
                    backend.swap(self._name, self._line(self._beat), None, self._seconds)
                    self._is_claimed = False


def _parse(line: bytes | None, default_seconds: float) -> tuple[float, str]:
    """A lease's time and holder. Leases are not signed, so neither is taken on trust."""
    try:
        _, _, seconds, holder = (line or b"")[:200].decode("ascii", "replace").split(" ", 3)
        if 0 < float(seconds) <= 3600 and holder.isprintable():
            return float(seconds), holder
    except ValueError:
        pass
    return default_seconds, "an unknown process"
