"""Find what the program has changed in the modules that the child imports for itself.

Note [Changes to imported modules]
A new process has torch and each package as they were installed. The server's have changed since, in such places:

    timm.layers.config._USE_FUSED_ATTN = 0           # a global of a module
    LlamaMLP.forward = fused_forward                 # an attribute of a class, or of an object that is a global
    torch._inductor.lowering.lowerings[op] = mine    # an item of a dict that any of those holds

So the child imports the packages that the call uses, and reports an outline of each such place. It is then sent every
value whose outline is another in the server. torch's own state follows from what each process has run, so of torch the
child gets only the places that hold the program's code. `keys/process_state.py` has its settings.
"""

from __future__ import annotations

import collections
import functools
import pickle
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from magicache.cpython.names import class_name, home, is_immutable, load_module, resolve
from magicache.cpython.wrappers import held_by, innermost, is_wrapper
from magicache.runtime.background.pickler import SCALARS, ProgramPickler, scope_of
from magicache.state import compiler_marks, operators, tables
from magicache.state.owners import Owner, is_programs, owner_of_module

Change = Callable[[], object]  # makes one change in the child
Outlines = dict[str, bytes]  # by module. Each is pickled alone, so that reading one does not hold the GIL for long
_Space = tuple[str, dict[Any, Any]]  # the path from a module to a holder of places, and a copy of what it holds
_LARGEST_TABLE = 5000  # a container with more items is data
_DEPTH = 4  # of the wrappers and tuples in which the program's code is looked for
_WITHOUT_PLACES = frozenset((*SCALARS, types.FunctionType, types.ModuleType))
_OF_PYTHON = ("__builtins__", "__annotations__", "__dict__", "__slotnames__", "__warningregistry__", "__doc__")


def outline_packages(packages: set[str], copied: set[str]) -> Outlines:
    """Return the outline of each place in the imported modules of these packages. The child calls this."""
    marked, outlines = _marked_ids(), {}
    for module, scope in _modules(lambda name: name.partition(".")[0] in packages and name not in copied):
        places = {
            (path, _outline(key, marked)): _outline(value, marked)
            for path, space in _spaces(module, scope)
            for key, value in space.items()
        }
        outlines[module] = pickle.dumps(places)
    return outlines


def changes_to_packages(outlines: Outlines) -> Iterator[Change]:
    """Yield a change for each place whose outline differs from the child's. See Note [Changes to imported modules]."""
    marked = _marked_ids()
    for module, scope in _modules(outlines.__contains__):
        theirs = pickle.loads(outlines[module])
        for path, space in _spaces(module, scope):
            for key, value in space.items():
                is_module = issubclass(type(value), types.ModuleType)
                if not is_module and theirs.get((path, _outline(key, marked))) != _outline(value, marked):
                    yield functools.partial(_set, module, path, key, value)


def changes_to_torch(pickler: ProgramPickler) -> Iterator[Change]:
    """Yield a change for each place in torch that holds copied code, such as a patch or an entry in a registry."""
    for module, scope in _modules(lambda name: owner_of_module(name) is Owner.TORCH):
        places = [(path, *item) for path, space in _spaces(module, scope) for item in space.items()]
        changed = [place for place in places if _is_copied(place[1], pickler) or _is_copied(place[2], pickler)]
        # A registry may be several dicts. What the others have under the same key goes with the entry.
        keys = {key for path, key, _ in changed if path and type(key) in SCALARS}
        if keys:
            changed += [place for place in places if place[0] and _are_scalars(*place[1:]) and place[1] in keys]
        yield from (functools.partial(_set, module, *place) for place in changed)
    for function, substitute in tables.substitutes().items():
        if _is_copied(substitute, pickler):
            yield functools.partial(tables.add_substitute, function, substitute)
    for name, matcher in tables.pattern_passes():
        for target, entries in [*matcher.patterns.items()]:
            added = [entry for entry in entries if _is_copied((*vars(entry).values(),), pickler)]
            yield from (functools.partial(tables.add_pattern, name, target, entry) for entry in added)


def marks_of(definitions: list[Any]) -> Iterator[Change]:
    """Yield calls that mark these functions and classes as they are marked here, as by `allow_in_graph`."""
    for table, ids in compiler_marks.tables_by_id().items():
        yield from (
            functools.partial(compiler_marks.add_to_table, table, each) for each in definitions if id(each) in ids
        )


