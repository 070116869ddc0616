"""The premises of untraced code, and the path to each object that it took from outside. See Note [Untraced code]."""

import contextlib
import enum
import functools
import json
import os
import pathlib
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from magicache import kinds
from magicache.capture.table import TableWriter, by_name
from magicache.capture.untraced.listing import listing
from magicache.errors import Unportable
from magicache.explain import changes
from magicache.explain.spelling import readable
from magicache.keys.names import class_name, home, is_immutable, reference
from magicache.keys.owners import is_programs
from magicache.keys.values import LONGEST_TEXT, digest
from magicache.keys.walk import BOUND_NATIVELY, is_triton_kernel
from magicache.premises import lookups, registries
from magicache.premises.check import Checks, check, first_occurrences
from magicache.premises.scope import Roots
from magicache.store.records import ROOT, Premise, SourceRow, Table, escaped
from magicache.torch_compat import operators, source_layout

NATIVE = (*BOUND_NATIVELY, types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
CONSTANTS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, type(...), range})
# They have no state of their own, and torch or Python takes them apart unobserved.
_HOLDERS = (tuple, frozenset, types.MethodType, functools.partial, staticmethod, classmethod, property)
_SHORTEST_SECRET = 8
_ROOT = re.compile(r"\bL\['(\w+)'\]")


def module_and_name(function: object) -> tuple[str, str]:
    """The module and the name of a function, or of the class of a callable object."""
    if not isinstance(function, NATIVE):
        return home(function), getattr(function, "__name__", None) or type(function).__name__
    holder = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    return getattr(function, "__module__", None) or home(holder), function.__name__


def has_library_state(cls: type) -> bool:
    """Whether code that is not observed may read an instance's attributes, as torch's does those of a module."""
    bases = (base for base in cls.__mro__[:-1] if not is_programs(base))
    return any(is_immutable(base) or "__init__" in vars(base) for base in bases)


def leaves(values: Iterable[object]) -> list[Any]:
    """What is in these arguments, through lists, tuples and dicts."""
    found: list[object] = []
    for value in values:
        if issubclass(type(value), list | tuple | dict):
            found += leaves(dict.values(value) if isinstance(value, dict) else value)  # type: ignore[arg-type]
        else:
            found.append(value)
    return found


def named_roots(parts: Iterable[object]) -> dict[str, Any]:
    """The objects that `Reads.add_root` names, under those names. An op is found by its own."""
    return {
        f"code{index}": part for index, part in enumerate(p for p in parts if not isinstance(p, operators.OPERATORS))
    }


