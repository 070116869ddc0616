"""Write the table by which a code object knows the place in the source of each instruction."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

_FULL_ENTRY, _NO_POSITION = 0xF0, 0xF8  # each for one instruction; see CPython's InternalDocs/code_objects.md


def encode_positions(previous: int, positions: Iterator[tuple[Any, ...]]) -> Iterator[int]:
    """Yield the bytes of a `co_linetable` for these positions. `previous` is the line that it counts from."""
    for line, last_line, *columns in positions:
        yield _NO_POSITION if line is None else _FULL_ENTRY
        if line is not None:
            step, previous = line - previous, line
            numbers = [abs(step) * 2 + (step < 0), max((last_line or line) - line, 0)]
            for number in numbers + [0 if column is None else column + 1 for column in columns]:
                while number >= 64:
                    yield 64 | number & 63
                    number >>= 6
                yield number
