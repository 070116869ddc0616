"""Work that must be done before a process ends."""

import atexit
import os
import sys
from collections.abc import Callable


def at_exit(action: Callable[[], None]) -> None:
    """Call `action` once when this process ends, and not when a child forked from it does."""
    pid, done = os.getpid(), False

    def run() -> None:
        nonlocal done
        if os.getpid() == pid and not done:
            done = True
            action()

    atexit.register(run)
    # A forked child of multiprocessing leaves by os._exit, after running only that package's finalizers.
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, run, exitpriority=0)
