"""The server's handle on one child. See Note [Compiling in the background]."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import sysconfig
import threading

from magicache.runtime.background import child
from magicache.runtime.background.copying import Copy
from magicache.runtime.search import shapes_hint
from magicache.state import settings
from magicache.torch_compat.protocols import Frame

NICENESS = 10  # above the server's


class Process:
    """One child process. It leads a process group, so that its compilers end with it."""

    def __init__(self, frame: Frame, order: child.Order, may_import: bool) -> None:
        """Copy the call. With `may_import`, the child imports those of the user's modules that hold no model."""
        self.code, self.shapes, self.may_import = frame.f_code, shapes_hint(frame), may_import
        self.has_run = self._has_ended = False
        self._ending = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._copy: Copy | None = Copy(frame, order, settings.may_freeze(order.options.options), may_import)

    def run(self, seconds: float) -> str:
        """Start the child, give it this long to compile, and return its answer."""
        self.has_run = True
        deadline = threading.Timer(seconds, self.end)
        deadline.daemon = True
        deadline.start()
        try:
            answer = self._converse()
            is_late = self._has_ended
        finally:
            deadline.cancel()
        if answer:
            return answer
        code = self.end()
        if is_late and code in (0, -signal.SIGKILL):
            return f"its process was not done after {seconds:g} s, which is MAGICACHE_BACKGROUND_TIMEOUT"
        return f"its process was ended by {signal.Signals(-code).name}" if code < 0 else f"its process ended ({code})"

    def _converse(self) -> str:
        """Send the copy to a new child. Return its answer, or an empty string if it has ended without one."""
        if (copy := self._copy) is None:
            return ""
        channel, theirs = multiprocessing.Pipe()
        with channel:
            with theirs:
                self._start(theirs.fileno())
            with contextlib.suppress(ConnectionError, EOFError):
                copy.send_setup(channel)
                if isinstance(reply := channel.recv(), str):
                    return reply
                copy.send_call(channel, reply)
                return channel.recv()
        return ""

    def _start(self, descriptor: int) -> None:
        program = f"__import__('{child.__name__}', fromlist=['main']).main({descriptor}, {os.getpid()})"
        command = [_python(), *["-O"] * sys.flags.optimize, "-P", "-c", program]
        folders = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = os.environ | {"PYTHONPATH": folders, "MAGICACHE_ON_MISS": "eager"}
        nothing = subprocess.DEVNULL
        with self._ending:
            if self._has_ended:
                return
            # This starts the program with vfork, which runs no library's handlers for a fork.
            self._child = subprocess.Popen(
                command, env=environment, pass_fds=[descriptor], process_group=0, stdin=nothing, stdout=nothing
            )
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PGRP, self._child.pid, os.nice(0) + NICENESS)

    def end(self) -> int:
        """Kill the child and its compilers. Return its exit code, which is negative for a signal."""
        with self._ending:
            self._has_ended, self._copy = True, None  # the copy holds the arguments of a request
            if self._child is None:
                return 0
            if self._child.returncode is None:
                with contextlib.suppress(ProcessLookupError):  # the server may reap all its children
                    os.killpg(self._child.pid, signal.SIGKILL)
            return self._child.wait()


def _python() -> str:
    """Return the path of this Python. In a server that embeds it, such as uWSGI, `sys.executable` is the server."""
    installed = os.path.join(sysconfig.get_path("scripts"), f"python{sysconfig.get_python_version()}")
    is_python = "python" in os.path.basename(sys.executable or "")
    return sys.executable if is_python or not os.path.exists(installed) else installed
