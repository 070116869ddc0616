"""Keeps a folder under its size, least recently used variants first, beside running readers and writers.

A sweep reads every record, so writers do not run one each time. Each appends what it added to the
file `usage`, and the one that takes the sum past the limit sweeps and starts the file anew.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from magicache.errors import Damaged
from magicache.store import format
from magicache.store.folder import Folder

_FILL_AFTER_SWEEP = 0.9
_SWEEP_EVERY = 86400.0
_MAX_USAGE_BYTES = 1 << 16
# How long a file that no record needs may still belong to a writer at work.
GRACE = 3600.0
_GRACE_WHEN_FULL = 10.0


def account(folder: Folder, added: int, max_size: int) -> None:
    """Note that `added` bytes were written, and sweep if it is time."""
    with folder.open_for_append("usage") as file:
        with suppress(OSError):  # a full disk is no reason not to sweep
            file.write(b"%d\n" % added)
        file.seek(0)
        usage = file.read(_MAX_USAGE_BYTES)
    if _is_due(usage, max_size):
        sweep(folder, max_size)


def _is_due(usage: bytes, max_size: int) -> bool:
    try:
        marker, swept, *sizes = usage.split()
        recent = marker == b"swept" and abs(time.time() - int(swept)) < _SWEEP_EVERY
        return not (recent and len(usage) < _MAX_USAGE_BYTES and 0 < sum(map(int, sizes)) <= max_size)
    except (ValueError, OverflowError):
        return True


def sweep(folder: Folder, max_size: int, now: float | None = None) -> int:
    """Remove what killed writers left behind, and evict down to below `max_size`. Returns the bytes kept."""
    now = _time_of(folder) if now is None else now
    blobs = dict(folder.blobs())  # before the records, or a new blob would seem to have none
    # Farthest from now first, so that what was stamped before a clock was set back does not outlive all new records.
    records = sorted(_records(folder), key=lambda record: -abs(int(now * 1e9) - record[1].st_mtime_ns))
    uses = Counter(blob for _, _, needed in records for blob in needed)
    unneeded = dict(folder.statuses("tmp", 32)) | {name: status for name, status in blobs.items() if not uses[name]}
    live = sum(status.st_size for _, status, _ in records) + sum(blobs[name].st_size for name in blobs.keys() & uses)

    full = live + sum(status.st_size for status in unneeded.values()) > max_size
    grace = _GRACE_WHEN_FULL if full else GRACE
    for name, status in list(unneeded.items()):
        if abs(now - status.st_mtime) > grace and remove_unchanged(folder, name, status):
            del unneeded[name]

    for record, status, needed in records[:-1]:  # the newest was just written, and fits
        if not full or live <= max_size * _FILL_AFTER_SWEEP:
            break
        if not remove_unchanged(folder, record, status):
            continue
        live -= status.st_size
        uses.subtract(needed)
        for name in needed:
            if uses[name] or name not in blobs:
                continue
            live -= blobs[name].st_size
            touched = blobs[name].st_mtime
            # A writer touches each stored blob that its record is about to need.
            claimed = touched > status.st_mtime and abs(now - touched) <= _GRACE_WHEN_FULL
            if claimed or not remove_unchanged(folder, name, blobs[name]):
                unneeded[name] = blobs[name]

    tidy(folder)
    kept = live + sum(status.st_size for status in unneeded.values())
    folder.put("usage", b"swept %d\n%d\n" % (time.time(), kept), sync=False)
    return kept


def _time_of(folder: Folder) -> float:
    """By the clock that stamps the folder's files, which on NFS is the server's."""
    with suppress(OSError), folder.staged(b"", sync=False) as path:
        return os.stat(path).st_mtime
    return time.time()


def _records(folder: Folder) -> Iterator[tuple[str, os.stat_result, set[str]]]:
    for name, status in folder.records():
        try:
            yield name, status, blobs_of(folder, name)
        except Damaged:
            remove_unchanged(folder, name, status)


def blobs_of(folder: Folder, name: str) -> set[str]:
    """The blobs that a record needs, whoever signed it. Raises Damaged.

    It also raises OSError, which ends a sweep: the blobs of a record that was not read would seem to be unneeded.
    """
    with suppress(PermissionError):  # another user's record stays unreadable, and must not end every sweep
        if (stored := folder.get(name)) is not None:
            return set(map(format.blob_name, format.decode_record(name, stored, keys=()).blobs.values()))
    return set()


def remove_unchanged(folder: Folder, name: str, seen: os.stat_result) -> bool:
    """Remove the file, unless it was used or written again since it was `seen`."""
    try:
        if os.lstat(folder.path(name)).st_mtime_ns != seen.st_mtime_ns:
            return False
        os.unlink(folder.path(name))
    except FileNotFoundError:
        pass
    except OSError:
        return False
    return True


def tidy(folder: Folder) -> None:
    """Remove pointers to variants that are gone, and folders that are empty."""
    for tag in folder.list("tags", 32):
        for entry in folder.list(f"tags/{tag}", 64):
            if not os.path.exists(folder.path(format.record_name(entry[:32], entry[32:]))):
                with suppress(OSError):
                    folder.delete(f"tags/{tag}/{entry}")
    for parent in ("tags", "variants"):
        for entry in folder.list(parent, 32):
            with suppress(OSError):  # fails unless it is empty
                os.rmdir(folder.path(f"{parent}/{entry}"))
