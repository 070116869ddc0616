"""Take the fingerprint of a value: a text that is equal in two processes if their values are alike.

The depth says how alike. For `options = {"scale": 2, "norm": Norm(eps=1e-5)}`:

    fingerprint(options, Depth.SURFACE)       # "a dict", whatever it holds
    fingerprint(options, Depth.STATELESS)     # raises Unportable, as a dict has state
    fingerprint(options, Depth.DEFINITION)    # changes with "scale" and with the class of "norm"
    fingerprint(options, Depth.VALUE)         # changes with `eps` too
"""

from __future__ import annotations

import enum
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from magicache.cpython.names import class_name
from magicache.cpython.wrappers import defaults_of, functions_in
from magicache.errors import Unportable
from magicache.fingerprint import hidden
from magicache.fingerprint.tensors import tensor_traits
from magicache.fingerprint.values import describe, describe_class, describe_function, digest, outline
from magicache.torch_compat import private
from magicache.torch_compat.tensors import inner_tensors


class Depth(enum.StrEnum):
    """How much of a value its fingerprint covers. A stored premise holds one of these strings."""

    CLASS = "class"  # only its class
    SURFACE = "surface"  # as OUTLINE, but of a container only the class, as each item that is used is read on its own
    OUTLINE = "outline"  # as STATELESS, but a value that has state stands for its class
    STATELESS = "stateless"  # a constant, the code of a function, the name and bases of a class; no value with state
    CODE = "code"  # the functions in a method, a property or another wrapper, with their defaults
    VALUE = "value"  # a tensor's traits, a stateless value, or else EVERYTHING
    CONSTANT = "constant"  # as VALUE, and of a tensor all that a trace may ask but its values
    VARIABLE = "variable"  # as VALUE for a variable of the environment, which not even a public string shows
    DEFINITION = "definition"  # its state, as far as the program's objects in it, which count by name and code
    EVERYTHING = "everything"  # all that can be reached from it, but for the globals of its functions


class Definition(NamedTuple):
    """A fingerprint at `Depth.DEFINITION`, with the objects at which it stopped."""

    digest: str
    parts: list[Any]  # the program's objects, tensors and custom ops


def fingerprint(value: object, depth: Depth) -> str:
    """Return the fingerprint, or raise Unportable if the value has none at this depth."""
    return _AT_DEPTH[depth](value)


def definition(value: object) -> Definition:
    """Walk the methods of a class, the schema and rules of an op, or the state of any other value."""
    walk = _walk(value, stops=True)
    return Definition(f"#{digest(walk.text)}", walk.parts)


def reached_from(value: object) -> set[int]:
    """Return the ids of all objects that `Depth.EVERYTHING` covers."""
    return set(_walk(value, stops=False).seen)


def _walk(value: object, stops: bool) -> Any:
    from magicache.fingerprint.walk import Walk  # most hits need none

    return Walk(value, stops)


def _everything(value: object) -> str:
    return f"#{digest(_walk(value, stops=False).text)}"


def _surface(value: object) -> str:
    if isinstance(value, str | bytes):
        hidden.note(value)
        return f"#{digest(class_name(type(value)), value)}"
    if isinstance(value, list | dict | set | tuple | frozenset):
        return f"a {describe_class(type(value))}"
    return outline(value)


def _code(attribute: object) -> str:
    parts = [type(attribute).__name__]
    for function in functions_in(attribute):
        parts.append(describe_function(function))
        parts += map(outline, defaults_of(function))
    return f"code #{digest(parts if len(parts) > 1 else outline(attribute))}"


def _value(value: object) -> str:
    if isinstance(value, torch.Tensor):
        held = "".join(f", holding {_value(part)}" for part in inner_tensors(value).values())
        return f"tensor {tensor_traits(value, None)}{held}"
    try:
        return describe(value)
    except Unportable:
        return f"a {class_name(type(value))} {_everything(value)}"


def _constant(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return _value(value)
    autograd = (value.is_leaf and value.grad is None, value.grad_fn is None)
    memory = (private.is_view(value), value.storage_offset(), value.untyped_storage().size())
    return f"a tensor #{digest(_value(value), autograd, memory)}"


def _variable(value: object) -> str:
    if isinstance(value, str | bytes):
        hidden.note(os.fsdecode(value))  # Python has it both as text and as bytes
    return "unset" if value is None else f"#{digest(_value(value))}"


_AT_DEPTH: dict[Depth, Callable[[Any], str]] = {
    Depth.CLASS: lambda value: describe_class(type(value)),
    Depth.SURFACE: _surface,
    Depth.OUTLINE: outline,
    Depth.STATELESS: describe,
    Depth.CODE: _code,
    Depth.VALUE: _value,
    Depth.CONSTANT: _constant,
    Depth.VARIABLE: _variable,
    Depth.DEFINITION: lambda value: definition(value).digest,
    Depth.EVERYTHING: _everything,
}
