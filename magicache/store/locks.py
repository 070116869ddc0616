"""Let only one of the processes that share a folder compile a key.

Note [Locks and Ctrl-C]
An interrupt can land on any line, also between taking a lock and noting that, or at the start of `__exit__`. A notebook
then keeps the traceback, so the lock is not collected either. So a release is noted before its lock is taken, does no
harm if it runs twice, and is asked for twice. One interrupt can stop only one of the two:

    hold = store.lock(key, tag)
    try:
        with hold: ...
    finally:
        hold.release()
"""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import filelock

from magicache.errors import Damaged, log
from magicache.store import format, mounts
from magicache.store.folder import Folder, retried

# A lock file is never deleted, since someone may hold it. Keys share 16 ** 3 of them instead.
_KEY_DIGITS_PER_LOCK = 3
# All machines must use the same value, so it is not a setting.
_LEASE_SECONDS = 30.0
WARN_AFTER = 5.0  # seconds of waiting


class Hold:
    """Holds the locks of one compile, in both tiers. See Note [Locks and Ctrl-C]."""

    def __init__(self, acquire: Callable[[Hold], None], tolerating: Callable[[], AbstractContextManager[None]]) -> None:
        self._acquire, self._tolerating = acquire, tolerating
        self.releases: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        self._acquire(self)

    def __exit__(self, *error: object) -> None:
        self.release()

    def release(self) -> None:
        while self.releases:
            with self._tolerating():
                retried(self.releases[-1])
            self.releases.pop()


def acquire(hold: Hold, folder: Folder, key: str, tag: str, timeout: float) -> None:
    """Take the key's lock until `hold` is released. Raises TimeoutError, or OSError where locking fails."""
    format.key_folder(key)  # raises unless the key is valid
    folder.make("locks")
    name = f"locks/{key[:_KEY_DIGITS_PER_LOCK]}"
    path = folder.path(name)
    lock: filelock.BaseFileLock
    if mounts.is_network(path):  # where flock may exclude only this machine's processes
        lock = filelock.SoftFileLease(f"{path}.lease", lease_duration=_LEASE_SECONDS)
    else:
        lock = filelock.FileLock(f"{path}.lock")
    hold.releases.append(lambda: lock.release(force=True))
    # Each wait, with the level at which to log that it did not end with the lock.
    waits = ((0.0, logging.INFO), (WARN_AFTER, logging.WARNING), (timeout - WARN_AFTER, None))
    for seconds, level in waits:
        try:
            lock.acquire(timeout=max(0.0, min(seconds, timeout)))
            break
        except filelock.Timeout:
            if level is None or timeout < seconds:
                raise
            holder = _describe_holder(folder, name)
            log.log(level, "%s: waiting for %s, which is compiling it into %s", tag, holder, folder.root)
    with suppress(OSError):
        folder.put(f"{name}.holder", _this_process(), sync=False)


def _this_process() -> bytes:
    return f"pid {os.getpid()} on {socket.gethostname()}".encode()


def _describe_holder(folder: Folder, name: str) -> str:
    with suppress(OSError, Damaged):
        if text := folder.get(f"{name}.holder"):
            return "another thread" if text == _this_process() else text[:100].decode(errors="replace")
    return "another process"
