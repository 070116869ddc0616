"""Store what a backend has put around its compiled pieces, as those of serving stacks do.

Note [A backend's own result]
What the backend made is copied, and what was there before the compile is found again in the process that loads it:

    compiled = compile_fx(piece, examples)                  # stored as a graph
    return lambda *args: compiled(*args, scale=self.scale)  # copied, with the `self` of the later process

A hit does not run the backend. So a result that may read what the backend wrote elsewhere is not stored.
"""

from __future__ import annotations

import enum
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from magicache.artifacts import pickling, unpickling
from magicache.capture.untraced.uses import Uses
from magicache.cpython.names import class_name, codes_in, reference
from magicache.cpython.wrappers import functions_in
from magicache.errors import Unportable
from magicache.state import operators
from magicache.state.owners import is_programs
from magicache.torch_compat import private
from magicache.torch_compat.compiler.aot_autograd import entry_of

_PLAIN = (
    *(type, enum.Enum, range, slice, dict, functools.partial, operator.itemgetter),
    *(torch.dtype, torch.device, torch.Size),
    *(types.ModuleType, types.CodeType, types.MethodType, types.BuiltinFunctionType, types.MethodDescriptorType),
    *(fx.Node, unpickling.NodeName, torch.memory_format, torch.layout, *operators.OPERATORS),
)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_COMPILES_LATER = frozenset({"meta", "compile", "compile_fx", "standalone_compile", "aot_autograd"})


def copy_of(
    result: object, entries: list[Any], uses: Uses, checked: Callable[[fx.GraphModule], object], secrets: set[str]
) -> bytes:
    """Pickle what a backend returned, or raise Unportable.

    The pickle is loaded with the callables of `entries`, by their index, as its own globals.
    """
    copier = _Copier(entries, uses, checked, secrets)
    data = copier.dumps(result)
    if len(copier.reached) < len(entries):
        raise Unportable("its backend keeps a compiled piece outside what it returns")
    if copier.reaches_the_program and uses.has_written:
        raise Unportable("what its backend returns may read state that the backend sets, and a hit would not set it")
    if copier.has_graph and not _COMPILES_LATER.isdisjoint(copier.names):
        raise Unportable("what its backend returns keeps a graph to compile it later")
    for text in sorted(copier.hashed, key=repr):
        uses.reads.require_text(text)
    return data


class _Copier(pickling.Pickler):
    def __init__(
        self, entries: list[Any], uses: Uses, checked: Callable[[fx.GraphModule], object], secrets: set[str]
    ) -> None:
        super().__init__({}, secrets)
        self.numbers = {id(entry): number for number, entry in enumerate(entries)}
        self.reads, self.checked = uses.reads, checked
        self.outside_cells = {id(cell) for function in self.reads.functions() for cell in function.__closure__ or ()}
        self.reached: set[int] = set()
        self.names: set[str] = set()  # that its code uses
        self.reaches_the_program = self.has_graph = False

    def persistent_id(self, value: object) -> Any:
        is_named_function = type(value) is types.FunctionType and reference(value)
        is_named = is_named_function or isinstance(value, type | types.ModuleType)
        if is_named or pickling.module_of(value) or not self.reads.has_path(value):
            self.reaches_the_program |= bool(is_named) and is_programs(value)
            return super().persistent_id(value)
        self.reaches_the_program = True
        return unpickling.KEPT + self.reads.keep(value)

    def reducer_override(self, value: object) -> Any:
        if (number := self.numbers.get(id(entry_of(value)))) is not None:
            self.reached.add(number)
            return operator.getitem, (self.own_globals, number)
        if isinstance(value, types.FunctionType):
            return NotImplemented if reference(value) else self._function(value)
        if isinstance(value, types.CellType):
            if id(value) in self.outside_cells:
                raise Unportable("what its backend returns shares a variable with the code around the backend")
            return super().reducer_override(value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, fx.GraphModule):
            return getattr, (value.__self__, "forward" if value.__name__.endswith("forward") else value.__name__)
        if isinstance(value, fx.GraphModule):
            is_customized = "forward" in vars(value) or private.has_hooks(value)
            if is_customized or value.code != value.graph.python_code("self").src:
                raise Unportable("what its backend returns has a graph module that does more than its graph says")
            self.has_graph = True
            self.checked(value)
        elif is_programs(type(value)) and not isinstance(value, torch.Tensor):
            methods = (method for cls in type(value).__mro__ if is_programs(cls) for method in vars(cls).values())
            functions = (each for method in methods for each in functions_in(method) if each.__name__ != "__init__")
            for function in functions:
                self.names.update(*(code.co_names for code in codes_in(function.__code__)))
        elif not isinstance(value, _PLAIN):
            raise Unportable(f"what its backend returns holds a {class_name(type(value))}")
        return super().reducer_override(value)

    def _function(self, function: types.FunctionType) -> Any:
        if pickling.module_of(function.__globals__) is None:
            raise Unportable("what its backend returns holds a function that belongs to no module")
        names = {name for code in codes_in(function.__code__) for name in code.co_names}
        used = (function.__globals__[name] for name in names & function.__globals__.keys())
        if is_programs(function):
            self.names |= names
            self.reaches_the_program |= any(is_programs(each) or not isinstance(each, _CODE) for each in used)
        copied = getattr(getattr(function, "__wrapped__", None), "__dict__", {})  # by functools.wraps
        own = {name: value for name, value in vars(function).items() if name not in copied}
        return pickling.copy_of_function(function, function.__globals__, own)
