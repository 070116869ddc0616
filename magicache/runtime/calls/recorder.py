"""Count the calls of an entry point by their signatures, at a cost that a later call does not notice.

Note [Sampling calls]
Describing a call takes from 20 µs to a millisecond. So after the first calls of a process, only so many are described
that this takes 0.3% of the time, and each stands for the calls since the one before it:

    requests 10 ms apart, with two tensors    # each is described
    a loop that calls every 30 µs             # about one call in 300 is

A call that has to search the store is always described, since it may be the only one that needs its variant.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
import json
import os
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch

from magicache.cpython.names import script_as_module
from magicache.errors import log, raise_if_fatal
from magicache.fingerprint.public import PublicText
from magicache.runtime.calls.describing import Description, family_of
from magicache.runtime.calls.signature import CallSignature, Modes
from magicache.runtime.weightless import builds
from magicache.store import Store
from magicache.store.calls import MAX_SIGNATURES, Calls, OwnRecord, added_up, within_limits
from magicache.store.remote.exit_hook import ExitHook

_FIRST_CALLS, _SECONDS_FOR_FIRST_CALLS = 200, 0.05
_SHARE_OF_TIME = 0.003
_LONGEST_GAP = 2000  # calls
_SECONDS_BETWEEN_WRITES, _SECONDS_BETWEEN_UPLOADS = 10.0, 300.0
_as_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Replay(Protocol):
    """A recorded call that is being made again, and so is not recorded."""

    dynamic_dims: list[tuple[torch.Tensor, int]]

    def on_search(self) -> None:
        """Note that no variant in this process serves one of its frames."""


replay: contextvars.ContextVar[Replay | None] = contextvars.ContextVar("replay", default=None)


class Recorder:
    """Records the calls of one entry point. See Note [Sampling calls]."""

    def __init__(self, log: CallLog | None, function: Any, skipped: int, is_method: bool, recipe: object) -> None:
        """The first `skipped` arguments are not the user's, and with `is_method` the next is the object.

        `recipe` tells a build how to compile the function, if a library does that only once it is called.
        """
        self._log, self._function, self._skipped, self._is_method = log, function, skipped, is_method
        self._origin = {"script": script_as_module()} | ({"recipe": recipe} if recipe else {})
        self._public: PublicText | None = None
        self._calls, self._gap = 0, 1 if log else float("inf")  # since the last sample, and until the next
        self._samples, self._seconds, self._last = 0, 0.0, 0.0

    def count(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Count a call that is about to be made. Return its signature if it is a sample, or else an empty string."""
        self._calls += 1
        if self._calls < self._gap:
            return ""
        calls, self._calls, began = self._calls, 0, time.thread_time()
        signature = self._describe(args, kwargs)
        if self._log and signature:
            self._log.add(signature, calls, is_needed=False)
        self._choose_gap(calls, began)
        if self._log:
            self._log.write_if_due()
        return signature

    def note_search(self, signature: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Record that a call has to search the store. `signature` is what `count` returned for it."""
        is_counted = bool(signature)
        if self._log and (signature := signature or self._describe(args, kwargs)):
            self._calls -= not is_counted
            self._log.add(signature, 0 if is_counted else 1, is_needed=True)
            self._log.write_if_due()

    def _choose_gap(self, calls: int, began: float) -> None:
        now = time.perf_counter()
        cost, per_call = time.thread_time() - began, (now - self._last) / calls
        self._samples, self._last = self._samples + 1, now
        self._seconds += cost if self._samples > 1 else 0.0  # the first reads source files
        if self._samples >= _FIRST_CALLS or self._seconds > _SECONDS_FOR_FIRST_CALLS:
            chance = 0.5 + os.urandom(1)[0] / 255  # so that calls which take turns are all seen
            self._gap = min(cost / (_SHARE_OF_TIME * per_call), _LONGEST_GAP) * chance

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Return the signature of a call as JSON, or an empty string if the call is not to be recorded."""
        if builds or replay.get():
            return ""
        try:
            args, owner = args[self._skipped :], owner_of_call(self._function)
            if self._is_method:
                owner, args = args[0], args[1:]
            self._public = self._public or _public_text(self._function, owner)
            described = Description(self._public).of(CallSignature(args, kwargs, Modes.current()))
            if isinstance(owner, torch.nn.Module):
                described["owner"] = {"module": type(owner).__qualname__, "training": owner.training is True}
            return _as_json(described | self._origin)
        except Exception as error:
            raise_if_fatal(error)
            log.debug("a call is not recorded", exc_info=True)
            return ""


def owner_of_call(function: Any) -> Any:
    """Return the object that a compiled callable belongs to: itself if it is a module, or that of a bound method."""
    return function if isinstance(function, torch.nn.Module) else getattr(function, "__self__", None)


def _public_text(function: Any, owner: object) -> PublicText:
    public = PublicText()
    for each in (function, inspect.getattr_static(type(owner), "forward", None)):
        if code := getattr(inspect.unwrap(each), "__code__", None) if inspect.isroutine(each) else None:
            public.add_code(code)
    public.add_class(type(owner))
    return public


class CallLog:
    """Holds the calls of all entry points with one tag until they are written to the store."""

    def __init__(self, store: Store, tag: str) -> None:
        self._store, self._tag = store, tag
        self._pid = 0

    def _set_up_process(self) -> None:
        """Set up what belongs to one process. A forked child must not count its parent's calls again."""
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._own = OwnRecord(self._store.local, self._tag)
        self._pending: dict[str, Calls] = {}
        self._known = self._store.recorded_signatures(self._own)
        self._has_news = False
        self._written = self._uploaded = time.monotonic()
        self._next_news = 0.0  # the time from which a new signature may be written
        self._exit_hook = ExitHook(self._write_at_exit)

    def add(self, signature: str, times: int, is_needed: bool) -> None:
        if self._pid != os.getpid():
            self._set_up_process()
        self._exit_hook.arm()
        with self._lock:
            known = self._pending.get(signature) or Calls(signature, family_of(signature), 0, 0.0, False)
            needed = known.needed or is_needed
            self._pending[signature] = Calls(signature, known.family, known.times + times, time.time(), needed)
            if signature not in self._known and (is_needed or len(self._known) < MAX_SIGNATURES):
                self._has_news = True
                self._next_news = 0.0 if is_needed else self._next_news
            if len(self._pending) > 2 * MAX_SIGNATURES:
                self._pending = {each.signature: each for each in within_limits(added_up(self._pending.values()))}

    def write_if_due(self) -> None:
        """Write new signatures soon, since the process may be killed, and new counts now and then."""
        if self._pid != os.getpid():
            return
        now = time.monotonic()
        if (self._has_news and now >= self._next_news) or now - self._written > _SECONDS_BETWEEN_WRITES:
            self.write(self._has_news or now - self._uploaded > _SECONDS_BETWEEN_UPLOADS)

    def write(self, uploads: bool) -> None:
        if self._pid != os.getpid():
            return
        with self._lock:
            began, pending, self._pending = time.monotonic(), self._pending, {}
            if pending:
                record = self._store.add_calls(self._own, list(pending.values()), uploads)
                self._known = {row[0] for row in record.details.calls}
            self._has_news, self._written = False, time.monotonic()
            self._uploaded = self._written if uploads else self._uploaded
            pause = min((self._written - began) / _SHARE_OF_TIME, _SECONDS_BETWEEN_WRITES)
            self._next_news = self._written + pause

    def _write_at_exit(self) -> None:
        self.write(uploads=self._store.has_open_remote)  # Python starts no thread while it exits
        self._store.flush()


call_log: Callable[[Store, str], CallLog] = functools.cache(CallLog)
