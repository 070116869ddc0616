"""Prevent or detect what could make a forked child of a process with threads hang."""

from __future__ import annotations

import ctypes
import importlib
from threading import get_ident

_PAUSE_HARD = 2  # OpenMP's omp_pause_hard


def release_threads() -> None:
    """End this thread's pool of OpenMP workers, which a child would wait for. The next parallel op starts it again."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_PAUSE_HARD)


def has_lost_an_import() -> bool:
    """Say, in a child, whether another thread was importing a module at the fork, and so never will release it."""
    locks = filter(None, (reference() for reference in importlib._bootstrap._module_locks.values()))  # type: ignore[attr-defined]
    return any(lock.owner not in (None, get_ident()) for lock in locks)
