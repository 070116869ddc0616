"""Reads of an object that Dynamo leaves unguarded: attributes that are missing or have no source, and its text."""

import argparse
import collections
import contextlib
import dis
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._dynamo.exc import ObservedAttributeError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import SuperVariable, TupleVariable

from magicache.capture import builtin_calls
from magicache.keys.names import home, is_library, is_library_file

HOLDERS = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace)  # library classes with the user's attributes
# Each finds its owner on top of the stack, and names the attribute itself.
_INSTRUCTIONS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "DELETE_ATTR")
_NAME_IS_IN_SOURCE = "attr" not in inspect.signature(GuardBuilder.HASATTR).parameters  # torch 2.11
_DYNAMO = torch._dynamo.__path__[0]


@dataclass
class Reads:
    # Accesses that failed, and the user's questions: the owner, where Dynamo holds the real one, and the name.
    asked: list[tuple[object, str]] = field(default_factory=list)
    named: set[str] = field(default_factory=set)  # given to `getattr` or `hasattr`, so perhaps spelt in no code
    printed: list[Any] = field(default_factory=list)  # sources of objects whose text was taken
    # Classes, functions and modules whose attribute Dynamo took for a constant, as it knew no source for it.
    baked: list[tuple[object, str]] = field(default_factory=list)

    def clear(self) -> None:
        self.asked, self.named, self.printed, self.baked = [], set(), [], []


@contextlib.contextmanager
def guarding_attributes(reads: Reads) -> Iterator[None]:
    load_builtin = InstructionTranslatorBase.load_builtin_from_argval

    def note(owner: Any, name: str) -> None:
        reads.asked.append((getattr(owner, "value", None), name))
        if owner.source:
            _guard_presence(owner.source, name)
        elif not is_library(home(holder := _holder(owner))):
            reads.baked.append((holder, name))

    def note_if_baked(tx: Any, owner: Any, name: str, results: list[Any]) -> None:
        if not any(result.source for result in results) and _has_value(tx, _holder(owner), name):
            reads.baked.append((_holder(owner), name))

    def watch_instruction(run: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def on_instruction(tx: Any, instruction: Any) -> None:
            before = tx.stack[-4:]
            try:
                run(tx, instruction)
            except ObservedAttributeError:
                note(before[-1], instruction.argval)
                raise
            results = [new for new in tx.stack[-2:] if not any(new is old for old in before)]
            note_if_baked(tx, before[-1], instruction.argval, results)

        return on_instruction

    def watch_builtin(call: builtin_calls.Call) -> builtin_calls.Call:
        def on_call(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            function = self.as_python_constant()
            try:  # by the end of the call Dynamo has looked at the arguments, so looking adds no guard
                result = call(self, tx, args, kwargs)
            except ObservedAttributeError:
                if function in (getattr, setattr, delattr) and args[1].is_python_constant():
                    note(args[0], args[1].as_python_constant())
                raise
            if function in (str, repr, operator.mod) and args:
                reads.printed += _printed(args[-1].unwrap())
            elif function in (hasattr, getattr) and args[1].is_python_constant() and _is_users(tx):
                name = args[1].as_python_constant()
                reads.named.add(name)
                note_if_baked(tx, args[0], name, [result])
                if function is hasattr or len(args) > 2:
                    note(args[0], name)
            return result

        return on_call

    def on_undefined(tx: Any, name: str) -> Any:
        if name not in tx.f_builtins:  # a global, whose NameError may be caught
            reads.asked.append((sys.modules.get(tx.f_globals.get("__name__")), name))
        return load_builtin(tx, name)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(InstructionTranslatorBase, "load_builtin_from_argval", on_undefined))
        for cls in _subclasses(InstructionTranslatorBase):  # each has a table of its own, by opcode
            table = [
                watch_instruction(run) if dis.opname[opcode] in _INSTRUCTIONS else run
                for opcode, run in enumerate(cls.dispatch_table)
            ]
            patches.enter_context(mock.patch.object(cls, "dispatch_table", table))
        patches.enter_context(builtin_calls.wrapping(watch_builtin))
        yield


def _printed(variable: Any) -> list[Any]:
    """Dynamo asks these for their text itself, and traces nothing of it."""
    if type(variable) is TupleVariable:
        return [source for item in variable.items for source in _printed(item.unwrap())]
    is_untraced = issubclass(type(vars(variable).get("value")), (*HOLDERS, collections.OrderedDict))
    return [variable.source] if is_untraced and variable.source else []


def _holder(owner: Any) -> Any:
    """The class, function or module that Dynamo's variable stands for, or else its class."""
    fields = vars((owner.objvar if isinstance(owner, SuperVariable) else owner).unwrap())
    value = fields.get("value", fields.get("fn"))
    return value if issubclass(type(value), type | types.FunctionType | types.ModuleType) else type(value)


def _has_value(tx: Any, holder: Any, name: str) -> bool:
    """Whether the user may have put a value there. A method or a property is none: those are traced."""
    if not isinstance(holder, type):
        return name in vars(holder) and not is_library(home(holder))
    for base in (base for base in holder.__mro__ if name in vars(base)):
        attribute = vars(base)[name]
        if is_library(home(base)):
            if type(attribute) in (bool, int, float) and _is_users(tx):
                return True
        elif isinstance(attribute, staticmethod) or not hasattr(type(attribute), "__get__"):
            return True
    return False


def _is_users(tx: Any) -> bool:
    """Dynamo runs `map` and its like as Python code of its own, on behalf of their caller."""
    while tx.f_code.co_filename.startswith(_DYNAMO) and tx.parent:
        tx = tx.parent
    return not is_library_file(tx.f_code.co_filename)


def _guard_presence(source: Any, name: str) -> None:
    with contextlib.suppress(NotImplementedError):  # a constant's source takes no guards
        if _NAME_IS_IN_SOURCE:
            install_guard(AttrSource(source, name).make_guard(GuardBuilder.HASATTR))
        else:
            install_guard(source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))


def _subclasses(cls: Any) -> list[Any]:
    return [found for child in cls.__subclasses__() for found in (child, *_subclasses(child))]
