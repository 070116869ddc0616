"""Limit the time that a remote can cost its callers.

Clients run in daemon threads, so no stalled socket, name lookup or mount holds the caller. The time
that callers spend on slow or failing calls comes out of one budget, MAGICACHE_REMOTE_TIMEOUT. When it
is spent, the remote is left alone until a probe in the background finds it healthy again.

A read that fails or is slow is sent a second time, and the first answer counts: object stores answer a few requests
in a hundred far more slowly than the rest. A read that fails twice ends the use of the remote as a spent budget does.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from magicache.config import Settings
from magicache.errors import log, raise_if_fatal
from magicache.store.journal import Journal
from magicache.store.records import Event, EventKind, Unavailable
from magicache.store.remote import redact
from magicache.store.remote.backend import Progress, RemoteBackend, ignore_progress
from magicache.store.remote.connect import connect
from magicache.store.remote.exit_hook import ExitHook
from magicache.store.remote.threads import Worker, in_thread

Request = Callable[[RemoteBackend, Progress], Any]
Start = Callable[[], Future[Any]]
Calls = list[Future[Any]]

# A call is healthy if it takes no more than this share of the budget, plus its bytes at this rate.
_HEALTHY_SHARE = 1 / 8
_BYTES_PER_SECOND = 10e6
_USABLE_SHARE = 0.8  # the rest of the budget covers importing the client
_FLUSH_SECONDS = 30.0
_LONGEST_PROBE_INTERVAL = 300.0


class Link:
    """The connection to a remote, with its time budget and its queue of background writes."""

    def __init__(self, settings: Settings, journal: Journal) -> None:
        self.name = redact.public_url(settings.remote)
        self._url = settings.remote
        self._journal = journal
        self._budget = settings.remote_timeout * _USABLE_SHARE
        self._healthy_seconds = settings.remote_timeout * _HEALTHY_SHARE
        self._probe_interval = settings.remote_timeout * 2
        self._seconds_spent = 0.0
        self._writer = Worker()
        self._writes: dict[Future[Any], int] = {}  # those that have not finished, with their bytes
        self._prober = Worker()
        self._lock = threading.Lock()
        self._fatal: BaseException | None = None
        self._closed = threading.Event()
        self.exit_hook = ExitHook(self.close)
        self.throttles_all_claims = False
        self.is_up = False
        try:
            self._backend = connect(settings)
            self.is_up = True
        except Exception as error:
            raise_if_fatal(error)
            self._report("error", f"cannot be used: {redact.describe(error, self._url)}")

    def call(self, *requests: Request, writes: bool = False, charged: bool = True) -> list[Any]:
        """Run `requests` side by side, and return their results. Raises Unavailable.

        A refusal of a call that `writes` leaves the remote open for reading. Slowness is not `charged`
        to the budget where the caller would be idle anyway.
        """
        self._raise_fatal()
        if self.is_up:
            sizes: list[int] = []
            starts = [partial(in_thread, request, self._backend, sizes.append) for request in requests]
            calls = self._run_within_budget(starts, sizes, tries=1 if writes else 2, charged=charged)
            if calls is not None:
                errors = [error for call in calls if (error := call.exception())]
                if not errors:
                    return [call.result() for call in calls]
                self._handle_failure(errors[0], writes=writes)
                self._raise_fatal()
        raise Unavailable(f"the remote {self.name} is not available")

    def write_later(self, request: Request, size: int = 0, otherwise: Callable[[], object] = lambda: None) -> None:
        """Run a request that writes `size` bytes in the background, after all that were given before it.

        If the remote is down when its turn comes, `otherwise` runs instead.
        """
        write = self._writer.submit(lambda: self.write_now(request) if self.is_up else otherwise())
        self._writes[write] = size
        write.add_done_callback(self._writes.pop)

    def write_now(self, request: Request) -> Any:
        """Run a write in this thread, which no caller may be waiting for. Returns None if it fails."""
        try:
            return request(self._backend, ignore_progress) if self.is_up else None
        except Exception as error:
            self._handle_failure(error, writes=True)
            return None

    def flush(self) -> None:
        """Wait for the background writes, for as long as the remote answers."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        for write, size in self._writes.copy().items():
            # A late write may only be backing off, as the remote told it to. A read shows whether the remote is down.
            while self.is_up and not wait([write], self._healthy_seconds + size / _BYTES_PER_SECOND).done:
                if time.monotonic() > deadline:
                    self._give_up("timeout", f"has not taken all uploads in {_FLUSH_SECONDS:g} s")
                elif pings := self._run_within_budget([partial(self._prober.submit, self._ping)], [], tries=1):
                    if error := pings[0].exception():
                        self._handle_failure(error, writes=False)
                    wait([write], 0.5 if self.is_up else 0)
        self._raise_fatal()

    def close(self) -> None:
        """Flush, and never probe again."""
        self.flush()
        self._closed.set()

    def _ping(self) -> None:
        """Make the cheapest request, which lists the variants of a key that nobody uses."""
        self._backend.ids("0" * 32)

    def _run_within_budget(
        self, starts: Sequence[Start], sizes: list[int], tries: int, charged: bool = True
    ) -> Calls | None:
        """Run the calls, and return for each the try that settled it, or None if the budget ran out.

        The calls add the bytes that they get to `sizes`.
        """
        began = time.monotonic()
        made = [[start()] for start in starts]
        while True:
            overdue = time.monotonic() - began - sum(sizes) / _BYTES_PER_SECOND
            running = []
            for start, calls in zip(starts, made, strict=True):
                unfinished = [call for call in calls if not call.done()]
                if any(map(_has_answer, calls)):
                    continue
                if len(calls) < tries and (overdue >= self._healthy_seconds or not unfinished):
                    calls.append(start())
                    unfinished.append(calls[-1])
                running += unfinished
            if not running:
                break
            left = self._budget - self._seconds_spent - overdue
            if left <= 0:
                self._give_up("timeout", "is too slow to answer (see MAGICACHE_REMOTE_TIMEOUT)")
                return None
            until_second_try = self._healthy_seconds - overdue
            wait(running, min(left, until_second_try) if until_second_try > 0 else left, FIRST_COMPLETED)
        settled = [next(filter(_has_answer, calls), calls[0]) for calls in made]
        if any(map(Future.exception, settled)) or (charged and overdue > self._healthy_seconds):
            self._seconds_spent += max(0.0, overdue)
        return settled

    def _handle_failure(self, error: BaseException, *, writes: bool) -> None:
        # Not is_fatal: a server that says it is out of memory is no reason to stop the job.
        if not isinstance(error, Exception) or isinstance(error, AssertionError | MemoryError):
            self._fatal = error
        elif not self.is_up:
            log.debug("a call that was given up on has failed: %s", redact.describe(error, self._url))
        elif writes:
            self._report("error", f"did not take a write: {redact.describe(error, self._url)}")
        else:
            self._give_up("error", f"failed: {redact.describe(error, self._url)}")

    def _raise_fatal(self) -> None:
        error, self._fatal = self._fatal, None
        if error:
            raise error

    def _give_up(self, kind: EventKind, why: str) -> None:
        """Stop using the remote, report why, and start to probe it in the background."""
        with self._lock:
            was_up, self.is_up = self.is_up, False
        if was_up:
            self._report(kind, why)
            self._prober.submit(self._probe_until_healthy)

    def _report(self, kind: EventKind, why: str) -> None:
        message = f"the remote {self.name} {why}; going on with the local store"
        self._journal.report(Event(kind, message=message, cause="remote", tier="remote"), topic=self.name)

    def _probe_until_healthy(self) -> None:
        """Ping a remote that is down, at growing intervals, until it answers in good time."""
        while not self._closed.wait(self._probe_interval):
            self._probe_interval = min(
                2 * self._probe_interval, _LONGEST_PROBE_INTERVAL
            )  # never shortened, in case the remote flaps
            began = time.monotonic()
            try:
                self._ping()
            except Exception as error:
                log.debug("the remote %s still fails: %s", self.name, redact.describe(error, self._url))
                continue
            if time.monotonic() - began <= self._healthy_seconds:
                log.info("the remote %s answers again", self.name)
                self._seconds_spent, self.is_up = 0.0, True
                return


def _has_answer(call: Future[Any]) -> bool:
    return call.done() and call.exception() is None
