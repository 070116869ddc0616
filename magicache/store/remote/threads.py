"""Run calls that may hang for good in threads that do not keep the process alive."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

T = TypeVar("T")


def in_thread(function: Callable[..., T], *arguments: object) -> Future[T]:
    """Run the call in a new daemon thread. An executor would not do: Python waits for its threads at exit."""
    future: Future[T] = Future()
    threading.Thread(target=_run, args=(future, function, *arguments), name="magicache-remote", daemon=True).start()
    return future


class Worker:
    """A daemon thread that runs calls in order. It takes them at exit too, when Python starts no new thread."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        in_thread(self._work)

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put(partial(_run, future, function, *arguments))
        return future

    def _work(self) -> None:
        while True:
            self._calls.get()()


def _run(future: Future[T], function: Callable[..., T], *arguments: object) -> None:
    try:
        future.set_result(function(*arguments))
    except BaseException as error:
        future.set_exception(error)
