"""List the objects of the process."""

from __future__ import annotations

import gc
import sys
from typing import Any


def tracked_objects() -> list[Any]:
    """Return the objects that the garbage collector knows.

    It does not list those that `gc.freeze()` has set aside, so they are reached from the modules and the other objects.
    """
    pending = gc.get_objects()
    if not gc.get_freeze_count():
        return pending
    pending.append(sys.modules)
    known = {id(each): each for each in pending}
    while pending:
        new = {id(each): each for each in filter(gc.is_tracked, gc.get_referents(*pending)) if id(each) not in known}
        known |= new
        pending = list(new.values())
    return list(known.values())
