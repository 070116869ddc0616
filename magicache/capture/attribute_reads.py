"""Questions about an object that Dynamo leaves unguarded: an attribute that was missing, and how the object prints."""

import argparse
import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.exc import ObservedAttributeError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import builtin

from magicache.keys.names import is_library_file

HOLDERS = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace)  # library classes with the user's attributes
# Each finds its owner on top of the stack, and names the attribute itself.
_INSTRUCTIONS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "DELETE_ATTR")
_QUESTIONS = ((hasattr, 2), (getattr, 3))  # with their number of arguments
_NAME_IS_IN_SOURCE = "attr" not in inspect.signature(GuardBuilder.HASATTR).parameters  # torch 2.11
_DYNAMO = torch._dynamo.__path__[0]

Lookup = tuple[object, str]  # the owner, where Dynamo holds the real one, and the name


@contextlib.contextmanager
def guarding_attributes(lookups: list[Lookup], printed: list[Any]) -> Iterator[None]:
    """Adds to `lookups` each access that failed and each name that the user's code asks for, and to `printed`
    the source of each holder that is given to `str` or `repr`."""
    load_builtin = InstructionTranslatorBase.load_builtin_from_argval

    def note(owner: Any, name: str) -> None:
        lookups.append((getattr(owner, "value", None), name))
        if owner.source:
            _guard_presence(owner.source, name)

    def watch_instruction(run: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def on_instruction(tx: Any, instruction: Any) -> None:
            owner = tx.stack[-1]
            try:
                run(tx, instruction)
            except ObservedAttributeError:
                note(owner, instruction.argval)
                raise

        return on_instruction

    def watch_builtin(call: Callable[..., Any]) -> Callable[..., Any]:
        def on_call(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            function = self.as_python_constant()
            try:  # by the end of the call Dynamo has looked at the arguments, so looking adds no guard
                result = call(self, tx, args, kwargs)
            except ObservedAttributeError:
                if function in (getattr, setattr, delattr) and args[1].is_python_constant():
                    note(args[0], args[1].as_python_constant())
                raise
            if function in (str, repr) and args and isinstance(getattr(args[0], "value", None), HOLDERS):
                printed.extend([args[0].source] if args[0].source else [])
            elif (function, len(args)) in _QUESTIONS and args[1].is_python_constant() and _is_users(tx):
                note(args[0], args[1].as_python_constant())
            return result

        return on_call

    def on_undefined(tx: Any, name: str) -> Any:
        if name not in tx.f_builtins:  # a global, whose NameError may be caught
            lookups.append((sys.modules.get(tx.f_globals.get("__name__")), name))
        return load_builtin(tx, name)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(InstructionTranslatorBase, "load_builtin_from_argval", on_undefined))
        for cls in _subclasses(InstructionTranslatorBase):  # each has a table of its own, by opcode
            table = [
                watch_instruction(run) if dis.opname[opcode] in _INSTRUCTIONS else run
                for opcode, run in enumerate(cls.dispatch_table)
            ]
            patches.enter_context(mock.patch.object(cls, "dispatch_table", table))
        for name, cls in vars(builtin).items():  # later releases have a class for each of the common builtins
            if name.endswith("BuiltinVariable") and "call_function" in vars(cls):
                patches.enter_context(mock.patch.object(cls, "call_function", watch_builtin(cls.call_function)))
        yield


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
