"""Run a function when the process ends, even if it is a forked child of multiprocessing."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any


class ExitHook:
    """Once armed, calls `action` when this process ends, and not when a child forked from it does."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._pid = os.getpid()
        self._armed = False
        self._finalizer: Any = None

    def arm(self) -> None:
        if not self._armed:
            self._armed = True
            atexit.register(self._run)
        # A forked child of multiprocessing leaves by os._exit, after running only that package's
        # finalizers, and it forgets those that were registered before its target began.
        util = sys.modules.get("multiprocessing.util")
        if util and not (self._finalizer and self._finalizer.still_active()):
            self._finalizer = util.Finalize(None, self._run, exitpriority=0)

    def _run(self) -> None:
        if os.getpid() == self._pid:
            self._action()
