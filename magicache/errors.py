"""Our exceptions and warnings, and the rule for which exceptions a cache may never swallow."""

from __future__ import annotations

import atexit
import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator

log = logging.getLogger("magicache")
_warned: dict[str, object] = {}
_repeats: Counter[int] = Counter()  # by process
_MIN_REPEATS_TO_REPORT = 10


class MagicacheError(Exception):
    """Base class of the errors that magicache raises."""


class ConfigError(MagicacheError, ValueError):
    """An argument or a setting is wrong."""


class CacheMissError(MagicacheError, RuntimeError):
    """Something would have to be compiled or traced, and MAGICACHE_ON_MISS forbids that."""


class NeedsWeightsError(MagicacheError, RuntimeError):
    """A build without weights has met code that depends on their values."""


class Damaged(MagicacheError):
    """Stored bytes are missing, or fail their checksum or signature."""


class Unportable(MagicacheError):
    """Something has no meaning outside this process, so what depends on it cannot be stored."""


def is_fatal(error: BaseException) -> bool:
    """Say whether `error` is, or wraps, a failed assertion, a refused miss, a lack of memory or an interrupt."""
    return is_emergency(error) or any(isinstance(link, AssertionError | CacheMissError) for link in _causes(error))


def is_emergency(error: BaseException) -> bool:
    """Say whether `error` is, or wraps, a lack of memory or an interrupt. Such an error says nothing about the code."""
    return any(not isinstance(link, Exception) or _is_out_of_memory(link) for link in _causes(error))


def raise_if_fatal(error: BaseException) -> None:
    if is_fatal(error):
        raise error


def raise_if_emergency(error: BaseException) -> None:
    """Raise `error` if it is a lack of memory or an interrupt.

    This is for code that repeats a read of the program's, where a failed assertion is an answer like any other.
    """
    if is_emergency(error):
        raise error


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and all that it wraps.

    `__context__` is left out: a fault met while the user handles an AssertionError is still only a fault.
    """
    seen: set[int] = set()
    pending: list[object] = [error]
    while pending:
        link = pending.pop()
        if isinstance(link, BaseException) and id(link) not in seen:
            seen.add(id(link))
            yield link
            pending += [link.__cause__, getattr(link, "inner_exception", None)]


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError) or any(cls.__name__ == "OutOfMemoryError" for cls in type(error).__mro__):
        return True
    return isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory", "OutOfMemoryError")
    )


def warn_once(message: str, *, topic: str | None = None, is_counted: bool = False) -> None:
    """Log a warning, unless this process has already given it, or another on the same `topic`.

    With `is_counted`, one line at exit says how often such warnings were held back.
    """
    mine = object()
    if _warned.setdefault(topic or message, mine) is mine:  # setdefault is atomic, so no lock is needed
        log.warning("%s", message)
    elif is_counted:
        _repeats[os.getpid()] += 1


@atexit.register
def _report_repeats() -> None:
    if (count := _repeats[os.getpid()]) >= _MIN_REPEATS_TO_REPORT:
        log.warning("the faults above came %d more times; MAGICACHE_LOG=debug shows each", count)


def plain(text: str) -> str:
    """Escape control characters, so that stored text cannot send commands to a terminal or fake a line of a log."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _made_plain(record: logging.LogRecord) -> bool:
    record.msg, record.args = plain(record.getMessage()), ()
    return True


class _Stderr(logging.Handler):
    """Prints only while the application has no handler of its own, so that no line appears twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) > 1 or (log.propagate and logging.root.handlers):
            return
        try:
            sys.stderr.write(f"magicache: {record.levelname.lower()}: {record.getMessage()}\n")
        except Exception:
            self.handleError(record)


log.addHandler(_Stderr())
log.addFilter(_made_plain)
