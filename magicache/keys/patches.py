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

from magicache.cpython.names import home
from magicache.cpython.wrappers import innermost, is_wrapper
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.values import digest
from magicache.keys.edits import edited_files
from magicache.state import dispatcher, operators, tables
from magicache.state.owners import LIBRARIES, Owner, is_added_rule, is_generated, owner_of
from magicache.torch_compat.private import TORCH_FOLDER

Listing = dict[str, dict[str, str]]  # module -> class, or "" for the module itself -> names, with spaces between

_NATIVE = {types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType}
_ROUTINES = {types.FunctionType, *_NATIVE}
_NOT_PATCHES = (*LIBRARIES, Owner.MAGICACHE)


def patches(library: str, listing: Listing, known: dict[Any, Any]) -> dict[str, str]:
    """Return how the listed parts of a library differ from its release. See Note [Patches to torch].

    `known` keeps the answers within one check, since the graphs of a frame list nearly the same functions.
    """
    found = edited_files(library.partition(".")[0], listing)
    for module, owners in listing.items():
        if scope := getattr(sys.modules.get(module), "__dict__", None):
            for owner, names in owners.items():
                if (changes := known.get((module, owner, names))) is None:
                    changes = known[module, owner, names] = _changes_in_part(scope, module, owner, names)
                found |= changes
    return found


def _changes_in_part(scope: dict[str, Any], module: str, owner: str, names: str) -> dict[str, str]:
    """Return the patches among these names of a module, or of its class `owner`. `*` stands for all names."""
    path, space = module, scope
    if owner:
        cls, path = scope.get(owner), f"{module}.{owner}"
        if is_patch(cls, module):
            return {path: f"patched {fingerprint(cls, Depth.DEFINITION)}"}
        space = getattr(cls, "__dict__", {})
    if names == "*":
        return _changes_in_public_namespace(module, path, space)
    found = {}
    for name in names.split():
        value: Any = space.get(name)
        # A hit asks about thousands, and most are like this. Under torch's frame hook, a call for each is slow.
        is_own = type(value) is types.FunctionType and value.__globals__ is scope and value.__closure__ is None
        if not (is_own and value.__code__.co_filename.startswith(TORCH_FOLDER)) and is_patch(value, module):
            found[f"{path}.{name}"] = _patched(value)
    return found


def _changes_in_public_namespace(module: str, path: str, space: Any) -> dict[str, str]:
    """Return its patches. A changed default counts too, and so does one function of torch's in place of another."""
    found = {}
    # Most are native functions under their own names.
    others = [each for each in list(space.items()) if type(each[1]) not in _NATIVE or each[1].__name__ != each[0]]
    for name, value in others:
        if is_patch(value, module) or type(value) is functools.partial:
            found[f"{path}.{name}"] = _patched(value)
        elif type(value) in _ROUTINES and value.__name__ != name:
            found[f"{path}.{name}"] = value.__name__
    if path != "torch":  # Dynamo wraps some of the functions there
        defaults = [value.__defaults__ for _, value in others if type(value) is types.FunctionType]
        found[f"{path}.*"] = f"#{digest([fingerprint(each, Depth.OUTLINE) for each in filter(None, defaults)])}"
    return found


def _patched(value: object) -> str:
    return f"patched {fingerprint([value], Depth.DEFINITION)}"


def function_behind(value: object) -> Any:
    """Return the callable behind wrappers, and behind the decorators of libraries."""
    inner = innermost(value)
    if type(inner) is types.FunctionType and hasattr(inner, "__wrapped__") and owner_of(inner) in _NOT_PATCHES:
        return function_behind(inner.__wrapped__)
    return inner


def is_patch(value: object, module: str) -> bool:
    """Say whether an attribute of a library's module is the program's code that the module did not import itself."""
    if type(value) is types.FunctionType:  # the usual cases first, as a hit asks this thousands of times
        is_torchs = value.__code__.co_filename.startswith(TORCH_FOLDER) and str(value.__module__).startswith("torch.")
        if is_torchs and (value.__closure__ is None or "__wrapped__" not in value.__dict__):
            return False
    elif (
        type(value) in _ROUTINES
        or (issubclass(type(value), type) and value.__module__ == module)
        or not (callable(value) or is_wrapper(value))
    ):
        return False
    inner = function_behind(value)
    if not callable(inner) or owner_of(inner) in _NOT_PATCHES or is_generated(inner):
        return False
    package = home(inner).partition(".")[0]
    lines = linecache.getlines(getattr(sys.modules[module], "__file__", ""))
    if package == module.partition(".")[0]:
        return True
    imports = (f"import {package}", f"from {package}")
    return not any(line.lstrip().startswith(imports) for line in lines)


def added_rules(names: list[str] | None) -> dict[str, object]:
    """Return the rules that the program has registered for these overloads of torch's ops, or for all.

    Tracing runs them.
    """
    return operators.added_rules(names, is_added_rule)


def inductor_changes(ops: list[str], shipped: dict[str, dict[str, str]]) -> dict[str, str]:
    """Return where Inductor's tables differ from `shipped` for these ops.

    A table that is not imported has not changed.
    """
    return {
        f"aten.{op} in Inductor's {table}": rules.get(op, "none")
        for table, rules in tables.inductor_rules(ops).items()
        for op in ops
        if rules.get(op) != shipped[table].get(op)
    }


def overrides(names: list[str]) -> dict[str, str]:
    """Fingerprint the program's rules for these overloads. Looking at all would take a tenth of a hit's time."""
    found = {name: fingerprint([rule], Depth.DEFINITION) for name, rule in added_rules(names).items()}
    for name in map(operators.qualified, names):
        found |= {
            f"{name.replace('::', '.')} for {key}": dispatcher.NATIVE for key in dispatcher.native_overrides(name)
        }
    return found
