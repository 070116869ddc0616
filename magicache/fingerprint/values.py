"""Make hashes, and readable fingerprints of values that have no state. Callers get the latter through `depths.py`."""

from __future__ import annotations

import contextvars
import enum
import importlib.machinery
import logging
import marshal
import opcode
import re
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import xxhash

from magicache.cpython.names import class_name, home, is_immutable, without_address
from magicache.cpython.wrappers import bound_arguments, is_plain_wrapper, wrapped_callables
from magicache.errors import Unportable
from magicache.fingerprint import hidden
from magicache.state import devices, layouts
from magicache.state.compiler_marks import has_side_effect, marks_on
from magicache.state.owners import Owner, is_library, owner_of
from magicache.store.records import MARKED
from magicache.torch_compat import private

_LONGEST_LISTING = 160
_HIDDEN_PER_TEXT = 28  # how much longer the hash of a string is than the usual string, which people are shown
_BY_REPR = frozenset(
    {
        *(type(None), type(...), type(NotImplemented), bool, int, float, complex, range),
        *(torch.dtype, torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo),
        torch.DispatchKeySet,
    }
)
MISSING: Any = type("Missing", (), {})()  # stands for an attribute or an item that is not there
_PLAIN_CONSTANTS = frozenset({str, int, bool, type(None)})


def digest(*parts: object) -> str:
    """Return the xxh3-128 hash of plain data: strings, bytes, numbers and containers of them."""
    return text_digest(repr(parts))


def text_digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))


