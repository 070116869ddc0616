"""Define what the backend of a remote must offer."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

Progress = Callable[[int], None]

# Only for ending calls that nobody waits for any more; `Link` keeps callers from waiting this long.
CLIENT_TIMEOUT = 60.0


class Listed(NamedTuple):
    """What a listing says about one object."""

    size: int
    version: int = 0  # of a record: a number that changes whenever its bytes do, or 0 if there is none


class Throttled(OSError):
    """The server asked us to slow down, and changed nothing."""


class RemoteBackend(Protocol):
    """Stores bytes by name, and may be called from several threads.

    Damaged is a fault of one object. Any other exception means that the server failed.
    """

    def get(self, name: str, progress: Progress) -> bytes | None:
        """Return the object, or None. Reports bytes to `progress` as they come; raises Damaged if too large."""

    def put(self, name: str, data: bytes) -> None:
        """Create or replace the object, all at once."""

    def has_blob(self, name: str) -> bool:
        """Say whether the blob is there, without fetching it."""

    def delete(self, name: str) -> None: ...

    def ids(self, key: str) -> dict[str, float]:
        """Return the id of each record under `key`, with the time of its last write or use, or 0 if unknown."""

    def list_all(self) -> dict[str, Listed]:
        """List every record and blob by name. This is slow, so only the command line asks."""

    def swap(self, name: str, old: bytes | None, new: bytes | None, seconds: float) -> bool:
        """Change a lease from `old` to `new`, where None is no lease, and say whether it was still `old`.

        The server may drop the lease after `seconds`. Raises Throttled if the caller should try again soon.
        """


def ignore_progress(count: int) -> None:
    pass
