"""Count the calls of an entry point by their signatures, at a cost that a later call does not notice.

Note [Sampling calls]
Describing a call takes from 20 µs to a millisecond. So after the first calls of a process, only so many are described
that this takes 0.3% of the time, and each stands for the calls since the one before it:

    requests 10 ms apart, with two tensors    # each is described
    a loop that calls every 30 µs             # about one call in 300 is

A call that has to search the store is always described, since it may be the only one that needs its variant.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import json
import os
import time
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from magicache.cpython.names import script_as_module
from magicache.errors import log, raise_if_fatal
from magicache.fingerprint.public import PublicText
from magicache.runtime.calls.describing import Description
from magicache.runtime.calls.log import call_log
from magicache.runtime.calls.signature import CallSignature, Modes
from magicache.runtime.weightless import builds
from magicache.store import Store

_FIRST_CALLS, _SECONDS_FOR_FIRST_CALLS = 200, 0.05
_SHARE_OF_TIME = 0.003
_LONGEST_GAP = 2000  # calls
_SHORTEST_CALL = 1e-6  # seconds
_as_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Replay(Protocol):
    """A recorded call that is being made again, and so is not recorded."""

    dynamic_dims: list[tuple[torch.Tensor, int]]

    def on_search(self) -> None:
        """Note that no variant in this process serves one of its frames."""


replay: contextvars.ContextVar[Replay | None] = contextvars.ContextVar("replay", default=None)


class Recorder:
    """Records the calls of one entry point. See Note [Sampling calls]."""

    def __init__(
        self, store: Store | None, tag: str, function: Any, skipped: int, is_method: bool, recipe: object
    ) -> None:
        """The first `skipped` arguments are not the user's, and with `is_method` the next is the object.

        `recipe` tells a build how to compile the function, if a library does that only once it is called.
        Without a store, nothing is recorded.
        """
        self._store, self._tag, self._function = store, tag, function
        self._skipped, self._is_method = skipped, is_method
        self._origin = {"script": script_as_module()} | ({"recipe": recipe} if recipe else {})
        self._public: PublicText | None = None
        self._calls, self._gap = 0, 1 if store else float("inf")  # since the last sample, and until the next
        self._samples, self._seconds, self._last = 0, 0.0, 0.0

    def count(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Count a call that is about to be made. Return its signature if it is a sample, or else an empty string."""
        self._calls += 1
        if self._calls < self._gap:
            return ""
        calls, self._calls, began = max(self._calls, 1), 0, time.thread_time()
        if not self._store or builds or replay.get():
            return ""
        signature = ""
        with _or_else_not_recorded():
            try:
                signature, calls_log = self._describe(args, kwargs), call_log(self._store, self._tag)
                calls_log.add(signature, calls, is_needed=False)
            finally:
                self._choose_gap(calls, began)
            calls_log.write_if_due()
        return signature

    def note_search(self, signature: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Record that a call has to search the store. `signature` is what `count` returned for it."""
        if not self._store or builds:
            return
        with _or_else_not_recorded():
            uncounted, calls_log = 0 if signature else 1, call_log(self._store, self._tag)
            self._calls -= uncounted
            calls_log.add(signature or self._describe(args, kwargs), uncounted, is_needed=True)
            calls_log.write_if_due()

    def _choose_gap(self, calls: int, began: float) -> None:
        now = time.perf_counter()
        cost, per_call = time.thread_time() - began, max(now - self._last, _SHORTEST_CALL) / calls
        self._samples, self._last = self._samples + 1, now
        self._seconds += cost if self._samples > 1 else 0.0  # the first reads source files
        if self._samples >= _FIRST_CALLS or self._seconds > _SECONDS_FOR_FIRST_CALLS:
            chance = 0.5 + os.urandom(1)[0] / 255  # so that calls which take turns are all seen
            self._gap = min(cost / (_SHARE_OF_TIME * per_call), _LONGEST_GAP) * chance

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Return the signature of a call as JSON."""
        args, owner = args[self._skipped :], owner_of_call(self._function)
        if self._is_method:
            owner, args = args[0], args[1:]
        self._public = self._public or _public_text(self._function, owner)
        described = Description(self._public).of(CallSignature(args, kwargs, Modes.current()))
        if isinstance(owner, torch.nn.Module):
            described["owner"] = {"module": type(owner).__qualname__, "training": owner.training is True}
        return _as_json(described | self._origin)


@contextlib.contextmanager
def _or_else_not_recorded() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_fatal(error)
        log.debug("a call is not recorded", exc_info=True)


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
