"""Point the tracebacks of stored bytecode at where its source is now.

A hit survives comments, layout and a moved file, as they leave a function's instructions the same. So the n-th
instruction of the stored function and of the live one tell where each position in the source has gone.
"""

from __future__ import annotations

from types import CodeType
from typing import Any

from magicache.artifacts.records import Lines
from magicache.cpython.line_tables import encode_positions
from magicache.cpython.names import codes_in

# From an old file and a position, or a line alone, to the new ones. A position is as `co_positions` gives it.
Moves = dict[tuple[str, Any], tuple[str, Any]]


def moves(stored: list[Lines], own: CodeType, values: list[Any]) -> Moves:
    """Return where each position in the stored source is now, or an empty dict if nothing has moved.

    `own` is the frame's code, and `values` has the live value of each source.
    """
    found: Moves = {}
    for lines in stored:
        live = own if lines.source is None else getattr(values[lines.source], "__code__", values[lines.source])
        codes = list(codes_in(live))
        if (lines.file, lines.tables) == (live.co_filename, [(c.co_firstlineno, c.co_linetable) for c in codes]):
            continue
        for (first, table), code in zip(lines.tables, codes, strict=False):
            before = code.replace(co_firstlineno=first, co_linetable=table)
            found.setdefault((lines.file, first), (code.co_filename, code.co_firstlineno))
            for old, new in zip(before.co_positions(), code.co_positions(), strict=False):
                if old[0] and new[0]:
                    found[lines.file, old] = (code.co_filename, new)
                    found.setdefault((lines.file, old[0]), (code.co_filename, new[0]))
    return found


def moved(code: CodeType, moves: Moves) -> CodeType:
    """Return the code with its file and its positions updated, and likewise the code nested in it."""
    if not moves:
        return code
    file, first = moves.get((code.co_filename, code.co_firstlineno), (code.co_filename, code.co_firstlineno))
    table = bytes(encode_positions(first, (_position(code.co_filename, old, moves) for old in code.co_positions())))
    constants = tuple(moved(c, moves) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=file, co_firstlineno=first, co_linetable=table, co_consts=constants)


def _position(file: str, old: tuple[object, ...], moves: Moves) -> tuple[Any, ...]:
    if (file, old) in moves:
        return moves[file, old][1]
    if (file, old[0]) in moves:  # an instruction of Dynamo's own
        return (moves[file, old[0]][1],) * 2 + (None, None)
    return old
