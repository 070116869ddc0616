"""What magicache uses of the objects that Dynamo hands it. torch's own classes for them are private, and change."""

from __future__ import annotations

from collections.abc import Callable
from types import CellType, CodeType
from typing import Any, Protocol

Function = Callable[..., Any]  # one of torch's or of the program's, which is only passed its arguments
Program = Callable[[list[Any]], Any]  # a lowered graph. It empties the list, so that inputs can be freed early
DynamosState = tuple[Any, ...]  # what torch gives a frame callback besides the frame: its cache entries and counters


class Backend(Protocol):
    """A backend as torch.compile wraps it, with two attributes of ours."""

    compiler_name: str
    builtin: str  # `inductor`, `aot_eager` or `eager`; empty for any other
    level: str  # of x86-64, if its kernels are built for one

    def __call__(self, module: object, inputs: list[Any]) -> Function: ...
    def reset(self) -> None: ...


class Frame(Protocol):
    """A call that is about to start."""

    f_code: CodeType
    f_locals: dict[str, Any]
    f_globals: dict[str, Any]
    f_builtins: dict[str, Any]
    closure: tuple[CellType, ...] | None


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
        """Its kind, such as TENSOR_MATCH."""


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
