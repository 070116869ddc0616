"""Remove variants on request. A file goes only if both its name and its content show that it is ours."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from magicache.errors import Damaged
from magicache.store import eviction, format
from magicache.store.entries import ShowProgress, without_progress
from magicache.store.eviction import File
from magicache.store.folder import Folder
from magicache.store.index import Index


@dataclass(frozen=True)
class Removal:
    """A plan to remove files. A file that is used or written between the plan and `carry_out` stays."""

    folder: Folder
    files: dict[str, File]  # by name; records come first, so that no variant is ever left without its blobs

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def carry_out(self) -> list[str]:
        """Remove the files, and return the names of those that stayed."""
        stayed: list[str] = []
        needed: set[str] = set()
        for name, file in self.files.items():
            if name in needed or not eviction.remove_unchanged(self.folder, name, file.modified):
                stayed.append(name)
                if name.startswith("variants/"):
                    needed |= _blobs_of(self.folder, name)
        eviction.remove_empty_folders_and_pointers(self.folder)
        return stayed


def of_records(
    folder: Folder, names: Collection[str], *, leftovers: bool = False, progress: ShowProgress = without_progress
) -> Removal:
    """Plan to remove these records and the blobs that only they need. `leftovers` adds what killed writers left."""
    unneeded = eviction.list_blobs(folder)  # before the records, or a new blob would seem to have none
    files: dict[str, File] = {}
    freed: set[str] = set()
    with Index(folder.root, eviction.INDEX_VIEW) as index:
        for entry in eviction.all_entries(folder, index, progress):
            if entry.name in names:
                files[entry.name] = File(entry.record_bytes, entry.last_used)
                freed.update(entry.blobs)
            else:
                for blob in entry.blobs:
                    unneeded.pop(blob, None)
    files |= {format.blob_name(blob): file for blob, file in unneeded.items() if blob in freed}
    if leftovers:
        orphans = folder.statuses_of("", map(format.blob_name, unneeded.keys() - freed))
        candidates = _our_files(folder, chain(folder.statuses("tmp", 32), orphans))
        oldest_in_use = time.time() - eviction.GRACE_SECONDS
        files |= {name: file for name, file in candidates.items() if file.modified < oldest_in_use}
    return Removal(folder, files)


def of_everything(folder: Folder) -> Removal:
    """Plan to remove every record, blob and temporary file. Lock files stay, since someone may hold one."""
    files = _our_files(folder, chain(folder.records(), folder.blobs(), folder.statuses("tmp", 32)))
    with suppress(OSError, Damaged):
        if files and re.fullmatch(rb"(swept \d+\n)?(\d+\n)*", folder.get("usage") or b""):
            status = os.lstat(folder.path("usage"))
            files["usage"] = File(status.st_size, status.st_mtime)
    return Removal(folder, files)


def _blobs_of(folder: Folder, name: str) -> set[str]:
    """Return the names of the blobs that a record needs now, whoever signed it."""
    with suppress(Damaged, PermissionError):
        if (stored := folder.get(name)) is not None:
            variant = format.decode_record(name, stored, keys=())
            return set(map(format.blob_name, variant.blobs.values()))
    return set()


def _our_files(folder: Folder, files: Iterable[tuple[str, os.stat_result]]) -> dict[str, File]:
    """Keep the files whose first bytes show that magicache wrote them."""
    found = {}
    for name, status in files:
        if stat.S_ISREG(status.st_mode):
            with suppress(OSError), open(folder.path(name), "rb") as file:
                if file.read(len(format.MAGIC)) == format.MAGIC:
                    found[name] = File(status.st_size, status.st_mtime)
    return found
