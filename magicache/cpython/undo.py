"""Change the whole process for one block, in such a way that a child forked meanwhile undoes the change itself."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator
from threading import get_ident

_OBJECTS_PER_COLLECTION = 100_000
_to_undo: dict[contextlib.ExitStack, int] = {}  # each with the thread that will close it


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause Python's garbage collector: a full collection, which loading can set off, takes longer than a hit."""
    with undoing() as undo:
        if gc.isenabled():  # only a thread that will turn it on again turns it off
            undo.callback(gc.enable)
            gc.disable()
        yield


@contextlib.contextmanager
def collector_slowed() -> Iterator[None]:
    """Have Python collect garbage less often. A compile makes millions of objects, and keeps most until it ends."""
    with undoing() as undo:
        if 0 < (thresholds := gc.get_threshold())[0] < _OBJECTS_PER_COLLECTION:
            undo.callback(gc.set_threshold, *thresholds)
            gc.set_threshold(_OBJECTS_PER_COLLECTION, *thresholds[1:])
        yield


@contextlib.contextmanager
def undoing() -> Iterator[contextlib.ExitStack]:
    """Yield an ExitStack that is also closed in a child that another thread forks during the block."""
    with contextlib.ExitStack() as undo:
        _to_undo[undo] = get_ident()
        undo.callback(_to_undo.pop, undo)
        yield undo


def _undo_for_other_threads() -> None:
    for undo, thread in reversed(list(_to_undo.items())):
        if thread != get_ident():
            undo.close()


os.register_at_fork(after_in_child=_undo_for_other_threads)
