"""Let only one machine compile a key, by a lock in the remote that expires.

A lease is one line: `TOKEN BEAT SECONDS HOLDER`. Its holder raises BEAT four times in SECONDS. A waiter
takes over one that it has seen stay unchanged for nearly that long, so no two clocks have to agree.
"""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

from magicache.errors import Damaged, log
from magicache.store.folder import retried
from magicache.store.locks import WARN_AFTER
from magicache.store.remote.backend import Progress, RemoteBackend, Throttled
from magicache.store.remote.link import Link
from magicache.store.remote.threads import in_thread

# The share of the lease time after which an unchanged lease is taken over. The rest is for the polls before and after.
_EXPIRY_SHARE = 0.8
_LONGEST_POLL = 0.25
# GCS takes one write a second to a name, so it throttles the losers of a race, and all who come just after a release.
_LONGEST_THROTTLING = 3.0


class Lease:
    """One process's lease on a key."""

    def __init__(self, link: Link, key: str, seconds: float, holder: object) -> None:
        self._link = link
        self._name = f"leases/{key}"
        self._seconds = seconds
        self._token = os.urandom(16).hex()
        self._beat = 0
        self._claim: Future[bool] | None = None
        self._has_rival = False
        self._throttled_since: float | None = None  # reset whenever someone else holds the lease
        self._holders = {holder}  # the compiles of this process that need it
        self._may_be_in_remote = False  # the remote may have our line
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
        logged: tuple[str, int] | None = None
        pause = 0.01
        while True:
            seconds, holder = _parse_lease(seen, self._seconds)
            expired = seen if time.monotonic() - seen_at > _EXPIRY_SHARE * seconds else None
            poll = partial(self._poll, expired)
            [(taken, current)] = self._link.call(poll, writes=True, charged=logged is None)
            if taken:
                if expired:
                    log.info("%s: %s stopped renewing its lease; taking over", tag, holder)
                in_thread(self._keep_renewing)
                return True
            now = time.monotonic()
            has_changed_hands = seen and (current or b"")[:32] != seen[:32]
            if has_changed_hands and not self._claim and can_stop():
                return False
            if current != seen:
                seen, seen_at = current, now
            _, holder = _parse_lease(current, self._seconds)
            level = logging.WARNING if now - began > WARN_AFTER else logging.INFO
            if current is not None and (holder, level) != logged:
                logged = (holder, level)
                log.log(level, "%s: waiting for %s, which is compiling it", tag, holder)
            if now - began >= timeout:
                raise TimeoutError
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_POLL, self._seconds / 20)

    def _poll(self, expired: bytes | None, backend: RemoteBackend, progress: Progress) -> tuple[bool, bytes | None]:
        """Claim the lease if it is free or `expired`. Returns whether it is ours, and the line that the remote has.

        Some object stores keep the losers of a race waiting for seconds. That is no outage, so once
        a rival shows, the claim is left to run and later attempts collect its answer.
        """
        current = self._read(backend, progress)
        if current not in (None, expired):
            self._throttled_since = None
        elif not self._claim:
            self._claim = in_thread(self._try_to_claim, backend, current)
            self._has_rival = False
        interval = 0.02
        while self._claim:
            if wait([self._claim], interval).done:
                claim, self._claim = self._claim, None
                return claim.result(), None
            current = self._read(backend, progress)
            self._has_rival |= current not in (None, expired)
            if self._has_rival:
                break
            interval *= 2
        return current == self._line(0), current

    def _try_to_claim(self, backend: RemoteBackend, current: bytes | None) -> bool:
        with self._swap_lock:
            if self._ended.is_set():  # the caller was interrupted, and has left
                return False
            self._may_be_in_remote = True  # a swap that raises may have landed
            try:
                self._may_be_in_remote = backend.swap(self._name, current, self._line(0), self._seconds)
            except Throttled:
                if not self._can_wait_out_throttling():
                    raise
                return False
            return self._may_be_in_remote

    def _can_wait_out_throttling(self) -> bool:
        """Say whether to claim again. A server that throttles every claim is waited for only once in a process."""
        self._throttled_since = self._throttled_since or time.monotonic()
        if time.monotonic() - self._throttled_since > _LONGEST_THROTTLING:
            self._link.throttles_all_claims = True
        return not self._link.throttles_all_claims

    def _read(self, backend: RemoteBackend, progress: Progress) -> bytes | None:
        try:
            return backend.get(self._name, progress)
        except Damaged:
            backend.delete(self._name)
            return None

    def _keep_renewing(self) -> None:
        while not self._ended.wait(self._seconds / 4) and self._holders:
            self._link.write_now(self._renew_once)

    def _renew_once(self, backend: RemoteBackend, progress: Progress) -> None:
        with self._swap_lock, suppress(Throttled):  # the next beat comes long before the lease expires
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
        self._link.write_later(partial(retried, self._release, holder), otherwise=partial(self._remove_holder, holder))

    def _remove_holder(self, holder: object) -> bool:
        """Remove the holder, and say whether none is left."""
        with self._count_lock:
            self._holders.discard(holder)
            return not self._holders

    def _release(self, holder: object, backend: RemoteBackend, progress: Progress) -> None:
        if self._remove_holder(holder):
            with self._swap_lock:
                self._ended.set()
                if self._may_be_in_remote:
                    backend.swap(self._name, self._line(self._beat), None, self._seconds)
                    self._may_be_in_remote = False


def _parse_lease(line: bytes | None, default_seconds: float) -> tuple[float, str]:
    """Return a lease's duration and holder. Leases are not signed, so odd values are replaced by defaults."""
    try:
        _, _, seconds, holder = (line or b"")[:200].decode("ascii", "replace").split(" ", 3)
        if 0 < float(seconds) <= 3600 and holder.isprintable():
            return float(seconds), holder
    except ValueError:
        pass
    return default_seconds, "an unknown process"
