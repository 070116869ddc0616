"""The server's handle on one child. See Note [Compiling in the background]."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import Any

import torch

from magicache.runtime.background import child
from magicache.runtime.search import shapes_hint
from magicache.torch_compat.protocols import DynamosState, Frame

NICENESS = 10  # above the server's
_SURVIVE_A_FORK = ("", "file", "redis", "rediss")  # the URL schemes of remotes whose clients work in a forked child


class Process:
    """One child process. It leads a process group, so that its compilers end with it."""

    def __init__(self, frame: Frame, order: child.Order, dynamos_state: DynamosState) -> None:
        self.code, self.shapes = frame.f_code, shapes_hint(frame)
        self._pid, self._message = 0, b""
        self._ending, self.has_run = threading.Lock(), False
        self._spawned: subprocess.Popen[bytes] | None = None
        if torch.cuda.is_initialized() or order.settings.remote.partition(":")[0] not in _SURVIVE_A_FORK:
            from magicache.runtime.background import copying

            self._message = copying.dumps(frame, order)
        self._channel, self._theirs = socket.socketpair()
        if not self._message:
            self._pid = child.fork(self._theirs, frame, order, dynamos_state)

    def run(self) -> str:
        """Let the child compile, and return its answer."""
        self.has_run = True
        if self._message:
            self._spawn()
        self._theirs.close()
        with contextlib.suppress(OSError), self._ending:
            if self._pid:
                os.setpriority(os.PRIO_PGRP, self._pid, os.nice(0) + NICENESS)
        with contextlib.suppress(OSError):  # it has died, or has answered already
            self._channel.sendall(self._message)
            self._channel.shutdown(socket.SHUT_WR)
        with contextlib.suppress(OSError), self._channel.makefile(encoding="utf-8") as lines:
            if answer := lines.readline().strip():
                return answer
        code = self.end()
        return f"its process was ended by {signal.Signals(-code).name}" if code < 0 else f"its process ended ({code})"

    def _spawn(self) -> None:
        program = f"import {child.__name__} as child; child.main({self._theirs.fileno()}, {os.getpid()})"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MAGICACHE_ON_MISS": "eager"}
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
        with self._ending:
            self._spawned = subprocess.Popen(
                [sys.executable, "-c", program],
                env=environment,
                pass_fds=[self._theirs.fileno()],
                process_group=0,
                **quiet,
            )
            self._pid = self._spawned.pid

    def end(self) -> int:
        """Kill the child and its compilers. Return its exit code, which is negative for a signal."""
        with self._ending:
            pid, self._pid, code = self._pid, 0, 0
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # the server may reap all its children
                if pid:
                    os.killpg(pid, signal.SIGKILL)
                    code = self._spawned.wait() if self._spawned else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            self._channel.close()
            self._theirs.close()
            self._message = b""
            return code
