"""The server's side: which misses get a child, and what became of it. See Note [Compiling in the background]."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Any

import torch

from magicache.config import Options, Settings
from magicache.errors import ConfigError, log, raise_if_fatal, warn_once
from magicache.explain.reasons import Code, Reason
from magicache.keys.factors import frame_name
from magicache.runtime.background import child
from magicache.runtime.search import Search, shapes_hint
from magicache.store import Store
from magicache.torch_compat import distributed, frame_hook
from magicache.torch_compat.protocols import Frame

MAX_WAITING = 4  # children of one process, of which one at a time compiles
MAX_ATTEMPTS = 2  # for a miss whose child died
_SURVIVE_A_FORK = ("", "file", "redis", "rediss")
_AMONG_RANKS = (
    "MAGICACHE_ON_MISS=background cannot be used by the ranks of a job: some would run compiled code while others do "
    "not, and their collectives may differ. Build the cache first, or use MAGICACHE_ON_MISS=compile"
)

_children: set[_Child] = set()
_turn = threading.Lock()


class Background:
    """For the frames of one dispatcher."""

    def __init__(self, options: Options, settings: Settings, store: Store) -> None:
        self._options, self._settings, self._store = options, settings.replace(on_miss="compile"), store
        self._lock = threading.Lock()
        self._attempts: collections.Counter[str] = collections.Counter()  # by miss
        self._compiled: dict[str, float] = {}  # by miss: when its child ended well
        self._of_code: collections.Counter[int] = collections.Counter()

    def is_at_work_on(self, frame: Frame) -> bool:
        """Asked before each search, which would then only cost time, or load kernels that are not tuned yet."""
        if distributed.has_ranks() and torch.distributed.get_world_size() > 1:
            raise ConfigError(_AMONG_RANKS)
        shapes = [each.shapes for each in tuple(_children) if each.code is frame.f_code]
        return bool(shapes) and shapes_hint(frame) in shapes

    def start(self, search: Search, reason: Reason, dynamos_state: tuple[Any, ...], call: frame_hook.Call) -> None:
        frame, miss = search.frame, search.lock_name() + shapes_hint(search.frame)
        if not self._lock.acquire(blocking=False):
            return
        try:
            limit = self._options.recompile_limit or frame_hook.recompile_limit()
            is_jit = any(variant.fallback for variant in search.matched_but_not_loadable)
            if search.key is None or not search.policy.is_aot or is_jit:
                self._give_up(search, reason.text)
            elif miss in self._compiled or self._of_code[id(frame.f_code)] >= 2 * limit:
                if search.began > self._compiled.get(miss, 0.0):
                    self._give_up(search, f"what was compiled for it does not fit this process: {reason.text}")
            elif self._attempts[miss] < MAX_ATTEMPTS and len(_children) < MAX_WAITING and not self.is_at_work_on(frame):
                self._attempts[miss] += 1
                order = child.Order(self._options, self._settings, call.tag, call.dynamic_dims())
                self._launch(search, miss, order, dynamos_state)
        finally:
            self._lock.release()

    def _launch(self, search: Search, miss: str, order: child.Order, dynamos_state: tuple[Any, ...]) -> None:
        tag, name, key = search.tag, frame_name(search.frame), search.key.digest if search.key else ""
        try:
            process = _Child(search.frame, order, dynamos_state)
        except Exception as error:
            raise_if_fatal(error)
            log.debug("no child", exc_info=True)
            return self._report(tag, name, key, f"{type(error).__name__}: {error}")
        _children.add(process)
        has_news = functools.partial(self._store.has_other_than, key, search.listed)
        lock_name = search.lock_name()

        def watch() -> None:
            """It must not hold `search`, whose frame is gone by now."""
            try:
                with _turn, self._store.lock(lock_name, tag, can_stop=has_news):
                    answer = child.LATER if has_news() else process.run()
            except OSError as error:
                answer = str(error)
            finally:
                process.end()
            if answer == child.DONE:
                self._compiled[miss] = time.monotonic()
                self._of_code[id(process.code)] += 1
            elif answer == child.LATER:
                self._attempts[miss] -= 1
            elif process in _children:  # else this process is ending
                self._report(tag, name, key, answer)
            _children.discard(process)

        log.info("%s: compiling %s in the background", tag, name)
        threading.Thread(target=watch, name="magicache-background", daemon=True).start()

    def _report(self, tag: str, frame: str, key: str, why: str) -> None:
        reason = Code.BACKGROUND_FAILED("background", frame=frame, why=why)
        warn_once(f"{tag}: {reason.text}")
        self._store.note(reason.event("error", tag, key))

    def _give_up(self, search: Search, why: str) -> None:
        subject = f"{search.tag}: {frame_name(search.frame)} stays uncompiled"
        warn_once(f"{subject}: {why}", topic=subject)


class _Child:
    """It leads a process group, so that its compilers end with it."""

    def __init__(self, frame: Frame, order: child.Order, dynamos_state: tuple[Any, ...]) -> None:
        self.code, self.shapes, self._pid, self._message = frame.f_code, shapes_hint(frame), 0, b""
        self._ending = threading.Lock()
        self._spawned: subprocess.Popen[bytes] | None = None
        if torch.cuda.is_initialized() or order.settings.remote.partition(":")[0] not in _SURVIVE_A_FORK:
            from magicache.runtime.background import copying

            self._message = copying.dumps(frame, order)
        self._channel, self._theirs = socket.socketpair()
        if not self._message:
            self._pid = child.fork(self._theirs, frame, order, dynamos_state)

    def run(self) -> str:
        """Let it compile, and give its answer."""
        if self._message:
            self._spawn()
        self._theirs.close()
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
        """Give its exit code, which is negative for a signal."""
        with self._ending:
            pid, self._pid, code = self._pid, 0, 0
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # the server may reap all its children
                if pid:
                    os.killpg(pid, signal.SIGKILL)
                    code = self._spawned.wait() if self._spawned else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            self._channel.close()
            self._theirs.close()
            return code


@atexit.register
def _end_all() -> None:
    while _children:
        _children.pop().end()


def _forget_all() -> None:
    global _turn
    _children.clear()
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_forget_all)
