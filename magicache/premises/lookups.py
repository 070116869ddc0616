"""Repeat one read of untraced code. The sources of its premises call these. See Note [Untraced code]."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import xxhash

from magicache.keys.names import class_name, functions_in
from magicache.keys.owners import is_library
from magicache.keys.values import describe, digest, outline
from magicache.torch_compat.protocols import Function

MISSING: Any = type("Missing", (), {})()
_ROUTINES = (types.FunctionType, staticmethod, classmethod, types.MethodDescriptorType, types.WrapperDescriptorType)


def attribute(owner: object, name: str) -> Any:
    """What `owner.name` finds. A method, or a getter of the program's, is given as it is: it is observed if it runs."""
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
    try:
        return container[key]
    except LookupError:
        return MISSING


def outcome(function: Function, /, *args: object, **kwargs: object) -> Any:
    """What a call returns, or the class of what it raises."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error)


def imported(name: str, *members: str) -> Any:
    return outcome(__import__, name, fromlist=members or ("",))


def file(path: str) -> Any:
    """A hash of its contents, or the class of the error that reading it gives."""
    try:
        with open(path, "rb") as opened:
            return xxhash.xxh3_128_hexdigest(opened.read())
    except OSError as error:
        return type(error)


def surface(value: object) -> str:
    """A constant, the code of a function, or else only a class: whatever is used of an object is a read of its own."""
    if value is MISSING:
        return "missing"
    if isinstance(value, str | bytes):
        return f"#{digest(class_name(type(value)), value)}"  # it may be a secret
    if isinstance(value, list | dict | set | tuple | frozenset):
        return f"a {describe(type(value))}"
    return outline(value)