def _modules(is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, module in sys.modules.copy().items():
        if is_wanted(name) and issubclass(type(module), types.ModuleType):
            yield name, scope_of(module)
            time.sleep(0)  # a request that waits for the GIL gets it now, and not only after Python's switch interval


def _spaces(module: str, scope: dict[str, Any]) -> Iterator[_Space]:
    """Yield a module's globals, the attributes of its classes and objects, and the items of the dicts in those."""
    spaces = {"": _without_pythons(scope)}
    for name, value in [*spaces[""].items()]:
        cls = type(value)
        if issubclass(cls, type):
            if not is_immutable(value) and vars(value).get("__module__") == module:
                spaces[name] = _without_pythons(vars(value))
        elif cls not in _WITHOUT_PLACES and cls.__dictoffset__ and _is_object_of_a_package(cls):
            spaces[name] = _without_pythons(scope_of(value))
    for path, space in spaces.items():
        yield path, space
        for name, value in space.items():
            if issubclass(type(value), dict) and dict.__len__(value) <= _LARGEST_TABLE:
                yield f"{path}.{name}".lstrip("."), dict(dict.items(value))


def _is_object_of_a_package(cls: type) -> bool:
    return not issubclass(cls, dict | types.ModuleType) and is_programs(cls)


def _without_pythons(space: Any) -> dict[str, Any]:
    """Return a copy of a namespace, without what Python keeps there for itself."""
    copy = space.copy()
    for name in _OF_PYTHON:
        copy.pop(name, None)
    return copy


def _marked_ids() -> set[int]:
    return set().union(*compiler_marks.tables_by_id().values())


def _outline(value: Any, marked: set[int], depth: int = 2) -> object:
    """Return what tells a value from one that may take its place, and is equal in two processes."""
    cls = type(value)
    if cls in SCALARS:
        return repr(value)
    if cls in (list, tuple, set, frozenset) and depth and len(value) <= _LARGEST_TABLE:
        items = [_outline(item, marked, depth - 1) for item in [*value]]
        return frozenset(items) if cls in (set, frozenset) else tuple(items)
    inner = innermost(value)
    if type(inner) is types.FunctionType:
        return inner.__code__.co_filename, inner.__code__.co_firstlineno, id(value) in marked
    if issubclass(type(inner), type):
        return class_name(inner), id(value) in marked
    if type(inner) is types.BuiltinFunctionType:
        return inner.__name__
    is_named = home(cls) == "torch" and is_immutable(cls) and not cls.__dictoffset__  # as a dtype is
    return str(value) if is_named or issubclass(cls, operators.OPERATORS) else class_name(cls)


def _is_copied(value: Any, pickler: ProgramPickler, depth: int = _DEPTH) -> bool:
    """Say whether this is a definition of a copied module, an instance of one, or a wrapper around either."""
    cls = type(value)
    if cls in SCALARS:
        return False
    is_function = cls is types.FunctionType
    if pickler.is_copied(value if is_function or issubclass(cls, type) else cls):
        return True
    if is_function:
        parts = held_by(value) if value.__closure__ else []
    elif issubclass(cls, tuple):
        parts = [*tuple.__iter__(value)]
    else:
        parts = held_by(value) if is_wrapper(value) else []
    return depth > 0 and any(_is_copied(part, pickler, depth - 1) for part in parts)


def _are_scalars(*values: object) -> bool:
    return all(type(value) in SCALARS for value in values)


def _set(module: str, path: str, key: Any, value: Any) -> None:
    """Put a value in one place. A list or a set is filled in place, as other modules may have imported it."""
    holder = resolve(module, path) if path else load_module(module)
    if isinstance(holder, type):
        setattr(holder, key, value)
        return
    space = holder if isinstance(holder, dict) else scope_of(holder)
    current = dict.get(space, key)
    if type(current) is type(value) is list:
        current[:] = value
    elif type(current) is type(value) is set:
        current.update(value)
    else:  # the method of a subclass may change the key, as it did in the server
        base: Any = collections.OrderedDict if isinstance(space, collections.OrderedDict) else dict
        base.__setitem__(space, key, value)
