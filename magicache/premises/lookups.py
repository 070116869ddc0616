"""Repeat one read of untraced code. The sources of its premises call these. See Note [Untraced code]."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import xxhash

from magicache.cpython.wrappers import functions_in
from magicache.errors import raise_if_emergency
from magicache.fingerprint.values import MISSING
from magicache.state.owners import is_library
from magicache.torch_compat.protocols import Function

_ROUTINES = (types.FunctionType, staticmethod, classmethod, types.MethodDescriptorType, types.WrapperDescriptorType)


def attribute(owner: object, name: str) -> Any:
    """Return what `owner.name` finds, or MISSING.

    A method, or a getter of the program's, is returned without being run: it is observed if it runs.
    """
    found = inspect.getattr_static(owner, name, MISSING)
    if isinstance(found, _ROUTINES):
        return found
    getter = inspect.getattr_static(type(owner), "__getattr__", None) if found is MISSING else found
    is_getter = found is MISSING or hasattr(type(found), "__get__")
    is_kept = isinstance(owner, types.ModuleType) or isinstance(found, functools.cached_property)  # after its first run
    if is_getter and not is_kept and not all(map(is_library, (type(getter), *functions_in(getter)))):
        return getter
    return getattr(owner, name, MISSING)


def item(container: Any, key: object) -> Any:
    """Return `container[key]`, or MISSING."""
    try:
        return container[key]
    except LookupError:
        return MISSING


def outcome(function: Function, /, *args: object, **kwargs: object) -> Any:
    """Return the result of a call, or the class of the exception that it raises."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise_if_emergency(error)
        return type(error)


def imported(name: str, *members: str) -> Any:
    """Import a module and these members, and return the module or the class of the exception."""
    return outcome(__import__, name, fromlist=members or ("",))


def file(path: str) -> Any:
    """Return a hash of a file's contents, or the class of the error that reading it gives."""
    try:
        with open(path, "rb") as opened:
            return xxhash.xxh3_128_hexdigest(opened.read())
    except OSError as error:
        return type(error)
