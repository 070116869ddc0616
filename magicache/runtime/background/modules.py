"""Decide which modules the child gets as copies, and which it imports. See Note [Copying the program's modules]."""

from __future__ import annotations

import collections
import importlib.machinery
import importlib.util
import sys
import types
from typing import Any

import torch

from magicache.runtime.background.pickler import SCALARS, scope_of
from magicache.state.owners import Owner, owner_of_file, owner_of_module

Scopes = dict[str, dict[str, Any]]  # the globals of modules, by name
# A package of the user's with more imported modules is taken for a library, such as a checkout of transformers. Copying
# its classes would hold up a request for seconds.
_LARGEST_COPIED_PACKAGE = 50
_NATIVE_SUFFIXES = tuple(importlib.machinery.EXTENSION_SUFFIXES)


def to_copy(globals_of_frame: dict[str, Any], may_import: bool) -> Scopes:
    """Return the modules that the child must not import.

    Those are the script, each module that holds a model, and unless `may_import`, the user's other modules too.
    """
    users = {name: scope for name, scope in _scopes(Owner.USER).items() if _is_users_python(scope)}
    sizes = collections.Counter(name.partition(".")[0] for name in users)
    is_small = {package: size <= _LARGEST_COPIED_PACKAGE and not may_import for package, size in sizes.items()}
    copied = {name: scope for name, scope in users.items() if is_small[name.partition(".")[0]] or _holds_a_model(scope)}
    own = globals_of_frame.get("__name__", "")  # the server itself may be an installed package
    if owner_of_module(own) is Owner.PACKAGE and _holds_a_model(globals_of_frame):
        copied[own] = globals_of_frame
    copied.pop("__mp_main__", None)
    return copied | {"__main__": vars(sys.modules["__main__"])}


def packages_imported_by(scopes: Scopes) -> set[str]:
    """Return the installed modules that these have imported, if only so that they patch torch or define ops."""
    values = [value for scope in scopes.values() for value in scope.copy().values()]
    names = {scope_of(value).get("__name__", "") for value in values if issubclass(type(value), types.ModuleType)}
    return {name for name in names if name and owner_of_module(name) is Owner.PACKAGE}


def first_globals(scope: dict[str, Any]) -> dict[str, Any]:
    """Return a module's numbers and strings, with what Python's import system needs to know of it."""
    first: dict[str, Any] = {name: value for name, value in scope.copy().items() if type(value) in SCALARS}
    if "__path__" in scope:
        first["__path__"] = [*scope["__path__"]]
    if spec := scope.get("__spec__"):
        first["__spec__"] = importlib.machinery.ModuleSpec(spec.name, None, origin=spec.origin)
    return first


def native_files() -> dict[str, str]:
    """Return the file of each extension module at the top level that is the user's, as `load_inline` makes them."""
    files = {name: scope.get("__file__") or "" for name, scope in _scopes(Owner.USER).items() if "." not in name}
    return {name: path for name, path in files.items() if path.endswith(_NATIVE_SUFFIXES)}


def import_file(name: str, path: str) -> None:
    """Import one of the `native_files`, whose folder may not be on the path."""
    spec = importlib.util.spec_from_file_location(name, path)
    if spec and spec.loader and name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _scopes(owner: Owner) -> Scopes:
    found = {name: module for name, module in sys.modules.copy().items() if owner_of_module(name) is owner}
    return {name: scope_of(module) for name, module in found.items() if issubclass(type(module), types.ModuleType)}


def _is_users_python(scope: dict[str, Any]) -> bool:
    path = scope.get("__file__")
    places = [path] if path else [*scope.get("__path__", ())]  # a namespace package has only folders
    return any(owner_of_file(place) is Owner.USER and not place.endswith(_NATIVE_SUFFIXES) for place in places)


def _holds_a_model(scope: dict[str, Any]) -> bool:
    """Say whether a global, or an item of one, is a module with parameters. An activation function does not count."""
    values = [*scope.copy().values()]
    values += [item for value in values if type(value) is dict and len(value) < 100 for item in value.copy().values()]
    models = (value for value in values if issubclass(type(value), torch.nn.Module))
    return any(next(model.parameters(), None) is not None for model in models)
