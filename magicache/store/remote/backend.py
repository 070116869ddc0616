"""What an engine must offer to be a remote."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

Progress = Callable[[int], None]

# Only for ending calls that nobody waits for any more; `Link` keeps callers from waiting this long.
CLIENT_TIMEOUT = 60.0


class RemoteBackend(Protocol):
    """Named bytes. Safe to call from several threads. Any exception but Damaged means the engine failed."""

    def get(self, name: str, progress: Progress) -> bytes | None:
        """The object, or None. Tells `progress` of bytes as they arrive; raises Damaged past the size limit."""

    def put(self, name: str, data: bytes) -> None:
        """Create or replace the object, all at once."""

    def delete(self, name: str) -> None: ...

    def ids(self, key: str) -> dict[str, float]:
        """The ids of the records under `key`. Each has the time of its last write or use, or 0 if that is not known."""

    def sizes(self) -> dict[str, int]:
        """The size of each record and blob, by name. Slow: only the command line asks."""

    def swap(self, name: str, old: bytes | None, new: bytes | None, seconds: float) -> bool:
        """Change a lease only if it is `old`; None is no lease. The engine may drop it after `seconds`."""


def ignore_progress(count: int) -> None:
    pass
