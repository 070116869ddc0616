"""Who owns a piece of code: Python, torch, a package that torch needs, another installed package, or the user."""

from __future__ import annotations

import enum
import functools
import os
import sys
import types

from magicache.keys.names import captured, home, is_immutable
from magicache.torch_compat.private import TORCH_FOLDER

# torch imports these for its own work.
_DEPENDENCIES = frozenset(
    """filelock fsspec functorch jinja2 markupsafe mpmath networkx numpy optree sympy torchgen tqdm triton
    typing_extensions""".split()
)
# A class that one of these makes for a caller, as `make_dataclass` has `types` do, gets its name as `__module__`.
_CLASS_MAKERS = ("abc", "types")
_PYTHON_FOLDER = os.path.dirname(os.__file__) + os.sep
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_torchs_rules: dict[int, object] = {}  # by id. It has thousands, and each compile goes through them


class Owner(enum.Enum):
    PYTHON = enum.auto()
    TORCH = enum.auto()
    DEPENDENCY = enum.auto()
    MAGICACHE = enum.auto()
    PACKAGE = enum.auto()
    USER = enum.auto()


LIBRARIES = (Owner.PYTHON, Owner.TORCH, Owner.DEPENDENCY)  # a release pins their code, so a name says what it does


def owner_of(subject: object) -> Owner:
    """Of a function, a code object, a class or a module. For any other value, the owner of its class."""
    if type(subject) is types.CodeType:
        return owner_of_file(subject.co_filename)
    is_cython = type(subject).__name__ == "cython_function_or_method"
    module = subject.__module__ if is_cython else home(subject)
    if module in _CLASS_MAKERS and type(subject) is not types.ModuleType:
        return _owner_of_made(subject, vars(sys.modules[module]))
    owner = owner_of_module(module)
    if type(subject) is types.FunctionType and owner is Owner.TORCH and subject.__code__.co_filename[:1] != "<":
        is_generated = not subject.__globals__.get("__file__", TORCH_FOLDER).startswith(TORCH_FOLDER)
        return owner if is_generated else owner_of(subject.__code__)  # its code may have been replaced
    return owner


def _owner_of_made(subject: object, scope: dict[str, object]) -> Owner:
    if type(subject) is types.FunctionType:
        return owner_of(subject.__code__)
    cls = subject if isinstance(subject, type) else type(subject)
    return Owner.PYTHON if is_immutable(cls) or scope.get(cls.__name__) is cls else Owner.USER


def is_library(subject: object) -> bool:
    """All else is magicache's, or the program's: its own code, and that of the packages that it has installed."""
    return owner_of(subject) in LIBRARIES


def is_programs(subject: object) -> bool:
    return owner_of(subject) in (Owner.PACKAGE, Owner.USER)


def is_generated(function: object) -> bool:
    """As the methods of a namedtuple are, whose globals are no module's."""
    module = home(function)
    return type(function) is types.FunctionType and module.startswith("namedtuple_") and module not in sys.modules


def has_programs_code(rule: object) -> bool:
    """For an entry in one of torch's tables. torch may have wrapped the program's function, or the program torch's."""
    if id(rule) in _torchs_rules:
        return False
    pending, seen = [rule], set()
    while pending:
        if id(value := pending.pop()) in seen or is_generated(value):
            continue
        if is_programs(value) and (home(value) or value is rule):  # torch's patterns hold functions of no module
            return True
        seen.add(id(value))
        pending += _held_by(value)
    if callable(rule):  # else it is a list that was made for this question
        _torchs_rules[id(rule)] = rule
    return False


def _held_by(value: object) -> list[object]:
    if type(value) is types.FunctionType:
        return captured(value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    return [*value] if isinstance(value, list | tuple) else []


@functools.cache
def owner_of_file(path: str) -> Owner:
    if path.startswith(TORCH_FOLDER):
        return Owner.TORCH
    if path.startswith(_OWN_FOLDER):
        return Owner.MAGICACHE
    for folder in (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"):
        if folder in path:
            package = path.rpartition(folder)[2].partition(os.sep)[0].partition(".")[0]
            return Owner.DEPENDENCY if package in _DEPENDENCIES else Owner.PACKAGE
    return Owner.PYTHON if path.startswith((_PYTHON_FOLDER, "<frozen ")) else Owner.USER


@functools.cache
def owner_of_module(name: str) -> Owner:
    package = name.partition(".")[0]
    if package == "torch" or package in _DEPENDENCIES:
        return Owner.TORCH if package == "torch" else Owner.DEPENDENCY
    if path := getattr(sys.modules.get(package), "__dict__", {}).get("__file__"):
        return owner_of_file(path)
    return Owner.PYTHON if package in sys.stdlib_module_names else Owner.USER
