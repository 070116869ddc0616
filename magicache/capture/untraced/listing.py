"""List the functions of a library that have run, and those that were replaced. See Note [Patches to torch]."""

import gc
import itertools
import operator
import subprocess
import sys
import threading
import types
from typing import Any

from magicache.cpython.events import have_run
from magicache.cpython.wrappers import innermost
from magicache.keys.patches import Listing, function_behind, is_patch
from magicache.state import source_layout
from magicache.state.owners import is_programs
from magicache.torch_compat import private

Place = tuple[str, str]  # a class, as in a Listing, and an attribute
_code_of = operator.attrgetter("__code__")


class _Module:
    """The functions of one library module.

    Looking through a module takes long, so the result is kept until the module or one of its classes changes.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        scope = getattr(sys.modules.get(name), "__dict__", {})
        classes = {
            own: cls for own, cls in list(scope.items()) if issubclass(type(cls), type) and cls.__module__ == name
        }
        spaces = {"": scope} | {own: gc.get_referents(vars(cls))[0] for own, cls in classes.items()}  # behind the proxy
        self._owners, self._spaces = list(spaces), list(spaces.values())
        self._versions, self._members = [*map(private.dict_version, self._spaces)], [*map(_members_of, self._spaces)]
        self.patched: list[Place] = []
        self._places: list[Place] = []  # of its own functions
        self._functions: list[types.FunctionType] = []  # those, and their decorators
        self._place_numbers: list[int] = []  # of each of those
        codes = []
        for owner, space in spaces.items():
            for attribute, value in list(space.items()):
                if is_patch(value, name):
                    self.patched.append((owner, attribute))
                elif type(function := function_behind(value)) is types.FunctionType:
                    functions = _functions_down_to(function, value)
                    self._functions += functions
                    self._place_numbers += [len(self._places)] * len(functions)
                    self._places.append((owner, attribute))
                    codes.append(function.__code__)
        self._codes, self._have_run = [*map(_code_of, self._functions)], have_run(codes)
        self._ran: list[bool] | None = None
        self._listed: dict[str, str] = {}
        self._listed_functions: list[types.FunctionType] = []
        self._listed_codes: list[types.CodeType] = []

    def _touched(self) -> list[int]:
        """Return the positions of the namespaces that have been written to since they were last compared."""
        versions = [*map(private.dict_version, self._spaces)]
        if versions == self._versions:
            return []
        return [position for position, version in enumerate(versions) if version != self._versions[position]]

    def is_current(self) -> bool:
        """Say whether the module and its classes still have the members and the code that were listed.

        Versions alone do not tell: our own patches change those of a few modules at each compile, and leave the modules
        as they were.
        """
        for position in self._touched():
            version = private.dict_version(self._spaces[position])
            if not self._has_same_members(position):
                return False
            self._versions[position] = version
        return _have_codes(self._functions, self._codes)

    def _has_same_members(self, position: int) -> bool:
        before, now = self._members[position], _members_of(self._spaces[position])
        return before.keys() == now.keys() and all(map(operator.is_, before.values(), now.values()))

    def listed(self) -> dict[str, str]:
        """Return, by class, the names of the functions that have run or were replaced."""
        if (ran := self._have_run()) != self._ran:
            places = sorted([*itertools.compress(self._places, ran), *self.patched])
            groups = itertools.groupby(places, key=operator.itemgetter(0))
            self._ran, self._listed = ran, {owner: " ".join(name for _, name in group) for owner, group in groups}
            are_listed = [ran[number] for number in self._place_numbers]
            self._listed_functions = [*itertools.compress(self._functions, are_listed)]
            self._listed_codes = [*itertools.compress(self._codes, are_listed)]
        return self._listed

    def in_doubt(self, listed: dict[str, str]) -> dict[str, str]:
        """Return those of the `listed` classes that had a patch, or that may have got one since."""
        scope, touched = self._spaces[0], self._touched()
        is_loaded = getattr(sys.modules.get(self._name), "__dict__", None) is scope
        if not (is_loaded and _have_codes(self._listed_functions, self._listed_codes)):
            return listed
        owners = {self._owners[position] for position in touched} | {owner for owner, _ in self.patched}
        if "" in owners:  # a class may have been replaced
            owners |= {owner for owner in listed if scope.get(owner) is not self._members[0].get(owner)}
        return {owner: names for owner, names in listed.items() if owner in owners or names == "*"}


def _members_of(space: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in list(space.items()) if callable(value) or hasattr(type(value), "__get__")}


def _functions_down_to(function: types.FunctionType, value: object) -> list[types.FunctionType]:
    """Return the decorators in `value` that lead to `function`, and that function."""
    outer: Any = value if value is function else innermost(value)
    return [function] if outer is function else [outer, *_functions_down_to(function, outer.__wrapped__)]


def _have_codes(functions: list[types.FunctionType], codes: list[types.CodeType]) -> bool:
    return all(map(operator.is_, map(_code_of, functions), codes))


_modules: dict[str, _Module] = {}


def _modules_of(library: str, rechecks: bool) -> dict[str, _Module]:
    names = sorted(name for name in list(sys.modules) if source_layout.takes_part(name, library))
    stale = [name for name in names if name not in _modules or (rechecks and not _modules[name].is_current())]
    _modules.update({name: _Module(name) for name in stale})
    return {name: _modules[name] for name in names}


def listing(library: str) -> Listing:
    """Return, by module, the functions of a library that have run or were replaced.

    The modules of torch are not looked through again, as `patched_code` did that when the compile began.
    """
    modules = _modules_of(library, rechecks=library != "torch").items()
    found = {name: listed for name, module in modules if (listed := module.listed())}
    if library == "torch":
        for name, owners in source_layout.PUBLIC_NAMESPACES.items():
            found[name] = found.get(name, {}) | dict.fromkeys(owners, "*")
    return found


def in_doubt(listed: Listing) -> Listing:
    """Return a `listing` without the classes that had no patch and that nothing has touched since.

    It has the same patches, and they are found much sooner.
    """
    return {name: _modules[name].in_doubt(owners) if name in _modules else owners for name, owners in listed.items()}


def patched_code(rechecks: bool = True) -> list[tuple[str, str]]:
    """Return the module and the path of each attribute of torch that holds the program's code.

    Without `rechecks`, only the modules that were imported since the last call are looked through again.
    """
    modules = _modules_of("torch", rechecks).items()
    return [(name, ".".join(place).lstrip(".")) for name, module in modules for place in module.patched]


def system_wrappers() -> dict[int, list[types.FunctionType]]:
    """Return the functions that the program has put around Python's processes and threads, by id of their code.

    Tools for monitoring do that.
    """
    spaces = [vars(subprocess), vars(subprocess.Popen), vars(threading.Thread)]
    found: dict[int, list[types.FunctionType]] = {}
    for value in [value for space in spaces for value in list(space.values())]:
        if type(value) is types.FunctionType and is_programs(value.__code__):
            found.setdefault(id(value.__code__), []).append(value)
    return found
