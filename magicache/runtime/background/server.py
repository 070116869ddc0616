"""The server's side: which misses get a child, and what became of it. See Note [Compiling in the background]."""

from __future__ import annotations

import collections
import functools
import os
import threading
import time

import torch

from magicache.config import Options, Settings
from magicache.errors import ConfigError, log, raise_if_fatal, warn_once
from magicache.explain.reasons import Code, Reason
from magicache.keys.factors import frame_name
from magicache.runtime.background import child
from magicache.runtime.background.process import Process
from magicache.runtime.entry_call import EntryCall
from magicache.runtime.search import Search, shapes_hint
from magicache.state import distributed
from magicache.store import Store
from magicache.store.remote.exit_hook import ExitHook
from magicache.torch_compat import frame_hook
from magicache.torch_compat.protocols import Frame

MAX_WAITING = 4  # children of one process, of which one at a time compiles
MAX_ATTEMPTS = 2  # for a miss whose child failed
_LATER = "later"  # in place of an answer, if another worker has stored something
_SECONDS_TO_RELEASE = 2.0  # the lock and the lease, at exit
_AMONG_RANKS = (
    "MAGICACHE_ON_MISS=background cannot be used by the ranks of a job: some would run compiled code while others do "
    "not, and their collectives may differ. Build the cache first, or use MAGICACHE_ON_MISS=compile"
)

_children: set[Process] = set()
_turn = threading.Lock()


class Background:
    """Starts the child processes for the frames of one dispatcher."""

    def __init__(self, options: Options, settings: Settings, store: Store) -> None:
        self._options, self._settings, self._store = options, settings.replace(on_miss="compile"), store
        self._lock = threading.Lock()
        self._attempts: collections.Counter[str] = collections.Counter()  # by miss
        self._compiled: dict[str, float] = {}  # by miss: when its child ended well
        self._of_code: collections.Counter[int] = collections.Counter()
        self._may_import = False  # the user's modules, in a child. It is the last resort, as it runs their statements

    def is_at_work_on(self, frame: Frame) -> bool:
        """Say whether a child is compiling this code for these shapes.

        This is asked before each search, which would then only cost time, or load kernels that are not tuned yet.
        """
        if distributed.has_ranks() and torch.distributed.get_world_size() > 1:
            raise ConfigError(_AMONG_RANKS)
        shapes = [each.shapes for each in tuple(_children) if each.code is frame.f_code]
        return bool(shapes) and shapes_hint(frame) in shapes

    def start(self, search: Search, reason: Reason, call: EntryCall) -> None:
        """Start a child for a frame that missed, unless one is at work on it, too many wait, or it cannot help."""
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
                self._launch(search, miss, order)
        finally:
            self._lock.release()

    def _launch(self, search: Search, miss: str, order: child.Order) -> None:
        tag, name, key = search.tag, frame_name(search.frame), search.key.digest if search.key else ""
        try:
            process = Process(search.frame, order, self._may_import)
        except Exception as error:
            raise_if_fatal(error)
            log.debug("no child", exc_info=True)
            return self._report(tag, name, key, f"{type(error).__name__}: {error}")
        _children.add(process)
        has_news = functools.partial(self._store.has_other_than, key, search.listed)
        lock_name = search.lock_name()

        def watch() -> None:
            """Run the child under the key's lock, and note the outcome.

            This must not hold `search`, whose frame is gone.
            """
            try:
                with _turn, self._store.lock(lock_name, tag, can_stop=has_news):
                    answer = _LATER if has_news() else process.run(self._settings.background_timeout)
            except Exception as error:
                log.debug("no child", exc_info=True)
                answer = f"{type(error).__name__}: {error}"
            finally:
                process.end()
            if answer == child.DONE:
                self._compiled[miss] = time.monotonic()
                self._of_code[id(process.code)] += 1
            elif answer == _LATER:
                self._attempts[miss] -= 1
            elif answer.startswith(child.NOT_LOADED) and not process.may_import:
                log.info("%s: the next child imports the program's modules, since %s", tag, answer)
                self._may_import = True
                self._attempts[miss] -= 1
            elif process in _children:  # it is not listed if this process is ending
                self._report(tag, name, key, answer)
            _children.discard(process)

        def stop() -> None:
            _children.discard(process)
            process.end()
            if process.has_run:
                watcher.join(_SECONDS_TO_RELEASE)

        log.info("%s: compiling %s in the background", tag, name)
        watcher = threading.Thread(target=watch, name="magicache-background", daemon=True)
        watcher.start()
        ExitHook(stop).arm()

    def _report(self, tag: str, frame: str, key: str, why: str) -> None:
        reason = Code.BACKGROUND_FAILED("background", frame=frame, why=why)
        warn_once(f"{tag}: {reason.text}")
        self._store.note(reason.event("error", tag, key))

    def _give_up(self, search: Search, why: str) -> None:
        subject = f"{search.tag}: {frame_name(search.frame)} stays uncompiled"
        warn_once(f"{subject}: {why}", topic=subject)


def _forget_all() -> None:
    global _turn
    _children.clear()
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_forget_all)
