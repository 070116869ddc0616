"""Run a command with its torch.compile calls cached, and learn what the cache did in all its processes."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from magicache import report
from magicache.cli import failures
from magicache.store.records import Event

_HOOK = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Outcome:
    code: int  # negative for the signal that ended it
    seconds: float
    events: list[Event]
    signalled: bool  # we were sent a signal meanwhile

    def counters(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for event in self.events:
            total.update(report.increments(event))
        return total


def launch(command: Sequence[str], environ: Mapping[str, str], output: IO[bytes] | None = None) -> Outcome:
    """Wait for the command, passing signals on to it. With `output`, all that it prints goes there."""
    with tempfile.NamedTemporaryFile(prefix="magicache-events-") as events:
        ours = {
            "MAGI_COMPILE_AOT": environ.get("MAGI_COMPILE_AOT", "").strip() or "1",
            "PYTHONPATH": os.pathsep.join(filter(None, (_HOOK, environ.get("PYTHONPATH")))),
            "_MAGICACHE_EVENTS": events.name,
        }
        began = time.monotonic()
        try:
            child = subprocess.Popen(command, env={**environ, **ours}, stdout=output, stderr=output, close_fds=False)
        except FileNotFoundError:
            raise failures.Failure(f"{command[0]}: command not found", failures.NO_SUCH_COMMAND) from None
        except OSError as error:
            hint = f"; try `python {command[0]}`" if command[0].endswith(".py") else ""
            raise failures.Failure(f"{command[0]}: {error.strerror}{hint}", failures.CANNOT_EXECUTE) from None
        with _passing_signals_to(child) as received:
            code = child.wait()
        return Outcome(code, time.monotonic() - began, list(_parse(events)), bool(received))


def _parse(lines: IO[bytes]) -> Iterator[Event]:
    for line in lines:
        with suppress(ValueError, TypeError):  # cut short by a full disk
            yield Event(**json.loads(line))


@contextmanager
def _passing_signals_to(child: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    received: list[int] = []

    def pass_on(number: int, frame: Any) -> None:
        received.append(number)
        # The terminal sends Ctrl-C to the child too, and a second one would cut its clean-up short.
        if not (number in _FROM_THE_KEYBOARD and _in_the_foreground()):
            child.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
