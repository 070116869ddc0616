"""The lock that lets one of the processes that share a folder compile a key."""

import os
from collections.abc import Callable

import filelock

from magicache.errors import log
from magicache.store import format, mounts
from magicache.store.folder import Folder

# A lock file is never deleted, since someone may hold it. Keys share 16 ** 3 of them instead.
_DIGITS = 3
# Peers must agree on this, so it is no setting.
_LEASE_SECONDS = 30.0


def acquire(folder: Folder, key: str, tag: str, timeout: float) -> Callable[[], None]:
    """Take the lock, and return what releases it. Raises TimeoutError, or OSError where locking fails."""
    format.key_folder(key)
    path = os.path.join(folder.make("locks"), key[:_DIGITS])
    lock: filelock.BaseFileLock
    if mounts.is_network(path):  # where flock may exclude only this machine's processes
        lock = filelock.SoftFileLease(f"{path}.lease", lease_duration=_LEASE_SECONDS)
    else:
        lock = filelock.FileLock(f"{path}.lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        log.info("%s: waiting for another process or thread that is compiling it into %s", tag, folder.root)
        lock.acquire(timeout=timeout)
    return lock.release
