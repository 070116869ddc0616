"""Counters that the ranks of a job share, in the store by which they met. They need no collective."""

from __future__ import annotations

import contextlib
import socket
from typing import Any

from magicache.errors import log
from magicache.torch_compat import distributed

_CONNECT_SECONDS = 5.0


class Counters:
    """The counters of one job. A request waits for as long as the store's host is frozen, so no call may make one."""

    def __init__(self, store: Any, ranks: int) -> None:
        self._store, self._prefix = store, f"magicache/{ranks}/"
        self._address = distributed.host_of(store)
        self._line: socket.socket | None = None  # to the host; nothing is sent over it
        self._is_gone = False

    def add(self, name: str, amount: int) -> int | None:
        """Add to a counter and return its new value, or return None if the store is gone."""
        try:
            if not self._is_gone and self._is_host_there():
                return self._store.add(self._prefix + name, amount)
        except (OSError, RuntimeError, ValueError):
            log.debug("the other ranks cannot be reached", exc_info=True)
        self._is_gone = True
        return None

    def _is_host_there(self) -> bool:
        """Look at a connection of our own, since torch prints a C++ stack trace if it finds its own closed."""
        if self._address is None:
            return True
        if self._line is None:
            self._line = socket.create_connection(self._address, _CONNECT_SECONDS)
            self._line.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            return self._line.recv(1) != b""
        return True

    def close(self) -> None:
        if self._line is not None:
            self._line.close()
            self._line = None
