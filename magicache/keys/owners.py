"""Who owns a piece of code: Python, torch, a package that torch needs, another installed package, or the user."""

from __future__ import annotations

import enum
import functools
import os
import sys
import types

from magicache.keys.names import home
from magicache.torch_compat.private import TORCH_FOLDER

# torch imports these for its own work.
_DEPENDENCIES = frozenset(
    """filelock fsspec functorch jinja2 markupsafe mpmath networkx numpy optree sympy torchgen tqdm triton
    typing_extensions""".split()  # noqa: SIM905
)
_PYTHON_FOLDER = os.path.dirname(os.__file__) + os.sep
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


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
    owner = owner_of_module(subject.__module__ if is_cython else home(subject))
    if type(subject) is types.FunctionType and owner is Owner.TORCH and subject.__code__.co_filename[:1] != "<":
        is_generated = not subject.__globals__.get("__file__", TORCH_FOLDER).startswith(TORCH_FOLDER)
        return owner if is_generated else owner_of(subject.__code__)  # its code may have been replaced
    return owner


def is_library(subject: object) -> bool:
    """All else is magicache's, or the program's: its own code, and that of the packages that it has installed."""
    return owner_of(subject) in LIBRARIES


def is_programs(subject: object) -> bool:
    return owner_of(subject) in (Owner.PACKAGE, Owner.USER)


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
