"""Reads of a dict that Dynamo leaves unguarded: a key that was missing, all keys at once, and the environment."""

import contextlib
import inspect
import operator
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo.variables.dicts import ConstDictVariable
from torch._guards import TracingContext

from magicache.capture import builtin_calls

ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
# torch 2.16 guards a lookup that raises KeyError, and changed this method for it.
_GUARDS_MISSING_KEYS = "key_present" in inspect.signature(ConstDictVariable.install_dict_contains_guard).parameters
_READ_ALL_KEYS = ("popitem", "__or__", "__ror__")
_OF_WHOLE = (bool, operator.not_, operator.truth, repr)
# For `[*table]`, `set(table)` and their like, these take a dict's items past the methods that guard them.
_SHORTCUTS = {f"torch._dynamo.variables.{name}" for name in ("builtin", "lists", "sets")}


@contextlib.contextmanager
def guarding_dicts(variables: set[bytes]) -> Iterator[None]:
    """Adds to `variables` each one that is read. Dynamo guards no global of `os`, so nothing under `os.getenv`."""
    get, call = ConstDictVariable.getitem_const_raise_exception_if_absent, ConstDictVariable.call_method
    guard_key, fold = ConstDictVariable.install_dict_contains_guard, ConstDictVariable.as_python_constant

    def on_get(self: Any, tx: Any, key: Any) -> Any:
        if tx.output.side_effects.id_to_variable.get(id(ENVIRONMENT)) is self:
            variables.add(key.as_python_constant())
        elif not _GUARDS_MISSING_KEYS and self.source and key not in self:
            self.install_dict_contains_guard(tx, [key])
        return get(self, tx, key)

    def on_call(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        _guard_keys((self, *args) if name in _READ_ALL_KEYS else ())
        return call(self, tx, name, args, kwargs)

    def on_key(self: Any, tx: Any, asked: Any, **kwargs: Any) -> None:
        guard_key(self, tx, asked, **kwargs)
        key = asked.vt if _GUARDS_MISSING_KEYS else asked[0]
        if not key.source and not key.is_python_constant():  # as a weak reference, or a tuple with an object
            _guard_keys([self])

    def on_fold(self: Any) -> Any:
        constant = fold(self)
        _guard_keys([self])
        return constant

    with (
        mock.patch.object(ConstDictVariable, "getitem_const_raise_exception_if_absent", on_get),
        mock.patch.object(ConstDictVariable, "call_method", on_call),
        mock.patch.object(ConstDictVariable, "install_dict_contains_guard", on_key),
        mock.patch.object(ConstDictVariable, "as_python_constant", on_fold),
        mock.patch.object(ConstDictVariable, "items", property(_get_items, _set_items), create=True),
        builtin_calls.wrapping(_watch_builtin),
    ):
        yield


def _get_items(variable: Any) -> Any:
    reader = sys._getframe(1)
    if reader.f_code.co_name == "__getattr__":  # of the lazy variable that stands for this one
        reader = sys._getframe(2)
    if reader.f_globals.get("__name__") in _SHORTCUTS or reader.f_code.co_name.endswith("repr_impl"):
        _guard_keys([variable])
    return vars(variable)["items"]


def _set_items(variable: Any, items: Any) -> None:
    vars(variable)["items"] = items


def _watch_builtin(call: builtin_calls.Call) -> builtin_calls.Call:
    def on_call(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = call(self, tx, args, kwargs)
        _guard_keys(args if self.as_python_constant() in _OF_WHOLE else ())
        return result

    return on_call


def _guard_keys(operands: Iterable[Any]) -> None:
    for operand in operands if TracingContext.try_get() else ():
        if isinstance(operand, ConstDictVariable):
            operand.install_dict_keys_match_guard()