def tensor_digest(tensor: torch.Tensor) -> str:
    """Return a hash of a tensor's values, or raise Unportable if it is a subclass or is not strided."""
    import ctypes

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise Unportable(f"the values of a {class_name(type(tensor))} have no fingerprint")
    with private.no_dispatch_modes():
        dense = torch.empty(0) if tensor.is_meta else tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return xxhash.xxh3_128_hexdigest((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def code_digest(code: types.CodeType) -> str:
    """Return a hash of what a code object does.

    Its name, file, line numbers and docstring are left out, so that they may change.
    """
    known = _code_digests.get(id(code))
    if known is None or known[0]() is not code:
        known = _code_digests[id(code)] = (weakref.ref(code), _code_digest(code))
    return known[1]


_code_digests: dict[int, tuple[Callable[[], object], str]] = {}


def _code_digest(code: types.CodeType) -> str:
    constants = [
        constant if type(constant) in _PLAIN_CONSTANTS else [describe(constant)] for constant in code.co_consts
    ]
    # A nested function keeps its docstring, as stored bytecode may make that function and return it.
    is_nested = "<locals>" in code.co_qualname
    if constants and type(constants[0]) is str and not is_nested and not _loads_first_constant(code):
        constants[0] = ""
    parts = (
        (code.co_code, code.co_exceptiontable),
        constants,
        (code.co_names, _names_of_locals(code), code.co_freevars, code.co_cellvars),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
    )
    return xxhash.xxh3_128_hexdigest(marshal.dumps(parts, 2))  # later versions write which objects are shared


def _names_of_locals(code: types.CodeType) -> tuple[str, ...]:
    """Return the names of the locals. Generated code may hold objects as defaults, under names with their id()."""
    names = code.co_varnames
    return tuple(map(without_address, names)) if code.co_kwonlyargcount and code.co_filename[:1] == "<" else names


def _loads_first_constant(code: types.CodeType) -> bool:
    return any(bytes([instruction, 0]) in code.co_code for instruction in opcode.hasconst)


def describe(value: Any) -> str:
    """Fingerprint a value that has no state to change, or raise Unportable.

    A function stands for its own code, and a class for its name and bases: what they go on to read
    is guarded by Dynamo where it traces them, and is in Note [Untraced code] where it does not.
    """
    cls = type(value)
    if cls in _BY_REPR:
        return repr(value)
    if known := _BY_TYPE.get(cls):
        return known(value)
    if isinstance(value, type):
        return describe_class(value)
    if is_plain_wrapper(value) and not bound_arguments(value):
        return listing(f"{cls.__name__}(", map(describe, wrapped_callables(value)), ")")
    if isinstance(value, enum.Enum):
        return f"{class_name(cls)}.{_describe_member(value)}"
    if isinstance(value, types.ModuleType):
        return f"module {home(value)}"
    if hasattr(cls, "__objclass__") and cls.__module__ == "builtins":  # a method or a field that is written in C
        return f"method {value.__qualname__}"
    if isinstance(value, private.OpOverload | private.OpOverloadPacket):
        return f"operator {value}"
    if isinstance(value, private.HigherOrderOperator):
        return f"operator {class_name(cls)} {value.name()}"
    if isinstance(value, importlib.machinery.ModuleSpec):
        return f"the spec of module {value.name}"
    if isinstance(value, logging.Logger):
        return f"logger {value.name}"
    if isinstance(value, tuple) and not getattr(value, "__dict__", None):
        return listing(f"{class_name(cls)}(", map(describe, value), ")")
    if described := layouts.describe(value):
        return described
    if home(cls) in ("typing", "typing_extensions") or isinstance(value, types.GenericAlias | types.UnionType):
        return repr(value)
    is_numpys = home(cls).partition(".")[0] == "numpy" and is_immutable(cls)
    if is_numpys and (getattr(value, "ndim", None) == 0 or callable(value)):
        shown = getattr(value, "__name__", None) or repr(value)
        return f"{class_name(cls)} {_text(shown) if isinstance(value, str | bytes) else shown}"
    if owner_of(cls) is Owner.TORCH and hasattr(cls, "__members__"):  # a pybind11 enum
        return repr(value)
    raise Unportable(f"a {class_name(cls)} has no fingerprint")


def outline(value: object) -> str:
    """Return what `describe` does, or only the type of a value that has state, which must be covered elsewhere."""
    try:
        return describe(value)
    except Unportable:
        return f"a {class_name(type(value))}"


def describe_class(cls: type) -> str:
    """Fingerprint a class by its name, bases, fields or members and compiler marks, but not by its methods."""
    if cls.__module__ == "builtins":
        return cls.__qualname__
    shape = [class_name(base) for base in (type(cls), *cls.__mro__)]
    fields = getattr(cls, "_fields", None) if issubclass(cls, tuple) else None
    members = None
    if issubclass(cls, enum.Enum):
        members = [(name, _describe_member(member)) for name, member in cls.__members__.items()]
    is_abstract = bool(vars(cls).get("__abstractmethods__"))
    return f"{class_name(cls)} #{digest(shape, fields, members, is_abstract)}{compiler_marks_of(cls)}"


def describe_function(function: types.FunctionType) -> str:
    """Fingerprint a function by its name, its code, which arguments are optional, and its compiler marks."""
    module, code = home(function), function.__code__
    original = private.wrapped_by_dynamo(function) if private.is_dynamo(module) else None
    if original is not None and is_library(original):
        return outline(original)  # Dynamo wraps some of torch's functions when it is imported
    # Dynamo guards a default that it used, but not that an argument has none.
    optional = [len(function.__defaults__ or ()), *sorted(map(without_address, function.__kwdefaults__ or ()))]
    code_part = text_digest(f"{code_digest(code)}{optional}")
    return f"function {module}.{code.co_qualname} #{code_part}{compiler_marks_of(function)}"


def compiler_marks_of(subject: object) -> str:
    """Return what the program has told the compiler about a callable, as the end of its fingerprint.

    For most callables that is an empty string.
    """
    found = marks_on(subject, home(subject))
    if type(subject) is types.FunctionType and has_side_effect(subject):
        found.append("has_side_effect")
    return MARKED + ", ".join(found) if found else ""


def _describe_member(member: enum.Enum) -> str:
    own = {name: item for name, item in vars(member).items() if not name.endswith("_")}
    texts = (f" {name}={item.name if isinstance(item, enum.Enum) else outline(item)}" for name, item in own.items())
    return f"{member.name}={outline(member.value)}{''.join(texts)}"


def _describe_builtin(function: Any) -> str:
    owner = function.__self__
    bound = "" if owner is None or isinstance(owner, types.ModuleType) else f" of {outline(owner)}"
    return f"builtin {getattr(function, '__module__', None)}.{function.__qualname__}{bound}"


def _text(value: str | bytes) -> str:
    """Fingerprint a string by its hash, and note it so that it can be recalled. See Note [Hidden text]."""
    hidden.note(value)
    return f"text #{hidden.hash_of(value)}"


def listing(opening: str, items: Iterable[str], closing: str) -> str:
    """Join fingerprints between two brackets. A long list is replaced by its length and a hash."""
    parts = list(items)
    text = ", ".join(parts)
    is_short = len(text) - _HIDDEN_PER_TEXT * text.count("text #") <= _LONGEST_LISTING
    return opening + (text if is_short else f"{len(parts)} items #{digest(parts)}") + closing


_BY_TYPE: dict[type, Callable[[Any], str]] = {
    type(MISSING): lambda value: "missing",
    str: _text,
    torch.device: lambda value: "the current GPU" if devices.is_current_gpu(value) else repr(value),
    bytes: _text,
    tuple: lambda value: listing("(", map(describe, value), ")"),
    list: lambda value: listing("[", map(describe, value), "]"),
    set: lambda value: listing("{", sorted(map(describe, value)), "}"),
    frozenset: lambda value: listing("frozenset(", sorted(map(describe, value)), ")"),
    type({}.keys()): lambda value: listing("keys(", map(describe, value), ")"),
    slice: lambda value: listing("slice(", map(describe, (value.start, value.stop, value.step)), ")"),
    object: lambda value: "a sentinel",  # which sentinel is which is a premise of its own
    re.Pattern: lambda value: f"pattern #{digest(value.pattern, value.flags)}",
    contextvars.ContextVar: lambda value: f"context variable {without_address(value.name)}",
    types.CodeType: lambda value: f"code #{code_digest(value)}",
    types.FunctionType: describe_function,
    types.MethodType: lambda value: f"{describe(value.__func__)} of {outline(value.__self__)}",
    types.BuiltinFunctionType: _describe_builtin,
    types.MethodWrapperType: _describe_builtin,
    type(re.compile("").match): _describe_builtin,
    torch.torch_version.TorchVersion: lambda value: f"version {value}",
}