class Reads(TableWriter):
    def __init__(self, given: dict[str, object]) -> None:
        """`given` has the passes and the like that are in the key, by the names of their factors."""
        self.roots = Roots({})
        super().__init__(self.roots, given)
        self.libraries: set[str] = set()  # other than torch, whose functions were called
        self.operators: set[str] = set()  # the custom ops that took part
        self.kept: dict[str, Any] = {}  # what a graph may hold, by the name under which a load finds it again
        self._paths: dict[int, tuple[object, SourceRow]] = {}  # by id. A path is written down only if it is used
        self._opened: set[int] = set()
        self._texts: dict[str, int] = {}  # that were read, with their sources
        self._variables: set[str] = set()  # the values of those of the environment

    @contextlib.contextmanager
    def covering(self, subject: str) -> Iterator[None]:
        """Note it as a problem if the block cannot make its premises."""
        try:
            yield
        except Exception as error:
            self.refuse(subject, error)

    def refuse(self, subject: str, why: object) -> None:
        detail = why if isinstance(why, Unportable | str) else repr(why)
        self.problems.append(f"the compiler runs {readable(subject)}, and {detail}")

    def read(self, template: str, parent: int = ROOT) -> Any:
        """Repeat a read, require its result, and remember this path to it."""
        if (template, parent) in self._indices:
            return self.values[self._indices[template, parent]]
        source = self.source(template, parent)
        self.require(source, kinds.READ)
        self._meet(self.values[source], (template, parent))
        return self.values[source]

    def read_variable(self, name: str) -> None:
        if value := self.read(escaped(f"module('os').environ.get({name!r})")):
            self._variables.add(value)

    def has_read(self, template: str, parent: int) -> bool:
        return (template, parent) in self._indices

    def add_root(self, value: object) -> None:
        """One of the program's objects that the graph holds. The frame finds it again through its own sources."""
        if isinstance(value, operators.OPERATORS):
            self.add_operator(value)
        elif not any(value is root for root in self.roots.f_locals.values()):
            self.roots.f_locals.update(named_roots([*self.roots.f_locals.values(), value]))
            self.add_path(f"L[{[*self.roots.f_locals][-1]!r}]")

    def add_path(self, expression: str) -> None:
        """To something that torch holds, and may call or take apart."""
        value = self.read(escaped(expression))
        source = self.source(escaped(expression))
        if type(value) is types.FunctionType and is_programs(value):
            self._keep(source)
        elif callable(value) and is_programs(type(value)) and is_immutable(type(value)):
            raise Unportable("it is native code, and what that does cannot be seen")
        elif not callable(value) or has_library_state(type(value)):
            self.open(source)
        if source in self._opened and type(value) not in CONSTANTS:
            for part in self.open(source):
                if is_programs(part) and not isinstance(part, type) and has_library_state(type(part)):
                    self.use_whole(part)

    def add_operator(self, op: object) -> None:
        if operators.is_custom(op) and (name := operators.name_of(op)) not in self.operators:
            self.operators.add(name)
            self.open(self.source(f"operator({name!r})"))

    def add_device_kernels(self, op: object) -> None:
        self.open(self.source(f"device_kernels({operators.name_of(op)!r})"))

    def path_to(self, value: object) -> int | None:
        """The source of an object from outside the compile. A module or a class may also be found by its name."""
        if id(value) not in self._paths:
            if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
                if not source_layout.is_of_the_compiler(value.__name__):
                    self.read(f"module({home(value)!r})")
            elif isinstance(value, type) and is_programs(value) and (template := by_name(value)):
                self.read(template)
        return self.source(*self._paths[id(value)][1]) if id(value) in self._paths else None

    def has_path(self, value: object) -> bool:
        return id(value) in self._paths

    def offer(self, value: object, template: str, parent: int) -> None:
        """Remember a path that needs no premise of its own."""
        self._paths.setdefault(id(value), (value, (template, parent)))

    def use_whole(self, value: object) -> list[Any]:
        """For an object that unobserved code may take apart. Gives the program's objects in it."""
        source = self.path_to(value)
        return [] if source is None else self.open(source)

    def open(self, source: int) -> list[Any]:
        whole = self.source("definition({0})", source)
        if source not in self._opened:
            self._opened.add(source)
            self.require(whole, kinds.DEFINITION)
            for index, part in enumerate(self.values[whole].parts):
                self._meet(part, (f"{{0}}.parts[{index}]", whole))
        return self.values[whole].parts

    def _meet(self, value: object, path: SourceRow) -> None:
        if type(value) in CONSTANTS or value is lookups.MISSING:
            if type(value) is str and len(value) >= _SHORTEST_SECRET:
                self._texts.setdefault(value, self.source(*path))
        elif isinstance(value, operators.OPERATORS):
            self.add_operator(value)
        elif isinstance(value, _HOLDERS):
            self.open(self.source(*path))
        elif id(value) in self._paths:
            self.source(*path)  # so that it is required to be the same object
        elif not _is_of_the_compiler(value):
            self.offer(value, *path)
            self._meet_first(value, path)

    def _meet_first(self, value: object, path: SourceRow) -> None:
        if isinstance(value, torch.Tensor):
            self.open(self.source(*path))
            self._keep(self.source(*path))
        elif isinstance(value, type):
            if is_programs(value):
                self.open(self.source(*path))
                for registry in registries.BY_CLASS:  # which `copy` and `tree_map` ask, unobserved
                    self.require(self.source(*path), kinds.REGISTERED, registry)
        elif isinstance(value, types.FunctionType):
            is_nameless_closure = value.__closure__ and not reference(value)
            is_wrapper = is_nameless_closure or is_programs(getattr(value, "__wrapped__", None))
            if is_wrapper and not is_programs(value):  # as a library's decorator makes
                self.open(self.source(*path))
        elif isinstance(value, BOUND_NATIVELY) and not isinstance(value.__self__, type | types.ModuleType | None):
            self.read("{0}.__self__", self.source(*path))  # as after `lookup = TABLE.get`
        elif is_triton_kernel(value) or isinstance(value, functools._lru_cache_wrapper):
            self.open(self.source(*path))
        elif is_programs(type(value)):
            self.read("type({0})", self.source(*path))

    def keep(self, value: object) -> str:
        """The name under which a load finds this object, which has a path."""
        return self._keep(self.source(*self._paths[id(value)][1]))

    def functions(self) -> list[types.FunctionType]:
        """Those that were there before the compile."""
        found = [*self.values, *(value for value, _ in self._paths.values())]
        return [value for value in found if isinstance(value, types.FunctionType)]

    def _keep(self, source: int) -> str:
        """A loaded graph must hold this very object, and so see later writes to it."""
        name = digest(self.expression(source), lookups.surface(self.values[source]))
        self.require(source, kinds.KEPT, name)
        self.kept[name] = self.values[source]
        return name

    def spelt(self, value: Any, may_be_long: bool = False) -> str:
        """An expression for a key or an argument, as part of a template."""
        if isinstance(value, str) and value in self._texts:
            return escaped(self.expression(self._texts[value]))
        if isinstance(value, str | bytes | pathlib.PurePath):
            text = os.fsdecode(value)
            holds_variable = any(len(secret) >= _SHORTEST_SECRET and secret in text for secret in self._variables)
            if holds_variable or not (may_be_long or len(text) <= LONGEST_TEXT or text in sys.modules):
                raise Unportable("it uses long text, or text from the environment, which may be a secret")
        if isinstance(value, pathlib.Path):
            return f"module('pathlib').Path({escaped(repr(str(value)))})"
        if type(value) in (tuple, torch.Size):
            items = f"({''.join(f'{self.spelt(part, may_be_long)}, ' for part in value)})"
            return items if type(value) is tuple else f"torch.Size({items})"
        if type(value) is torch.device:
            return f"device({str(value)!r})"
        if isinstance(value, operators.OPERATORS[:2]):
            return f"torch.ops.{value}"
        if isinstance(value, enum.Enum):
            return f"{self.spelt(type(value))}[{value.name!r}]"
        if type(value) in CONSTANTS:
            return escaped(repr(value))
        if self.has_path(value):
            return escaped(self.expression(self.source(*self._paths[id(value)][1])))
        if template := by_name(value):
            return template
        if (name := getattr(value, "__name__", "")) and getattr(torch, name, None) is value:
            return f"torch.{name}"
        raise Unportable(f"it uses a {class_name(type(value))}, which has no name in another process")

    def require_libraries(self, *others: str) -> None:
        """See Note [Patches to torch]. These come last, as they take the longest to check."""
        for library in sorted({*self.libraries, *others}):
            self.require(self.source(repr(library)), kinds.PATCHES, listing(library))

    def adopt(self, table: Table, roots: dict[str, str | None]) -> None:
        """Take over another table. `roots` has our name for each of its roots, or None to leave out that one."""
        sources: dict[int, int] = {ROOT: ROOT}
        for index, (template, parent) in enumerate(table.sources):
            if parent in sources and all(roots.get(name, name) for name in _ROOT.findall(template)):
                renamed = _ROOT.sub(lambda found: f"L[{roots.get(found[1], found[1])!r}]", template)
                sources[index] = self.source(renamed, sources[parent])
        for index, kind, argument, observed in table.premises:
            if index in sources:
                premise = Premise(sources[index], kind, argument, observed)
                known = self._premises.setdefault((premise.source, kind, repr(argument)), premise)
                if json.dumps(known) != json.dumps(premise):
                    raise Unportable("what the compiler reads changed while it ran")
        for source in (sources[index] for index in table.objects if index in sources):
            self.offer(self.values[source], *self._table.sources[source])

    def check_unchanged(self) -> None:
        """See Note [State of a pass]. This also finds a read that would give something else each time."""
        if self.values and not self.problems:
            with self.covering("code"):
                if found := check(Checks.of(self.table(), []), self.roots, self._scope["GIVEN"]).difference:
                    change = changes.of_premise(*found[:3], {}).text
                    raise Unportable(f"what that reads changed while it was compiled ({change})")

    def table(self) -> Table:
        """The last source has a premise, so that a check fetches them all."""
        if self.values:
            self.require(len(self.values) - 1, kinds.REACHED)
        objects = [index for index, value in enumerate(self.values) if self.has_path(value)]
        firsts = first_occurrences(objects, self.values)
        return self._table.replace(premises=self._in_order(), objects=objects, firsts=firsts)


def _is_of_the_compiler(value: object) -> bool:
    """One of torch's own tables or handles, which a module of the program's has imported."""
    if is_programs(value) or isinstance(value, type | types.FunctionType | types.ModuleType):
        return False
    return id(value) in _globals_of_the_compiler(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _globals_of_the_compiler(module_count: int) -> dict[int, object]:
    modules = (module for name, module in list(sys.modules.items()) if source_layout.is_of_the_compiler(name))
    return {id(value): value for module in modules for value in list(getattr(module, "__dict__", {}).values())}
