"""A folder that several machines mount. It has the layout of a local store, and is bounded like one."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from urllib.parse import unquote

from magicache.config import Settings
from magicache.policy import Policy
from magicache.store import eviction, format
from magicache.store.folder import Folder
from magicache.store.remote.backend import Progress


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
                eviction.account(self._folder, added, self._max_size)

    def delete(self, name: str) -> None:
        self._folder.delete(name)

    def ids(self, key: str) -> dict[str, float]:
        ids = self._folder.list(format.key_folder(key), 32)
        return dict.fromkeys(ids, 0.0) | self._folder.last_uses(key, ids)

    def sizes(self) -> dict[str, int]:
        return {name: status.st_size for name, status in (*self._folder.records(), *self._folder.blobs())}

    def swap(self, name: str, old: bytes | None, new: bytes | None, seconds: float) -> bool:
        # Making a hard link is atomic on NFS too, and fails if the name is taken. All who saw `old` try to link their
        # new content to one name, made from `old`. The one who succeeds has the turn, until it renames that link.
        self._folder.make("leases")
        turn = self._folder.path(f"tmp/{format.blob_id(name.encode() + old)[:32]}" if old is not None else name)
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
