"""What magicache uses of the objects that Dynamo hands it. torch's own classes for them are private, and change."""

from __future__ import annotations

from collections.abc import Callable
from types import CellType, CodeType
from typing import Any, Protocol

Function = Callable[..., Any]  # one of torch's or of the program's, which is only passed its arguments
BoxedFunction = Callable[[list[Any]], Any]  # a lowered graph. It empties the list, so that inputs can be freed early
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
