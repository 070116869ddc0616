"""Who owns a piece of code: Python, torch, a package that torch needs, another installed package, or the user."""

from __future__ import annotations

import enum
import functools
import os
import sys
import types
from typing import Any

import torch

from magicache.cpython.names import home, is_immutable
from magicache.cpython.wrappers import held_by, innermost, is_plain_wrapper, is_wrapper
from magicache.state.source_layout import PUBLIC_NAMESPACES
from magicache.torch_compat.private import TORCH_FOLDER, OpOverload, OpOverloadPacket
from magicache.torch_compat.torch_compile import WRAPPER_FILE

# torch imports these for its own work.
_DEPENDENCIES = frozenset(
    """filelock fsspec functorch jinja2 markupsafe mpmath networkx numpy optree sympy torchgen tqdm triton
    typing_extensions""".split()
)
# A class that one of these makes for a caller, as `make_dataclass` has `types` do, gets its name as `__module__`.
_CLASS_MAKERS = ("abc", "types")
_PYTHON_FOLDER = os.path.dirname(os.__file__) + os.sep
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_WITHOUT_CODE = frozenset({type(None), bool, int, float, str, torch.dtype, OpOverload, OpOverloadPacket})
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
    """Return the owner of a function, a code object, a class or a module. For any other value, that of its class."""
    if is_torchs_function(subject):
        return Owner.TORCH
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


def is_torchs_function(value: Any) -> bool:
    """Say quickly whether this is a function in one of torch's files. A hit asks that of thousands."""
    if type(value) is not types.FunctionType or not value.__code__.co_filename.startswith(TORCH_FOLDER):
        return False
    return str(value.__globals__.get("__name__")).startswith("torch.")


def _owner_of_made(subject: object, scope: dict[str, object]) -> Owner:
    if type(subject) is types.FunctionType:
        return owner_of(subject.__code__)
    cls = subject if isinstance(subject, type) else type(subject)
    return Owner.PYTHON if is_immutable(cls) or scope.get(cls.__name__) is cls else Owner.USER


def is_library(subject: object) -> bool:
    """Say whether this is code of Python, of torch or of a package that torch needs.

    All else is magicache's, or the program's: its own code, and that of the packages that it has installed.
    """
    return owner_of(subject) in LIBRARIES


def is_programs(subject: object) -> bool:
    """Say whether this is the user's own code, or that of an installed package which torch does not need."""
    return owner_of(subject) in (Owner.PACKAGE, Owner.USER)


def is_generated(function: object) -> bool:
    """Say whether this is a generated method of a namedtuple, whose globals belong to no module."""
    module = home(function) if type(function) is types.FunctionType else ""
    return module.startswith("namedtuple_") and module not in sys.modules


def has_programs_code(rule: object) -> bool:
    """Say whether an entry in one of torch's tables holds code of the program's, however that is wrapped."""
    if id(rule) in _torchs_rules:
        return False
    pending: list[Any] = [rule]
    seen = {}
    for value in pending:
        cls = type(value)
        if cls in _WITHOUT_CODE or (address := id(value)) in seen or address in _torchs_rules:
            continue
        seen[address] = value
        if cls is tuple or cls is list:
            pending += value
        elif is_torchs_function(value):
            pending += held_by(value)
        elif is_plain_wrapper(value):
            pending += _parts_of_rule(value)
        elif is_generated(value):
            continue
        elif is_programs(value) and (home(value) or value is rule):  # torch's patterns hold functions of no module
            return True
        else:
            pending += _parts_of_rule(value)
    if callable(rule):  # anything else is a list that was made just for this call
        _torchs_rules[id(rule)] = rule
    return False


def _parts_of_rule(value: object) -> list[object]:
    if is_wrapper(value):  # a partial has its keywords in a dict. The dicts of a closure are torch's tables
        return [[*part.values()] if type(part) is dict else part for part in held_by(value)]
    if isinstance(value, list | tuple):
        return [*value]
    if isinstance(value, torch.nn.Module):
        return [*value.children()]
    if type(value) is types.FunctionType:
        return held_by(value)
    is_foreign_callable = callable(value) and not isinstance(value, type) and owner_of(value) is not Owner.TORCH
    return [*getattr(value, "__dict__", {}).values()] if is_foreign_callable else []  # as `numpy.vectorize` makes


def is_added_rule(rule: object) -> bool:
    """Say whether the program has registered this rule for an op.

    torch's own rules are Python functions that were written to be rules. So a program that registers
    `partial(torch.mul, other=2)` or `F.relu` is noticed, although neither has any code of the program's.
    """
    if has_programs_code(rule):
        return True
    if isinstance(rule, list):  # a function, and what goes with it
        return bool(rule) and is_added_rule(rule[0])
    function = innermost(rule)
    if is_torchs_function(function):
        return function.__globals__["__name__"] in PUBLIC_NAMESPACES
    if not callable(function) or isinstance(function, type):
        return False
    is_torchs = type(function) is types.FunctionType and owner_of(function) is Owner.TORCH
    return not is_torchs or home(function) in PUBLIC_NAMESPACES


@functools.cache
def owner_of_file(path: str) -> Owner:
    if path.startswith(TORCH_FOLDER):
        return Owner.TORCH
    if path.startswith(_OWN_FOLDER) or path == WRAPPER_FILE:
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
