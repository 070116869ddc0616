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
        scope = getattr(sys.modules.get(name), "__dict__", {})
        classes = {
            own: cls for own, cls in list(scope.items()) if issubclass(type(cls), type) and cls.__module__ == name
        }
        spaces = {"": scope} | {own: gc.get_referents(vars(cls))[0] for own, cls in classes.items()}  # behind the proxy
        self._spaces = list(spaces.values())
        self._versions, self._members = [*map(private.dict_version, self._spaces)], self._members_now()
        self.patched: list[Place] = []
        functions: dict[Place, types.FunctionType] = {}
        for owner, space in spaces.items():
            for attribute, value in list(space.items()):
                if is_patch(value, name):
                    self.patched.append((owner, attribute))
                elif type(function := function_behind(value)) is types.FunctionType:
                    functions[owner, attribute] = function
        self._functions = list(functions.values())
        self._codes = [*map(_code_of, self._functions)]
        self._places, self._have_run = list(functions), have_run(self._codes)
        self._listed: tuple[list[bool] | None, dict[str, str]] = (None, {})

    def _members_now(self) -> list[Any]:
        members = (value for space in self._spaces for value in list(space.values()))
        return [value for value in members if callable(value) or hasattr(type(value), "__get__")]

    def is_current(self) -> bool:
        """Say whether the module and its classes still have the members and the code that were listed.

        Versions alone do not tell: our own patches change those of a few modules at each compile, and leave the modules
        as they were.
        """
        if (versions := [*map(private.dict_version, self._spaces)]) != self._versions:
            if [*map(id, self._members_now())] != [*map(id, self._members)]:
                return False
            self._versions = versions
        return all(map(operator.is_, map(_code_of, self._functions), self._codes))

    def listed(self) -> dict[str, str]:
        """Return, by class, the names of the functions that have run or were replaced."""
        if (ran := self._have_run()) != self._listed[0]:
            places = sorted([*itertools.compress(self._places, ran), *self.patched])
            groups = itertools.groupby(places, key=operator.itemgetter(0))
            self._listed = ran, {owner: " ".join(name for _, name in group) for owner, group in groups}
        return self._listed[1]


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
