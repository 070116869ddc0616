"""Remove variants on request. A file goes only if both its name and its content show that it is ours."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from magicache.errors import Damaged
from magicache.store import eviction, format
from magicache.store.folder import Folder

Files = dict[str, os.stat_result]


@dataclass(frozen=True)
class Removal:
    """Files to remove. One that is used or written between the making of this plan and `carry_out` stays."""

    folder: Folder
    files: Files  # records first, so that no variant is ever left without its blobs

    @property
    def size(self) -> int:
        return sum(status.st_size for status in self.files.values())

    def carry_out(self) -> list[str]:
        """Returns the names of the files that stayed."""
        stayed: list[str] = []
        needed: set[str] = set()
        for name, status in self.files.items():
            if name in needed or not eviction.remove_unchanged(self.folder, name, status):
                stayed.append(name)
                needed |= _blobs_of(self.folder, name) if name.startswith("variants/") else set()
        eviction.tidy(self.folder)
        return stayed


def of_records(folder: Folder, names: Collection[str], *, leftovers: bool = False) -> Removal:
    """These records, and the blobs that only they need. `leftovers` adds what killed writers left long ago."""
    blobs = dict(folder.blobs())  # before the records, or a new blob would seem to have none
    files: Files = {}
    freed: set[str] = set()
    needed: set[str] = set()
    for name, status in folder.records():
        (freed if name in names else needed).update(_blobs_of(folder, name))
        if name in names:
            files[name] = status
    files |= {name: blobs[name] for name in freed - needed if name in blobs}
    if leftovers:
        unneeded = [*folder.statuses("tmp", 32), *(item for item in blobs.items() if item[0] not in needed)]
        files |= _ours(folder, (item for item in unneeded if time.time() - item[1].st_mtime > eviction.GRACE))
    return Removal(folder, files)


def of_everything(folder: Folder) -> Removal:
    """Lock files stay: someone may hold one."""
    files = _ours(folder, (*folder.records(), *folder.blobs(), *folder.statuses("tmp", 32)))
    with suppress(OSError, Damaged):
        if files and re.fullmatch(rb"(swept \d+\n)?(\d+\n)*", folder.get("usage") or b""):
            files["usage"] = os.lstat(folder.path("usage"))
    return Removal(folder, files)


def _blobs_of(folder: Folder, name: str) -> set[str]:
    with suppress(Damaged):
        return eviction.blobs_of(folder, name)
    return set()


def _ours(folder: Folder, files: Iterable[tuple[str, os.stat_result]]) -> Files:
    found = {}
    for name, status in files:
        with suppress(OSError):
            if stat.S_ISREG(status.st_mode):
                with open(folder.path(name), "rb") as file:
                    if file.read(len(format.MAGIC)) == format.MAGIC:
                        found[name] = status
    return found
