"""Look into running Python frames: which function each runs, and the operands of its next instruction.

Python offers neither, so both are read from CPython's own record of a frame. Ask `is_layout_known` first.
"""

from __future__ import annotations

import abc
import ctypes
import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

NULL: Any = object()  # an empty slot of the stack, as beside a function that is called with no `self`
_WORD = 8
_RECORD = 3  # the word of a frame object that points to the record
# Release -> the words of the record that hold the function and the first local variable.
_LAYOUTS = {(3, 11): (0, 9), (3, 12): (2, 9), (3, 13): (2, 9), (3, 14): (2, 10)}
_HEIGHT_IN_311 = 8  # the word of the record that holds the height of the stack
_COUNTER_IN_311 = 52  # the byte of a code object at which its call counter starts
_FUNCTION, _LOCALS = _LAYOUTS.get(sys.version_info[:2], (0, 0))
_IS_STANDARD_BUILD = not (sysconfig.get_config_var("Py_GIL_DISABLED") or hasattr(sys, "gettotalrefcount"))
_MAY_BE_KNOWN = sys.implementation.name == "cpython" and sys.maxsize > 2**32 and _IS_STANDARD_BUILD and bool(_LOCALS)
_NEVER_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_word_at = ctypes.c_size_t.from_address


class Step(NamedTuple):
    """An instruction, with the facts about it that only the surrounding code shows."""

    name: str
    argument: Any
    height: int  # of the local variables and the stack, before it runs
    keywords: tuple[str, ...]  # of a call, where they are not on the stack
    is_update: bool  # it loads the target of `+=` or the like, or stores it
    is_result_unused: bool


@functools.cache
def is_layout_known() -> bool:
    """Say whether frames are laid out as we expect, by finding known objects in one. Only addresses are compared."""
    if not _MAY_BE_KNOWN:
        return False

    def addresses_in_caller() -> list[int]:
        record = _word_at(id(sys._getframe(1)) + _RECORD * _WORD).value
        return [_word_at(record + word * _WORD).value & ~1 for word in (_FUNCTION, _LOCALS, _LOCALS + 3)]

    def probe(local: object, operand: object, look: Callable[[], list[int]]) -> list[int]:
        return [operand, look()][1]  # type: ignore[return-value]  # `operand` is on the stack, above the three locals

    local, operand = object(), object()
    return probe(local, operand, addresses_in_caller) == [id(probe), id(local), id(operand)]


def function_of(frame: FrameType) -> FunctionType:
    """Return the function that a frame runs."""
    return _object_at(_word_at(id(frame) + _RECORD * _WORD).value + _FUNCTION * _WORD)


def operands(frame: FrameType, step: Step, count: int) -> list[Any]:
    """Return the top `count` values of the stack, the topmost last.

    A trace function must have stopped the frame at `step`.
    """
    record = _word_at(id(frame) + _RECORD * _WORD).value
    if sys.version_info >= (3, 12):
        height = step.height
    else:
        height = ctypes.c_int.from_address(record + _HEIGHT_IN_311 * _WORD).value
    return [_object_at(record + (_LOCALS + slot) * _WORD) for slot in range(max(height - count, 0), height)]


def have_run_in_311(codes: list[CodeType]) -> Callable[[], list[bool]]:
    """Return a function that says which of these code objects have run.

    Python 3.11 counts the first calls of each function, upward from -8, to know when to optimize it.
    """
    if not is_layout_known():
        return lambda: [True] * len(codes)
    counters = [ctypes.c_short.from_address(id(code) + _COUNTER_IN_311) for code in codes]
    return lambda: [counter.value != -8 for counter, _ in zip(counters, codes, strict=True)]


def virtual_subclasses(cls: type) -> list[type]:
    """Return the classes that were given to an abstract class's `register`."""
    return [each() for each in abc._get_dump(cls)[0]] if isinstance(cls, abc.ABCMeta) else []  # type: ignore[attr-defined]


def _object_at(address: int) -> Any:
    """Return the object in a slot of a frame, or NULL if it holds none.

    From Python 3.14 the lowest bit marks a borrowed reference, and both low bits mark a bare integer.
    """
    bits = _word_at(address).value
    return NULL if bits < 2 or bits & 3 == 3 else ctypes.cast(bits & ~1, ctypes.py_object).value


def steps_of(code: CodeType) -> dict[int, Step]:
    """Return the instructions of a code object, by the offset at which Python stops for each.

    Python 3.11 stops at the prefix of a long argument, and not at its instruction.
    """
    instructions = list(dis.get_instructions(code))
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    depths, prefixes, keywords = _depths(code, instructions), [], ()
    steps: dict[int, Step] = {}
    stored, loaded = (
        {(each.positions, each.argval) for each in instructions if each.opname.startswith(kinds) and each.positions}
        for kinds in (("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"), ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF"))
    )
    for index, each in enumerate(instructions):
        if each.opname == "EXTENDED_ARG":
            prefixes.append(each.offset)
            continue
        name, argument = each.opname, each.argval
        if name == "BINARY_OP" and each.argrepr == "[]":
            name = "BINARY_SUBSCR"
        before = [other.opname for other in instructions[max(index - 2, 0) : index]]
        is_update = (each.positions, argument) in stored & loaded and each.positions.col_offset is not None  # type: ignore[union-attr]
        is_update |= (name, before) in (("BINARY_SUBSCR", ["COPY", "COPY"]), ("STORE_SUBSCR", ["SWAP", "SWAP"]))
        is_unused = [other.opname for other in instructions[index + 1 : index + 2]] == ["POP_TOP"]
        step = Step(name, argument, variables + depths.get(each.offset, 0), keywords, is_update, is_unused)
        steps |= dict.fromkeys(prefixes[:1] if prefixes and sys.version_info < (3, 12) else [each.offset], step)
        prefixes = []
        if name in ("KW_NAMES", "CALL"):
            keywords = code.co_consts[each.arg or 0] if name == "KW_NAMES" else ()
    return steps


def _depths(code: CodeType, instructions: list[dis.Instruction]) -> dict[int, int]:
    """Return how many values are on the stack before each instruction.

    From Python 3.12 a running frame does not say.
    """
    position = {each.offset: index for index, each in enumerate(instructions)}
    is_sent_a_value = bool(code.co_flags & _RESUMABLE) and sys.version_info < (3, 13)
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending = [(0, int(is_sent_a_value)), *((entry.target, entry.depth + entry.lasti + 1) for entry in handlers)]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for each in instructions[position[offset] :]:
            if each.offset in depths:
                break
            depths[each.offset] = depth
            if each.opcode in dis.hasjrel:
                pending.append((each.argval, depth + dis.stack_effect(each.opcode, each.arg, jump=True)))
            if each.opname.startswith(_NEVER_FALL_THROUGH):
                break
            depth += dis.stack_effect(each.opcode, each.arg, jump=False)
    return depths
