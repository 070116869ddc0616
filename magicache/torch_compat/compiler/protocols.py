"""What magicache uses of the compiler's objects during a compile. torch's classes for them are private, and change."""

from __future__ import annotations

from collections.abc import Collection
from types import CodeType
from typing import Any, Protocol


class Source(Protocol):
    """Where Dynamo found a value. Its `name` is an expression, such as `L['self'].weight`."""

    name: str
    base: Source  # only of one that goes on from another
    member: str  # only of an attribute
    guard_source: Any  # an enum that says what it starts from

    def is_dict_key(self) -> bool: ...


class Guard(Protocol):
    name: str
    originating_source: Source
    create_fn: Any
    code_list: list[str] | None

    def create_fn_name(self) -> str:
        """Return the kind of the guard, such as TENSOR_MATCH."""


class Variable(Protocol):
    """Stands for a value during a trace. Asking a lazy one for more than `unwrap` makes Dynamo add guards."""

    source: Source | None  # None for one that the trace made
    mutation_type: object
    value: Any  # only of a constant, or of one that holds its object

    def unwrap(self) -> Variable: ...
    def is_realized(self) -> bool: ...
    def is_python_constant(self) -> bool: ...
    def as_python_constant(self) -> Any: ...
    def python_type(self) -> type: ...


class Instruction(Protocol):
    opname: str
    offset: int
    arg: int
    argval: str  # only of one that names something


class SideEffects(Protocol):
    id_to_variable: dict[int, Variable]  # by the id of the real object


class OutputGraph(Protocol):
    """All that the trace of a frame has gathered so far."""

    guards: Collection[Guard]
    guard_on_key_order: set[Source]
    aotautograd_guards: list[object]
    traced_code: list[CodeType]
    installed_globals: set[str]
    input_source_to_sizes_strides: dict[Source, dict[str, object]]
    side_effects: SideEffects

    def mark_bytecode_tracing_stop(self) -> None: ...


class Translator(Protocol):
    """Traces one function: the frame itself, or a call that is inlined. torch's code calls it `tx`."""

    f_code: CodeType
    f_globals: dict[str, Any]
    stack: list[Variable]
    current_instruction: Instruction
    instructions: list[Instruction]
    instruction_pointer: int | None  # the index of the next one
    lineno: int
    output: OutputGraph

    def calc_package(self) -> str: ...


class VariableBuilder(Protocol):
    source: Source


class GuardBuilder(Protocol):
    f_code: CodeType


class GuardManager(Protocol):
    output_graph: OutputGraph
