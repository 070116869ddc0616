"""Have Python report each call of a function that is not a library's, and each instruction in it.

From Python 3.12, `sys.monitoring` does that at no cost to other code. Python 3.11 has only `sys.settrace`, under which
all code runs about half as fast. So the events can be switched on and off, and are on only where they may be needed.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, Protocol

from magicache.cpython.interpreter import have_run_in_311
from magicache.cpython.undo import undoing

Switch = Callable[[bool], None]
_NO_FREE_TOOL = "other tools use all of sys.monitoring"
_have_run: dict[int, CodeType] = {}


class Listener(Protocol):
    """Receives the events of the code that is observed."""

    def is_library(self, path: str) -> bool:
        """Say whether the code in this file is a library's, of which it only matters whether it has run."""

    def on_start(self, frame: FrameType) -> bool:
        """Note that a frame starts or resumes, and say whether its instructions are wanted."""

    def on_instruction(self, frame: FrameType) -> None: ...

    def on_lost(self, why: str) -> None:
        """Note that some events may not arrive, and why."""


@contextlib.contextmanager
def _by_settrace(listener: Listener) -> Iterator[Switch]:
    libraries: set[str] = set()
    outer: Any = sys.gettrace()
    expected = outer
    known_to_outer: list[FrameType] = []  # the frames that were running when its events stopped

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        if outer:
            frame.f_trace = None  # a generator that it has traced before would report a return and no call
        if (path := frame.f_code.co_filename) in libraries:
            return None
        if listener.is_library(path):
            libraries.add(path)
        elif listener.on_start(frame):
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            return on_event
        return None

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if event == "opcode":
            listener.on_instruction(frame)
        elif event == "return":  # a generator may be resumed under another listener
            frame.f_trace = None

    def switch(is_on: bool) -> None:
        nonlocal expected
        if sys.gettrace() is not expected:
            listener.on_lost("a debugger or a profiler took over Python's trace function")
        elif is_on:
            if outer and not known_to_outer:
                known_to_outer.extend(_stack(sys._getframe()))
            sys.settrace(expected := on_call)
        elif not known_to_outer:
            sys.settrace(expected := outer)
        else:
            sys.settrace(expected := None)
            new = _frames_after(known_to_outer, _stack(sys._getframe()))
            if all(frame.f_trace is not on_event for frame in new):  # otherwise this is a pause inside observed code
                known_to_outer.clear()
                # A tool such as coverage.py keeps a stack, so it must hear of each call whose return it will hear of.
                for frame in new:
                    frame.f_trace = outer(frame, "call", None)
                sys.settrace(expected := outer)

    try:
        yield switch
    finally:
        switch(False)


def _stack(frame: FrameType) -> list[FrameType]:
    """Return a frame and its callers, the outermost first."""
    return [each for each, _ in traceback.walk_stack(frame)][::-1]


def _frames_after(earlier: list[FrameType], now: list[FrameType]) -> list[FrameType]:
    """Return the frames of the stack `now` that follow those which it has in common with an earlier one."""
    pairs = itertools.takewhile(lambda pair: pair[0] is pair[1], zip(earlier, now, strict=False))
    return now[len([*pairs]) :]


@contextlib.contextmanager
def _by_monitoring(listener: Listener) -> Iterator[Switch]:
    monitoring: Any = sys.monitoring  # type: ignore[attr-defined]
    events, thread, is_on = monitoring.events, get_ident(), False
    codes: list[CodeType] = []
    tool = next((tool for tool in (4, 3) if monitoring.get_tool(tool) is None), None)  # the other ids are reserved

    def on_start(code: CodeType, offset: int) -> Any:
        if listener.is_library(code.co_filename):
            _have_run[id(code)] = code
            return monitoring.DISABLE
        is_wanted = is_on and get_ident() == thread and listener.on_start(sys._getframe(1))
        if is_wanted and not monitoring.get_local_events(tool, code):
            codes.append(code)
            follow(code)
        return None

    def follow(code: CodeType) -> None:
        """Ask for the instruction events of this code.

        CPython forgets a tool's instruction events when a second tool, such as a profiler, first meets the code.

        It does so only once, so a second tool is brought in for a moment at the start.
        """
        spare = next((other for other in range(5, -1, -1) if monitoring.get_tool(other) is None), None)
        if spare is None:
            listener.on_lost(_NO_FREE_TOOL)
            return
        with undoing() as undo:
            monitoring.use_tool_id(spare, "magicache")
            undo.callback(monitoring.free_tool_id, spare)
            undo.callback(monitoring.set_local_events, spare, code, 0)
            monitoring.set_local_events(spare, code, events.INSTRUCTION)
            monitoring.set_local_events(tool, code, events.INSTRUCTION)

    def on_instruction(code: CodeType, offset: int) -> None:
        if is_on and get_ident() == thread:
            listener.on_instruction(sys._getframe(1))

    def switch(on: bool) -> None:
        nonlocal is_on
        is_on = on

    def stop() -> None:
        monitoring.set_events(tool, 0)
        for code in codes:
            monitoring.set_local_events(tool, code, 0)
        monitoring.free_tool_id(tool)

    callbacks = {events.PY_START: on_start, events.PY_RESUME: on_start, events.INSTRUCTION: on_instruction}
    with undoing() as undo:
        if tool is not None:
            monitoring.use_tool_id(tool, "magicache")
            undo.callback(stop)
            for event, callback in callbacks.items():
                monitoring.register_callback(tool, event, callback)
                undo.callback(monitoring.register_callback, tool, event, None)
            monitoring.set_events(tool, events.PY_START | events.PY_RESUME)
        else:
            listener.on_lost(_NO_FREE_TOOL)
        yield switch


listening = _by_monitoring if sys.version_info >= (3, 12) else _by_settrace


def have_run(codes: list[CodeType]) -> Callable[[], list[bool]]:
    """Return a function that says which of these library functions may have run in a compile of this process."""
    if sys.version_info >= (3, 12):
        return lambda: [id(code) in _have_run for code in codes]
    return have_run_in_311(codes)
