"""Bounds what a remote can cost.

Clients run in daemon threads, so no stalled socket, name lookup or mount holds the caller. The time
that callers spend on slow or failing calls comes out of one budget, MAGICACHE_REMOTE_TIMEOUT. When it
is spent, or a read fails, the remote is left alone until a probe in the background finds it well.
"""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from magicache.config import Settings
from magicache.errors import Damaged, log, raise_if_fatal
from magicache.store.journal import Journal
from magicache.store.records import Event, EventKind
from magicache.store.remote import redact
from magicache.store.remote.backend import Backend, Progress, ignore_progress
from magicache.store.remote.connect import connect
from magicache.store.remote.exit_hook import ExitHook
from magicache.store.remote.threads import in_thread

Request = Callable[[Backend, Progress], Any]

# A call is well if it takes no more than this share of the budget, plus its bytes at this rate.
_HEALTHY_SHARE = 1 / 8
_BYTES_PER_SECOND = 10e6
_USABLE_SHARE = 0.8  # the rest of the budget covers importing the client
_FLUSH_SECONDS = 30.0
_LONGEST_PAUSE = 300.0


class Unavailable(Damaged):
    """The remote gave no answer. This has been reported already."""


class _Write(NamedTuple):
    request: list[Request]  # emptied when it starts, so that its bytes can be freed
    size: int
    otherwise: Callable[[], object]
    done: Future[None]


class Link:
    def __init__(self, settings: Settings, journal: Journal) -> None:
        self.name = redact.public_url(settings.remote)
        self._url = settings.remote
        self._journal = journal
        self._budget = settings.remote_timeout * _USABLE_SHARE
        self._healthy = settings.remote_timeout * _HEALTHY_SHARE
        self._pause = settings.remote_timeout * 2
        self._spent = 0.0
        self._queue: deque[_Write] = deque()
        self._lock = threading.Lock()
        self._questions: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()
        self._asker: Future[None] | None = None
        self._fatal: BaseException | None = None
        self._closed = threading.Event()
        self.exit_hook = ExitHook(self.close)
        self.up = False
        try:
            self._backend = connect(settings)
            self.up = True
        except Exception as error:
            raise_if_fatal(error)
            self._report("error", f"cannot be used: {redact.describe(error, self._url)}")

    def call(self, *requests: Request, writes: bool = False, charged: bool = True) -> list[Any]:
        """Run `requests` side by side, and return their results. Raises Unavailable.

        A refusal of a call that `writes` leaves the remote open for reading. Slowness is not `charged`
        to the budget where the caller would be idle anyway.
        """
        self._raise_fatal()
        if self.up:
            sizes: list[int] = []
            calls = [in_thread(request, self._backend, sizes.append) for request in requests]
            if self._wait(calls, sizes, charged=charged):
                if not (error := next(filter(None, map(Future.exception, calls)), None)):
                    return [call.result() for call in calls]
                self._failed(error, writes=writes)
                self._raise_fatal()
        raise Unavailable(f"the remote {self.name} is not available")

    def later(self, request: Request, size: int = 0, otherwise: Callable[[], object] = lambda: None) -> None:
        """Run a request that writes `size` bytes in the background, after all that were given before it.

        If the remote is down when its turn comes, `otherwise` runs instead.
        """
        with self._lock:
            self._queue.append(_Write([request], size, otherwise, Future()))
            if len(self._queue) == 1:
                try:
                    self._asker = self._asker or in_thread(self._answer)
                    in_thread(self._work)
                except RuntimeError:
                    self._queue.clear()
                    raise

    def directly(self, request: Request) -> Any:
        """Run a write in this thread, which nobody may be waiting for. None if it fails."""
        try:
            return request(self._backend, ignore_progress) if self.up else None
        except Exception as error:
            self._failed(error, writes=True)
            return None

    def flush(self) -> None:
        """Wait for the background work while it goes well. Starts no thread, which Python forbids at exit."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        with self._lock:
            pending = list(self._queue)
        for write in pending:
            # A write may be backing off, as the remote asked. It is waited for while reads still get answers.
            while self.up and not wait([write.done], self._healthy + write.size / _BYTES_PER_SECOND).done:
                if time.monotonic() > deadline:
                    self._give_up("timeout", f"has not taken all uploads in {_FLUSH_SECONDS:g} s")
                elif self._wait([self._ask()], []):
                    wait([write.done], 0.5)
        self._raise_fatal()

    def _ask(self) -> Future[Any]:
        """Have the thread that waits for this ask the remote for nothing."""
        self._questions.put(answer := Future[Any]())
        return answer

    def _answer(self) -> None:
        while answer := self._questions.get():
            try:
                answer.set_result(self._backend.ids("0" * 32))
            except Exception as error:
                answer.set_exception(error)
                self._failed(error, writes=False)

    def close(self) -> None:
        """Flush, and never probe again."""
        self.flush()
        self._closed.set()
        self._questions.put(None)
        self._asker = None

    def _work(self) -> None:
        while True:
            write = self._queue[0]
            if self.up:
                self.directly(write.request.pop())
            else:
                write.otherwise()
            write.done.set_result(None)
            with self._lock:
                self._queue.popleft()
                if not self._queue:
                    return

    def _wait(self, calls: list[Future[Any]], sizes: list[int], charged: bool = True) -> bool:
        began = time.monotonic()

        def overdue() -> float:
            return time.monotonic() - began - sum(sizes) / _BYTES_PER_SECOND

        while not all(call.done() for call in calls):
            left = self._budget - self._spent - overdue()
            if left <= 0:
                self._give_up("timeout", "is too slow to answer (see MAGICACHE_REMOTE_TIMEOUT)")
                return False
            wait(calls, left)
        if any(map(Future.exception, calls)) or (charged and overdue() > self._healthy):
            self._spent += max(0.0, overdue())
        return True

    def _failed(self, error: BaseException, *, writes: bool) -> None:
        # Not is_fatal: a server that says it is out of memory is no reason to stop the job.
        if not isinstance(error, Exception) or isinstance(error, AssertionError | MemoryError):
            self._fatal = error
        elif not self.up:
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
        with self._lock:
            was_up, self.up = self.up, False
        if was_up:
            self._report(kind, why)
            try:
                in_thread(self._probe)
            except RuntimeError:
                log.debug("the remote %s will not be tried again: the process is ending", self.name)

    def _report(self, kind: EventKind, why: str) -> None:
        message = f"the remote {self.name} {why}; going on with the local store"
        self._journal.trouble(Event(kind, message=message, cause="remote", tier="remote"), topic=self.name)

    def _probe(self) -> None:
        while not self._closed.wait(self._pause):
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)  # never shortened, in case the remote flaps
            began = time.monotonic()
            try:
                self._backend.ids("0" * 32)
            except Exception as error:
                log.debug("the remote %s still fails: %s", self.name, redact.describe(error, self._url))
                continue
            if time.monotonic() - began <= self._healthy:
                log.info("the remote %s answers again", self.name)
                self._spent, self.up = 0.0, True
                return
