"""Keep a folder under its size, least recently used variants first, beside running readers and writers.

A sweep looks at every file, so writers do not run one each time. Each appends what it added to the file `usage`, and
the one that takes the sum past the limit starts a sweep. It sweeps a small store itself, and leaves a large one to a
process of its own, which runs `sweeper.py`.
"""

from __future__ import annotations

import fcntl
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from magicache.errors import Damaged, log
from magicache.store import format
from magicache.store.entries import Entry, ShowProgress, last_uses_through_frames, scan, version_of, without_progress
from magicache.store.folder import Folder

if TYPE_CHECKING:
    from magicache.store.index import Index

_FILL_AFTER_SWEEP = 0.9
_SWEEP_EVERY = 86400.0
_RETRY_WITHOUT_LOCKS = 600.0
_MAX_USAGE_BYTES = 1 << 16
# A store with more records or blobs than this is too large to sweep inside a user's call.
_MAX_FILES_IN_A_CALL = {"variants": 200, "blobs": 2000}
# How long a file that no record needs may still belong to a writer at work.
GRACE_SECONDS = 3600.0
_GRACE_SECONDS_WHEN_FULL = 10.0
INDEX_VIEW = "whoever signed it"


class File(NamedTuple):
    """The size and modification time that a file had when it was listed."""

    size: int
    modified: float


def note_write(folder: Folder, added: int, max_size: int) -> None:
    """Note that `added` bytes were written, and start a sweep if one is due and none is running."""
    with folder.open_for_append("usage") as file:
        with suppress(OSError):  # a full disk is no reason not to sweep
            file.write(b"%d\n" % added)
        file.seek(0)
        usage = file.read(_MAX_USAGE_BYTES)
    if _is_due(usage, max_size):
        _sweep_once(folder, max_size, in_background=not _is_small(folder))


def _is_due(usage: bytes, max_size: int) -> bool:
    try:
        marker, swept_at, *sizes = usage.split()
        is_recent = marker == b"swept" and abs(time.time() - int(swept_at)) < _SWEEP_EVERY
        fits = 0 < sum(map(int, sizes)) <= max_size
    except (ValueError, OverflowError):
        return True
    return not (is_recent and fits and len(usage) < _MAX_USAGE_BYTES)


def _read_usage(folder: Folder) -> bytes:
    with suppress(OSError, Damaged):
        return folder.get("usage") or b""
    return b""


def _is_small(folder: Folder) -> bool:
    """Say whether the store has few files, in a time that does not grow with their number."""
    for name, limit in _MAX_FILES_IN_A_CALL.items():
        subfolders = _first_paths(folder.path(name), limit + 1)
        count = 0
        for path in subfolders:
            count += len(_first_paths(path, limit + 1))
            if max(count, len(subfolders)) > limit:
                return False
    return True


def _first_paths(folder: str, count: int) -> list[str]:
    with suppress(OSError), os.scandir(folder) as listing:
        return [entry.path for _, entry in zip(range(count), listing, strict=False)]
    return []


