"""Keep named objects in a folder, so that a reader sees all of an object or none of it."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import BinaryIO, TypeVar

from magicache.errors import Damaged
from magicache.store.format import VERSION_FOLDER, is_hex, key_folder, size_limit

T = TypeVar("T")
_ABSENT = (FileNotFoundError, NotADirectoryError)
_LOCK_POLL_SECONDS = 0.002


def retried(action: Callable[..., T], *arguments: object) -> T:
    """Call `action`, and once more after an OSError. Most of those pass at once, as a lack of descriptors does."""
    with suppress(OSError):
        return action(*arguments)
    return action(*arguments)


class Folder:
    """The files of one store. Every name is a path under its `v1` folder."""

    def __init__(self, root: str, *, shared: bool) -> None:
        """In a `shared` folder the umask decides whether others may write new files. In any other they never may."""
        self.root = root
        self.is_shared = shared
        self.top = os.path.join(root, VERSION_FOLDER)
        self.file_mode = 0o666 if shared else 0o644
        self._folder_mode = 0o777 if shared else 0o755

    def path(self, name: str) -> str:
        return f"{self.top}/{name}"

    def get(self, name: str, check: Callable[[str, os.stat_result], None] | None = None) -> bytes | None:
        """Return the object's bytes, or None. `check` is given the status of the very file that is read."""
        return self._look_past_nfs_cache(name, lambda: self._read(name, check))

    def list(self, folder: str, digits: int) -> list[str]:
        """List the names in `folder` that have exactly so many hex digits. Other names are not ours."""
        children = self._look_past_nfs_cache(folder, lambda: os.listdir(self.path(folder)))
        return [child for child in children or () if is_hex(child, digits)]

    def _look_past_nfs_cache(self, name: str, look: Callable[[], T]) -> T | None:
        """Return the result of `look`, or None if `name` is missing.

        NFS may answer from an outdated cache, so a name that seems missing or stale is looked up a second time.
        """
        try:
            return look()
        except OSError as error:  # ESTALE: another client replaced it, and opening it again finds the new one
            if not isinstance(error, _ABSENT) and error.errno != errno.ESTALE:
                raise
        with suppress(*_ABSENT):
            # A client remembers that a name was missing until its folder is opened again.
            parents = accumulate([self.root, VERSION_FOLDER, *name.split("/")[:-1]], os.path.join)
            for folder in (os.path.dirname(self.root), *parents):
                with suppress(PermissionError):
                    os.scandir(folder).close()
            return look()
        return None

    def _read(self, name: str, check: Callable[[str, os.stat_result], None] | None) -> bytes:
        descriptor = os.open(self.path(name), os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block us
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise Damaged(f"{name} is not a file")
            if status.st_size > size_limit(name):
                raise Damaged(f"{name} is over the size limit")
            if check:
                check(name, status)
            with open(descriptor, "rb", buffering=0, closefd=False) as file:
                return file.read()
        finally:
            os.close(descriptor)

    def put(self, name: str, data: bytes, *, sync: bool = True) -> None:
        """Create or replace the object, all at once."""
        with self.staged(data, sync=sync) as temporary:
            self.commit(temporary, name)

    @contextmanager
    def staged(self, data: bytes, *, sync: bool = True) -> Iterator[str]:
        """Write `data` to a temporary file and give its path. The file is removed unless it was committed."""
        temporary = f"{self.make('tmp')}/{os.urandom(16).hex()}"
        try:
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, self.file_mode)
            with open(descriptor, "wb") as file:
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(file.fileno(), rest) :]
                if sync:
                    os.fsync(file.fileno())
            yield temporary
        finally:
            with suppress(OSError):
                os.unlink(temporary)

    def commit(self, temporary: str, name: str) -> None:
        """Rename a staged file into place."""
        for attempts_left in (2, 1, 0):
            self.make(os.path.dirname(name))
            try:
                return os.replace(temporary, self.path(name))
            except FileNotFoundError:  # a sweep removed the folder, which was still empty
                if not attempts_left:
                    raise

    def open_for_append(self, name: str) -> BinaryIO:
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        return open(os.open(self.path(name), flags, self.file_mode), "r+b", buffering=0)

    @contextmanager
    def locked(self, name: str, seconds: float) -> Iterator[bool]:
        """Hold the lock on a file during the block, and say whether it could be had within so many seconds."""
        import fcntl  # not filelock, whose import takes longer than a hit

        def attempt() -> bool:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # on a file system that has no locks, each process goes ahead
                return not isinstance(error, BlockingIOError)
            return True

        deadline = time.monotonic() + seconds
        with self.open_for_append(name) as lock:
            while not (is_held := attempt()) and time.monotonic() < deadline:
                time.sleep(_LOCK_POLL_SECONDS)
            try:
                yield is_held
            finally:
                with suppress(OSError):  # closing would not do, if a forked child has the file open too
                    fcntl.flock(lock, fcntl.LOCK_UN)

    def make(self, folder: str) -> str:
        """Make the folder and its parents, and return its path."""
        path = self.path(folder)
        self._make_with_parents(path)
        return path

    def _make_with_parents(self, path: str) -> None:
        # os.makedirs would give its mode to the last folder only.
        if not os.path.isdir(path):
            self._make_with_parents(os.path.dirname(path))
            with suppress(FileExistsError):
                os.mkdir(path, self._folder_mode)

    def delete(self, name: str) -> None:
        with suppress(*_ABSENT):
            os.unlink(self.path(name))

    def touch(self, name: str) -> None:
        """Mark the object as used now."""
        with suppress(OSError):  # on a read-only store nothing is evicted either
            os.utime(self.path(name))

    def statuses(self, folder: str, digits: int) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the name and status of each file in `folder` that is named by so many hex digits."""
        for child, status in self.statuses_of(folder, self.list(folder, digits)):
            if not stat.S_ISDIR(status.st_mode):
                yield f"{folder}/{child}", status

    def statuses_of(self, folder: str, children: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
        """Yield each of these names in `folder` that still exists, with its status."""
        prefix = f"{self.top}/{folder}/"
        for child in children:
            try:
                status = os.lstat(prefix + child)
            except _ABSENT:
                continue
            yield child, status

    def last_uses(self, key: str, ids: Iterable[str]) -> dict[str, float]:
        """Return when each of these records was last used or written, leaving out those that cannot be found."""
        folder, found = self.path(key_folder(key)), {}
        for variant_id in ids:
            try:
                found[variant_id] = os.lstat(f"{folder}/{variant_id}").st_mtime
            except OSError:
                continue
        return found

    def records(self) -> Iterator[tuple[str, os.stat_result]]:
        for key in self.list("variants", 32):
            yield from self.statuses(f"variants/{key}", 32)

    def blobs(self) -> Iterator[tuple[str, os.stat_result]]:
        for prefix in self.list("blobs", 2):
            yield from self.statuses(f"blobs/{prefix}", 64)

    def keep_newest(self, folder: str, digits: int, count: int) -> None:
        """Delete all but the `count` most recently used files of `folder`."""
        if len(self.list(folder, digits)) <= count:
            return
        children = sorted(self.statuses(folder, digits), key=lambda child: child[1].st_mtime_ns)
        for name, _ in children[:-count]:
            self.delete(name)
