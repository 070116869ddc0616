"""Use a folder that several machines mount as the remote. It has the layout and the size limit of a local store."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from itertools import chain
from urllib.parse import unquote

from magicache.config import Settings
from magicache.policy import Policy
from magicache.store import eviction, format
from magicache.store.entries import version_of
from magicache.store.folder import Folder
from magicache.store.remote.backend import Listed, Progress


class FolderBackend:
    def __init__(self, settings: Settings) -> None:
        self._folder = Folder(unquote(settings.remote.removeprefix("file://")), shared=True)
        self._max_size = settings.max_size
        self._writable = Policy.of(settings).may_upload
        self._added = 0
        self._turns: dict[tuple[str, int], float] = {}  # when we first saw each turn, by our own clock

    def get(self, name: str, progress: Progress) -> bytes | None:
        stored = self._folder.get(name, lambda _, status: progress(status.st_size))
        if stored is not None and self._writable and name.startswith("variants/"):
            self._folder.touch(name)
        return stored

    def put(self, name: str, data: bytes) -> None:
        self._folder.put(name, data)
        self._added += len(data)
        if name.startswith("variants/"):  # not between blobs, which a sweep would take for orphans
            added, self._added = self._added, 0
            with suppress(OSError):
                eviction.note_write(self._folder, added, self._max_size)

    def has_blob(self, name: str) -> bool:
        self._folder.touch(name)  # tells a sweep that a record is about to need it
        return os.path.exists(self._folder.path(name))

    def delete(self, name: str) -> None:
        self._folder.delete(name)

    def ids(self, key: str) -> dict[str, float]:
        ids = self._folder.list(format.key_folder(key), 32)
        return dict.fromkeys(ids, 0.0) | self._folder.last_uses(key, ids)

    def list_all(self) -> dict[str, Listed]:
        files = chain(self._folder.records(), self._folder.blobs())
        return {name: Listed(status.st_size, version_of(status)) for name, status in files}

    def swap(self, name: str, old: bytes | None, new: bytes | None, seconds: float) -> bool:
        # Making a hard link is atomic on NFS too, and fails if the name is taken. All who saw `old` try to link their
        # new content to one name, made from `old`. The one who succeeds has the turn, until it renames that link.
        self._folder.make("leases")
        turn_name = name if old is None else f"tmp/{format.blob_id(name.encode() + old)[:32]}"
        turn = self._folder.path(turn_name)
        try:
            with self._folder.staged(new or b"", sync=False) as staged:
                os.link(staged, turn)
        except FileExistsError:
            with suppress(FileNotFoundError):
                if old:
                    first_seen = self._turns.setdefault((turn, os.stat(turn).st_ctime_ns), time.monotonic())
                    if time.monotonic() - first_seen > seconds:  # its owner was killed
                        os.unlink(turn)
            return False
        if old is None:
            return True
        unchanged = self._folder.get(name) == old
        if unchanged and new is not None:
            os.replace(turn, self._folder.path(name))
            return True
        if unchanged:
            self._folder.delete(name)
        os.unlink(turn)
        return unchanged
