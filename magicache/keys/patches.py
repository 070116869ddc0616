"""What a program has changed in torch itself, where Dynamo does not look: functions, files and the rules of ops.

Note [Patches to torch]
A compile runs thousands of torch's functions, and a later process may have replaced any of them:

    torch.nn._reduction.get_enum = always_sum    # F.mse_loss calls it, and no guard says so

Looking through all of torch would take longer than a hit. So a compile lists the functions that ran, and a load looks
only at those and their files. Calls of native functions cannot be listed, so their namespaces are looked through whole.
"""

from __future__ import annotations

import functools
import linecache
import sys
import types
from typing import Any

from magicache.keys.contents import definition
from magicache.keys.edits import edited_files
from magicache.keys.names import home
from magicache.keys.owners import LIBRARIES, Owner, has_programs_code, is_generated, owner_of
from magicache.keys.values import digest, outline
from magicache.torch_compat import kernels, operators, tables
from magicache.torch_compat.private import TORCH_FOLDER

Listing = dict[str, dict[str, str]]  # module -> class, or "" for the module itself -> names, with spaces between

_WRAPPED = {staticmethod: "__func__", classmethod: "__func__", property: "fget", functools.partial: "func"}
_WRAPPED |= {functools._lru_cache_wrapper: "__wrapped__", functools.partialmethod: "func", types.MethodType: "__func__"}
_ROUTINES = {types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType}
_NOT_PATCHES = (*LIBRARIES, Owner.MAGICACHE)


def patches(library: str, listing: Listing) -> dict[str, str]:
    """How the listed parts of a library differ from its release. See Note [Patches to torch]."""
    found = edited_files(library.partition(".")[0], listing)
    for module, owners in listing.items():
        if not (scope := getattr(sys.modules.get(module), "__dict__", None)):
            continue
        for owner, names in owners.items():
            cls, path = scope.get(owner), f"{module}.{owner}".rstrip(".")
            if owner and is_patch(cls, module):
                found[path] = f"patched #{definition(cls).digest}"
            else:
                found |= _changes(module, path, getattr(cls, "__dict__", {}) if owner else scope, names)
    return found


def _changes(module: str, path: str, space: Any, names: str) -> dict[str, str]:
    """`names` is `*` for a public namespace. There, defaults count too, and one function of torch's for another."""
    found = {}
    for name in list(space) if names == "*" else names.split():
        if is_patch(value := space.get(name), module):
            found[f"{path}.{name}"] = f"patched #{definition([value]).digest}"
        elif names == "*" and type(value) in _ROUTINES and value.__name__ != name:
            found[f"{path}.{name}"] = value.__name__
    if names == "*" and path != "torch":  # Dynamo wraps some of the functions there
        defaults = [value.__defaults__ for value in list(space.values()) if type(value) is types.FunctionType]
        found[f"{path}.*"] = f"#{digest([*map(outline, filter(None, defaults))])}"
    return found


def function_behind(value: object) -> Any:
    """Through a descriptor, a partial, and the decorators of libraries."""
    inner = getattr(value, _WRAPPED[type(value)]) if type(value) in _WRAPPED else value
    if type(inner) is types.FunctionType and hasattr(inner, "__wrapped__") and owner_of(inner) in _NOT_PATCHES:
        return function_behind(inner.__wrapped__)
    return inner


def is_patch(value: object, module: str) -> bool:
    """Whether an attribute of a library's module is the program's code, which the module has not imported itself."""
    if type(value) is types.FunctionType:  # the usual cases first, as a hit asks this thousands of times
        if value.__code__.co_filename.startswith(TORCH_FOLDER) and str(value.__module__).startswith("torch."):
            return False
    elif (
        type(value) in _ROUTINES
        or (issubclass(type(value), type) and value.__module__ == module)
        or (type(value) not in _WRAPPED and not callable(value))
    ):
        return False
    inner = function_behind(value)
    if not callable(inner) or owner_of(inner) in _NOT_PATCHES or is_generated(inner):
        return False
    package, lines = home(inner).partition(".")[0], linecache.getlines(getattr(sys.modules[module], "__file__", ""))
    return package == module.partition(".")[0] or not any(
        line.lstrip().startswith((f"import {package}", f"from {package}")) for line in lines
    )


def added_rules(names: list[str] | None) -> dict[str, object]:
    """What the program has registered for these overloads of torch's ops, or for any. Tracing runs that."""
    return operators.added_rules(names, has_programs_code)


def inductor_changes(ops: list[str], shipped: dict[str, dict[str, str]]) -> dict[str, str]:
    """Where Inductor's tables differ from `shipped` for these ops. A table that is not imported has not changed."""
    return {
        f"aten.{op} in Inductor's {table}": rules.get(op, "none")
        for table, rules in tables.inductor_rules(ops).items()
        for op in ops
        if rules.get(op) != shipped[table].get(op)
    }


def overrides(names: list[str]) -> dict[str, str]:
    """Fingerprint the program's rules for these overloads. Looking at all would take a tenth of a hit's time."""
    found = {name: f"#{definition([rule]).digest}" for name, rule in added_rules(names).items()}
    for name in map(operators.qualified, names):
        found |= {f"{name.replace('::', '.')} for {key}": kernels.NATIVE for key in kernels.native_overrides(name)}
    return found
