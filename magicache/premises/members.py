"""Observe what a class, a function or an object defines, for the premises that Dynamo has no guard for."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

from magicache.cpython.names import class_name
from magicache.cpython.wrappers import functions_in, held_by
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.values import digest, text_digest
from magicache.state.owners import is_library
from magicache.torch_compat import private

# Dynamo acts on these without tracing or guarding the class's definition of them.
_PROTOCOL = frozenset(
    """__call__ __getattr__ __getattribute__ __setattr__ __delattr__ __getitem__
    __setitem__ __missing__ __iter__ __next__ __len__ __bool__ __contains__ __eq__ __ne__ __hash__ __new__ __get__
    __set__ __enter__ __exit__ __lt__ __gt__ __slots__ __class_getitem__ __instancecheck__ __subclasscheck__
    __subclasshook__ __torch_function__ __torch_dispatch__ _missing_ apply setup_context vmap
    jvp""".split()
) | {private.MODULE_CALL, private.WRAPPED_MODULE_CALL}
_NATIVE_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_OF_ANY_CLASS = ("__name__", "__qualname__")
_NOT_PROTOCOL = {"__annotate__", "__annotate_func__", "__repr__", "__init_subclass__"}


@contextlib.contextmanager
def one_check() -> Iterator[None]:
    """Mark the block as one check, within which what many classes inherit from one base is read once."""
    token = _inherited.set({})
    try:
        yield
    finally:
        _inherited.reset(token)


_inherited: contextvars.ContextVar[dict[tuple[int, str], Any]] = contextvars.ContextVar("inherited")


def known_in_check() -> dict[Any, Any]:
    """Return the table in which the current check keeps what it has read, or a new one outside a check."""
    return _inherited.get({})


def method(cls: type, name: str) -> str:
    """Fingerprint every definition of a method along the MRO, as `super()` reaches them and an override hides them."""
    known, found = known_in_check(), ""
    for base in cls.__mro__:
        if name in base.__dict__:
            if (slot := (id(base), name)) not in known:
                known[slot] = f"{class_name(base)} {fingerprint(base.__dict__[name], Depth.CODE)}"
            found += f"{known[slot]}\n"
    return f"code #{text_digest(found)}"


def protocol(cls: type) -> dict[str, str]:
    """Return the special methods of a class, with the code of those that Dynamo acts on without tracing them.

    Any other special method counts only by being there: if it was called, it was traced.
    """
    known = known_in_check()
    defined: set[str] = set()
    special: set[str] = set()
    for base in cls.__mro__[:-1]:
        if (slot := (id(base), "special methods")) not in known:
            own = () if is_library(base) else vars(base).items()
            known[slot] = _PROTOCOL.intersection(vars(base)), [n for n, v in own if n[:2] == "__" and callable(v)]
        defined.update(known[slot][0])
        special.update(known[slot][1])
    if issubclass(cls, enum.Enum):  # its members are constants to Dynamo, which runs their methods untraced
        defined |= special
    names = sorted(defined | (special - _NOT_PROTOCOL))
    return {name: method(cls, name) if name in defined else "defined" for name in names}


def attributes(value: object, names: set[str]) -> list[str]:
    """Return those of `names` that an object has in its own `__dict__` or slots."""
    cls = type(value)
    found = names.intersection(vars(value) if cls.__dictoffset__ else ())
    for space in _namespaces_with_slots(cls):
        slots = (name for name in names & space.keys() if isinstance(space[name], types.MemberDescriptorType))
        found.update(name for name in slots if hasattr(value, name))
    return sorted(found)


def _namespaces_with_slots(cls: type) -> list[Any]:
    known = known_in_check()
    if (slot := (id(cls), "bases with slots")) not in known:
        known[slot] = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return known[slot]


def namespace(value: object) -> list[str]:
    """Return the names of all of an object's attributes, but for those that Python and Dynamo give it."""
    if isinstance(value, dict):  # they may be its keys. See Note [Hidden text]
        return [fingerprint(name, Depth.OUTLINE) for name in _plain_names(*vars(value))]
    if not isinstance(value, type):
        return _plain_names(*vars(value))
    return _plain_names(*(name for base in value.__mro__ if not is_library(base) for name in vars(base)))


@functools.lru_cache(maxsize=256)  # the layers of a model have the same ones
def _plain_names(*names: object) -> list[str]:
    return sorted({name for name in names if type(name) is str and name[:2] != "__"})


def definitions(cls: type, names: set[str]) -> dict[str, str]:
    """Return what sort of attribute each of `names` is in a class, and which base defines it.

    A method or a property of the class wins over a submodule, and over what an assignment would store.

    One that is looked at but never run, as in `self.hook is None`, leaves no other premise.
    """
    known = known_in_check()
    found: dict[str, str] = {}
    for base in reversed(cls.__mro__[:-1]):
        if (slot := (id(base), "")) not in known:
            # Importing Dynamo copies methods of torch's optimizers down to their subclasses.
            owner = "a library's class" if is_library(base) else base.__name__
            known[slot] = {name: f"{_sort_of(base, name)} of {owner}" for name in names.intersection(vars(base))}
        found |= known[slot]
    return found


def _sort_of(cls: type, name: str) -> str:
    attribute = vars(cls)[name]
    if isinstance(attribute, property):
        return "a property" if attribute.fset else "a read-only property"
    if isinstance(attribute, types.FunctionType | staticmethod | classmethod):
        return f"a {type(attribute).__name__}"
    return "a descriptor" if hasattr(type(attribute), "__get__") else "a value"


def constant(owner: object, name: str) -> str:
    """Fingerprint an attribute that Dynamo took for a constant.

    For a class that is every definition along its MRO and its metaclass's, since `super()` reaches them.
    """
    if isinstance(getattr(type(owner), "__dict__", {}).get(name), _NATIVE_FIELDS) or name in _OF_ANY_CLASS:
        return fingerprint(getattr(owner, name, None), Depth.VALUE)
    spaces = map(vars, (*owner.__mro__, *type(owner).__mro__) if isinstance(owner, type) else [owner])
    found = (space[name] for space in spaces if name in space)
    return ", ".join(_definition(attribute, isinstance(owner, type)) for attribute in found) or "missing"


def _definition(attribute: object, is_in_class: bool) -> str:
    value = attribute.__func__ if isinstance(attribute, staticmethod) else attribute
    # Dynamo wraps some of torch's methods when it is imported, and their code has premises of its own if it is traced.
    is_method = is_library(value) if isinstance(value, types.FunctionType) else hasattr(type(value), "__get__")
    if is_method and is_in_class and value is attribute:
        return f"a {type(value).__name__}"
    return fingerprint(value, Depth.CONSTANT)


def closure(owner: Any, name: str | None) -> str:
    """Fingerprint the cells and defaults of a function, or with a `name` those of every definition of that method."""
    found = [vars(base)[name] for base in owner.__mro__ if name in vars(base)] if name else [owner]
    functions = (f for attribute in found for f in functions_in(attribute) if not is_library(f))
    return f"#{digest([[fingerprint(value, Depth.CONSTANT) for value in held_by(f)] for f in functions])}"