def _sweep_once(folder: Folder, max_size: int, *, in_background: bool) -> None:
    """Sweep, or start a process that does, unless another sweep is running."""
    with ExitStack() as stack:
        lock: BinaryIO | None
        try:
            folder.make("locks")
            lock = stack.enter_context(folder.open_for_append("locks/sweep"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            lock = None
        if in_background:
            _start_sweeper(folder, max_size, lock)
            return
        if lock:  # closing it would not do, if a forked child has the file open too
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
        sweep(folder, max_size)


def _start_sweeper(folder: Folder, max_size: int, lock: BinaryIO | None) -> None:
    """Start a process that sweeps, and that holds the lock until it ends, even if that is after this one."""
    if lock is None:  # keep other writers from starting one too, by making the last sweep look recent
        with suppress(OSError):
            folder.put("usage", b"swept %d\n1\n" % (time.time() - _SWEEP_EVERY + _RETRY_WITHOUT_LOCKS), sync=False)
    wait: Callable[[], int] | None = None
    if sys.executable and not getattr(sys, "frozen", False):  # a frozen program would only start itself again
        arguments = [folder.root, str(int(folder.is_shared)), str(max_size)]
        with suppress(OSError):
            wait = subprocess.Popen(
                [sys.executable, "-P", "-m", "magicache.store.sweeper", *arguments],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock.fileno()] if lock else [],
                start_new_session=True,
            ).wait
    if lock:
        lock.close()

    def sweep_if_it_fails() -> None:
        if wait is None or wait() > 0:
            log.debug("no process could sweep %s, so a thread does", folder.root)
            with suppress(OSError):
                _sweep_once(folder, max_size, in_background=False)

    with suppress(RuntimeError):  # Python starts no thread while it exits
        threading.Thread(target=sweep_if_it_fails, name="magicache-sweep", daemon=True).start()


def sweep(folder: Folder, max_size: int, now: float | None = None, index: Index | None = None) -> int:
    """Remove what killed writers left behind, and evict down to below `max_size`. Returns the bytes kept."""
    usage_before = _read_usage(folder)
    blobs = list_blobs(folder)  # before the records, or a new blob would seem to have none
    now = _folder_time(folder) if now is None else now
    entries = []
    for entry in all_entries(folder, index):
        if entry.kind == "damaged":
            remove_unchanged(folder, entry.name, entry.last_used)
        else:
            entries.append(entry)
    # Only stored blobs are counted, so that the counter shares its keys with `blobs`.
    users = Counter(dict.fromkeys(blobs, 0))
    for entry in entries:
        users.update(blob for blob in entry.blobs if blob in blobs)
    unneeded = {name: File(status.st_size, status.st_mtime) for name, status in folder.statuses("tmp", 32)}
    unneeded |= {format.blob_name(blob): file for blob, file in blobs.items() if not users[blob]}
    needed_bytes = sum(entry.record_bytes for entry in entries)
    needed_bytes += sum(file.size for blob, file in blobs.items() if users[blob])

    is_full = needed_bytes + sum(file.size for file in unneeded.values()) > max_size
    grace = _GRACE_SECONDS_WHEN_FULL if is_full else GRACE_SECONDS
    for name, file in list(unneeded.items()):
        if abs(now - file.modified) > grace and remove_unchanged(folder, name, file.modified):
            del unneeded[name]

    for entry in _eviction_order(entries, now) if is_full else ():
        if needed_bytes <= max_size * _FILL_AFTER_SWEEP:
            break
        if not remove_unchanged(folder, entry.name, entry.last_used):
            continue
        needed_bytes -= entry.record_bytes
        users.subtract(entry.blobs)
        for blob in entry.blobs:
            if users[blob] or blob not in blobs:
                continue
            name, file = format.blob_name(blob), blobs[blob]
            needed_bytes -= file.size
            # A writer touches each stored blob that its record is about to need.
            is_claimed = file.modified > entry.last_used and abs(now - file.modified) <= _GRACE_SECONDS_WHEN_FULL
            if is_claimed or not remove_unchanged(folder, name, file.modified):
                unneeded[name] = file

    remove_empty_folders_and_pointers(folder)
    kept = needed_bytes + sum(file.size for file in unneeded.values())
    written_meanwhile = _read_usage(folder).removeprefix(usage_before).split()
    added = sum(map(int, written_meanwhile)) if all(map(bytes.isdigit, written_meanwhile)) else 0
    folder.put("usage", b"swept %d\n%d\n" % (time.time(), kept + added), sync=False)
    return kept


def _eviction_order(entries: list[Entry], now: float) -> list[Entry]:
    """Sort the least recently used first, and leave out the newest, which was just written and fits.

    A hit on a frame touches only the frame's record, so the records of its graphs and kernels count as used with it.
    Records of calls go last, as no compile can make them again.
    A time in the future counts as that far in the past, or what was used before a clock was set back would never go.
    """
    through_frames = last_uses_through_frames((entry for entry in entries if entry.is_frame), entries)

    def age(entry: Entry) -> float:
        own = abs(now - entry.last_used)
        return min(own, abs(now - through_frames.get(entry.name, entry.last_used)))

    if not entries:
        return []
    newest = min(entries, key=lambda entry: (entry.is_calls, abs(now - entry.last_used)))
    others = [entry for entry in entries if entry is not newest and through_frames.get(entry.name) != newest.last_used]
    return sorted(others, key=lambda entry: (entry.is_calls, -age(entry), entry.kind == "graph"))


def _folder_time(folder: Folder) -> float:
    """Return the time by the clock that stamps the folder's files, which on NFS is the server's."""
    with suppress(OSError), folder.staged(b"", sync=False) as path:
        return os.stat(path).st_mtime
    return time.time()


def list_blobs(folder: Folder) -> dict[str, File]:
    """Return each stored blob by its SHA-256."""
    return {name[-64:]: File(status.st_size, status.st_mtime) for name, status in folder.blobs()}


def all_entries(folder: Folder, index: Index | None, progress: ShowProgress = without_progress) -> Iterator[Entry]:
    """Yield an entry for each record, whoever signed it. One that cannot be read has the kind `damaged` or `private`.

    Raises OSError, which ends a sweep: the blobs of a record that was not read would seem to be unneeded.
    """
    return scan(folder, partial(_read_entry, folder), index, "listings", progress)


def _read_entry(folder: Folder, key: str, variant_id: str, status: os.stat_result) -> Entry | None:
    name, version = format.record_name(key, variant_id), version_of(status)
    try:
        stored = folder.get(name)
        if stored is None:
            return None
        return Entry.of(format.decode_record(name, stored, keys=()), status.st_size, status.st_mtime, version)
    except Damaged:
        kind = "damaged"
    except PermissionError:  # another user's record stays unreadable, and must not end every sweep
        kind = "private"
    return Entry(key, variant_id, kind, record_bytes=status.st_size, last_used=status.st_mtime)


def remove_unchanged(folder: Folder, name: str, modified: float) -> bool:
    """Remove the file unless it was used or written since it was last `modified`, and say whether it is gone."""
    try:
        if os.lstat(folder.path(name)).st_mtime != modified:
            return False
        os.unlink(folder.path(name))
    except FileNotFoundError:
        pass
    except OSError:
        return False
    return True


def remove_empty_folders_and_pointers(folder: Folder) -> None:
    """Remove the tags' pointers to variants that are gone, and then the folders that are empty."""
    for tag in folder.list("tags", 32):
        for pointer in folder.list(f"tags/{tag}", 64):
            if not os.path.exists(folder.path(format.record_name(pointer[:32], pointer[32:]))):
                with suppress(OSError):
                    folder.delete(f"tags/{tag}/{pointer}")
    for parent in ("tags", "variants"):
        for name in folder.list(parent, 32):
            with suppress(OSError):  # fails unless it is empty
                os.rmdir(folder.path(f"{parent}/{name}"))
