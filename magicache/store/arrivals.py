"""The order in which records were written, for when their times say otherwise.

A clock that was set back, or a node whose clock is behind, stamps a new record as older than the rest. Each writer
appends the name and the stamp to the file `arrivals`, so that a sweep can tell.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from magicache.errors import Damaged
from magicache.store.folder import Folder

_SLACK = 30.0  # seconds by which writers that work side by side may be out of order


def note(folder: Folder, names: Iterable[str]) -> None:
    lines = "".join(f"{name} {os.stat(folder.path(name)).st_mtime:.0f}\n" for name in names)
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with open(os.open(folder.path("arrivals"), flags, folder.file_mode), "wb", buffering=0) as file:
        file.write(lines.encode())


def since_a_step_back(folder: Folder) -> dict[str, float]:
    """The latest record before time first went back, and all that came after it, in order and with their stamps."""
    found: dict[str, float] = {}
    with suppress(OSError, Damaged, ValueError):
        for name, stamp in map(str.split, (folder.get("arrivals") or b"").decode().splitlines()):
            if len(found) == 1 and float(stamp) > next(iter(found.values())) - _SLACK:
                found.clear()
            found.pop(name, None)
            found[name] = float(stamp)
    return found


def keep(folder: Folder, arrivals: dict[str, float]) -> None:
    folder.put("arrivals", "".join(f"{name} {stamp:.0f}\n" for name, stamp in arrivals.items()).encode(), sync=False)
