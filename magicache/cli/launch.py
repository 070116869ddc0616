"""Run a command with its torch.compile calls cached, and learn what the cache did in all its processes."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from magicache import startup
from magicache.cli import failures
from magicache.store import counters
from magicache.store.events import EventLog
from magicache.store.folder import Folder
from magicache.store.journal import RUN_LOG_VARIABLE
from magicache.store.records import Event

_SITECUSTOMIZE_FOLDER = os.path.dirname(os.path.abspath(startup.__file__))
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_SIGNALS_PASSED_ON = (*_KEYBOARD_SIGNALS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Outcome:
    """How a command ended, and what the cache did in its processes."""

    code: int  # negative for the signal that ended it
    seconds: float
    counts: counters.ModelStats
    events: list[Event]
    signalled: bool  # we were sent a signal meanwhile


def launch(command: Sequence[str], environ: Mapping[str, str], output: IO[bytes] | None = None) -> Outcome:
    """Wait for the command, passing signals on to it. With `output`, all that it prints goes there."""
    with tempfile.TemporaryDirectory(prefix="magicache-run-", ignore_cleanup_errors=True) as log:
        ours = {
            "MAGI_COMPILE_AOT": environ.get("MAGI_COMPILE_AOT", "").strip() or "1",
            "PYTHONPATH": os.pathsep.join(filter(None, (_SITECUSTOMIZE_FOLDER, environ.get("PYTHONPATH")))),
            RUN_LOG_VARIABLE: log,
        }
        began = time.monotonic()
        code, signalled = _wait_passing_signals_on(lambda: _start(command, {**environ, **ours}, output))
        seconds = time.monotonic() - began
        models, events, *_ = EventLog(Folder(log, shared=False)).read()
    return Outcome(code, seconds, counters.total(models.values()), [event for _, event in events], signalled)


def _start(command: Sequence[str], environ: Mapping[str, str], output: IO[bytes] | None) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=environ, stdout=output, stderr=output, close_fds=False)
    except FileNotFoundError:
        raise failures.Failure(f"{command[0]}: command not found", failures.NO_SUCH_COMMAND) from None
    except OSError as error:
        hint = f"; try `python {command[0]}`" if command[0].endswith(".py") else ""
        raise failures.Failure(f"{command[0]}: {error.strerror}{hint}", failures.CANNOT_EXECUTE) from None


def _wait_passing_signals_on(start: Callable[[], subprocess.Popen[bytes]]) -> tuple[int, bool]:
    """Start the child and wait for it. Returns its exit code, and whether we were sent a signal.

    A signal that comes while the child starts is passed on afterwards.
    """
    child = None
    early: list[int] = []
    signalled = False

    def pass_on(number: int, frame: object) -> None:
        nonlocal signalled
        signalled = True
        if child is None:
            early.append(number)
        # The terminal sends Ctrl-C to the child too, and a second one would cut its clean-up short.
        elif not (number in _KEYBOARD_SIGNALS and _in_the_foreground()):
            child.send_signal(number)

    # What is ignored, as under nohup, must stay so for the child.
    before = {n: signal.signal(n, pass_on) for n in _SIGNALS_PASSED_ON if signal.getsignal(n) != signal.SIG_IGN}
    try:
        child = start()
        for number in early:
            child.send_signal(number)
        return child.wait(), signalled
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
