"""Reads of a dict that Dynamo leaves unguarded: a key that was missing, and the environment."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._dynamo.variables.dicts import ConstDictVariable

ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
# torch 2.16 guards a lookup that raises KeyError, and changed this method for it.
_GUARDS_MISSING_KEYS = "key_present" in inspect.signature(ConstDictVariable.install_dict_contains_guard).parameters
_READ_ALL_KEYS = ("popitem", "__or__", "__ror__")


@contextlib.contextmanager
def guarding_dicts(variables: set[bytes]) -> Iterator[None]:
    """Adds to `variables` each one that is read. Dynamo guards no global of `os`, so nothing under `os.getenv`."""
    get, call = ConstDictVariable.getitem_const_raise_exception_if_absent, ConstDictVariable.call_method

    def on_get(self: Any, tx: Any, key: Any) -> Any:
        if tx.output.side_effects.id_to_variable.get(id(ENVIRONMENT)) is self:
            variables.add(key.as_python_constant())
        elif not _GUARDS_MISSING_KEYS and self.source and key not in self:
            self.install_dict_contains_guard(tx, [key])
        return get(self, tx, key)

    def on_call(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        for operand in (self, *args) if name in _READ_ALL_KEYS else ():
            if isinstance(operand, ConstDictVariable):
                operand.install_dict_keys_match_guard()
        return call(self, tx, name, args, kwargs)

    with (
        mock.patch.object(ConstDictVariable, "getitem_const_raise_exception_if_absent", on_get),
        mock.patch.object(ConstDictVariable, "call_method", on_call),
    ):
        yield
