"""Events on their way to the index, each in a file of its own.

Opening the index takes longer than a hit, and a process that is killed writes nothing at exit. A file takes no time.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress

from magicache.errors import Damaged
from magicache.store import format
from magicache.store.folder import Folder
from magicache.store.records import Event

_SPOOL = "index/spool"


def on_this_machine(folder: Folder) -> Folder:
    """Where the events of a store go that cannot keep them itself."""
    import tempfile

    name = f"magicache-{os.geteuid()}-{format.blob_id(os.fsencode(folder.root))[:16]}"
    return Folder(os.path.join(tempfile.gettempdir(), name), shared=False)


def require_own(folder: Folder) -> None:
    os.makedirs(folder.root, 0o700, exist_ok=True)
    if os.lstat(folder.root).st_uid != os.geteuid():
        raise PermissionError(f"{folder.root} belongs to another user")


def write(folder: Folder, event: Event) -> None:
    name = f"{_SPOOL}/{time.time_ns():016x}{os.urandom(8).hex()}"
    folder.put(name, json.dumps([time.time(), vars(event)]).encode(), sync=False)


def is_empty(folder: Folder) -> bool:
    return not folder.list(_SPOOL, 32)


def read(folder: Folder, *, take: bool) -> Iterator[tuple[float, Event]]:
    """Oldest first. Of processes that `take` one at the same time, only one gets it."""
    for name in sorted(folder.list(_SPOOL, 32)):
        with suppress(OSError, Damaged, ValueError, TypeError):
            content = folder.get(f"{_SPOOL}/{name}")
            if take:
                os.unlink(folder.path(f"{_SPOOL}/{name}"))
            when, fields = json.loads(content or b"")
            yield float(when), Event(**fields)
