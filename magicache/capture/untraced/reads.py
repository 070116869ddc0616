"""Write the premises of untraced code, and the path to each object that it took from outside.

See Note [Untraced code].
"""

import enum
import functools
import os
import pathlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from magicache.capture.untraced.listing import in_doubt, listing
from magicache.capture.writer import CONSTANTS, TableWriter, by_name
from magicache.cpython.names import is_immutable, reference
from magicache.cpython.wrappers import BOUND_NATIVELY, is_cached_function, is_wrapper
from magicache.errors import Unportable
from magicache.explain.spelling import readable
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.hidden import Text
from magicache.fingerprint.public import LONGEST_SHORT_TEXT, PublicText, is_made_from, strings_in
from magicache.fingerprint.values import MISSING, digest
from magicache.fingerprint.walk import is_triton_kernel
from magicache.premises import kinds, registries
from magicache.premises.check import Checks
from magicache.premises.scope import Roots
from magicache.state import operators, source_layout
from magicache.state.owners import is_programs
from magicache.store.records import ROOT, SourceRow, Table, escaped


def has_library_state(cls: type) -> bool:
    """Say whether unobserved code may read the attributes of an instance, as torch's does those of a module."""
    bases = (base for base in cls.__mro__[:-1] if not is_programs(base))
    return any(is_immutable(base) or "__init__" in vars(base) for base in bases)


def named_roots(parts: Iterable[object]) -> dict[str, Any]:
    """Return these objects under the names that `Reads.add_root` gives them. Ops are left out, as each has a name."""
    unnamed = (part for part in parts if not isinstance(part, operators.OPERATORS))
    return {f"code{index}": part for index, part in enumerate(unnamed)}


class Reads(TableWriter):
    """The premises of the untraced code that ran in one trace or one backend."""

    def __init__(self, given: dict[str, object]) -> None:
        """Start an empty table. `given` has the passes and the like that are in the key, by their factors' names."""
        self.roots = Roots({})
        super().__init__(self.roots, given)
        self.libraries: set[str] = set()  # other than torch, whose functions were called
        self.operators: set[str] = set()  # the custom ops that took part
        self.kept: dict[str, Any] = {}  # what a graph may hold, by the name under which a load finds it again
        self._paths: dict[int, tuple[object, SourceRow]] = {}  # by id. A path is written down only if it is used
        self._opened: set[int] = set()
        self.public = PublicText()
        self.supplied: set[str] = set()  # the strings of the graph, which a load has from its own trace
        self._read_texts: set[str] = set()  # that were read one by one, and not as part of a container

    def refuse(self, subject: str, why: str) -> None:
        self.problems.append(f"the compiler runs {readable(subject)}, and {why}")

    def read(self, template: str, parent: int = ROOT) -> Any:
        """Repeat a read, require its result, and remember this path to it."""
        if (template, parent) in self._indices:
            return self.values[self._indices[template, parent]]
        source = self.source(template, parent)
        self.require(source, kinds.VALUE, Depth.SURFACE)
        self._meet(self.values[source], (template, parent))
        return self.values[source]

    def read_variable(self, name: str) -> None:
        """Require the present value of an environment variable."""
        value = os.environb.get(os.fsencode(name))
        self.require_variable(os.fsencode(name), value)
        self._read_texts.update([] if value is None else [os.fsdecode(value)])

    def secrets(self) -> set[str]:
        """Return the strings that the code has read and that are not public."""
        return {text for text in self._read_texts if not self.public.has(text)}

    def has_read(self, template: str, parent: int) -> bool:
        return (template, parent) in self._indices

    def add_root(self, value: object) -> None:
        """Add one of the program's objects that the graph holds. The frame finds it again through its own sources."""
        if isinstance(value, operators.OPERATORS):
            self.add_operator(value)
        elif not any(value is root for root in self.roots.f_locals.values()):
            self.roots.f_locals.update(named_roots([*self.roots.f_locals.values(), value]))
            self.add_path(f"L[{[*self.roots.f_locals][-1]!r}]")

    def add_path(self, expression: str) -> None:
        """Add a path to something that torch holds, and may call or take apart."""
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
        """Require the definition of an op, if it is a custom one."""
        if operators.is_custom(op) and (name := operators.name_of(op)) not in self.operators:
            self.operators.add(name)
            self.open(self.source(f"operator({name!r})"))

    def add_device_kernels(self, op: object) -> None:
        """Require the kernels of a custom op, for when the compile runs it on real tensors."""
        self.open(self.source(f"device_kernels({operators.name_of(op)!r})"))

    def path_to(self, value: object) -> int | None:
        """Return the source of an object from outside the compile, or None if it has none.

        A module or a class may also be found by its name.
        """
        if id(value) not in self._paths and _may_be_found_by_name(value) and (template := by_name(value)):
            self.read(template)
        return self.source(*self._paths[id(value)][1]) if id(value) in self._paths else None

    def has_path(self, value: object) -> bool:
        return id(value) in self._paths

    def offer(self, value: object, template: str, parent: int) -> None:
        """Remember a path that needs no premise of its own."""
        self._paths.setdefault(id(value), (value, (template, parent)))

    def use_whole(self, value: object) -> list[Any]:
        """Require the definition of an object that unobserved code may take apart.

        Return the program's objects in it.
        """
        source = self.path_to(value)
        return [] if source is None else self.open(source)

    def open(self, source: int) -> list[Any]:
        """Require the definition of a source's value, and return the program's objects in it, which get paths too."""
        whole = self.source("definition({0})", source)
        if source not in self._opened:
            self._opened.add(source)
            self.require(whole, kinds.DEFINITION)
            for index, part in enumerate(self.values[whole].parts):
                self._meet(part, (f"{{0}}.parts[{index}]", whole))
        return self.values[whole].parts

    def _meet(self, value: object, path: SourceRow) -> None:
        """Note that `path` leads to this value, and add the premises that a value of its type needs."""
        if type(value) in CONSTANTS or value is MISSING:
            self._read_texts.update(strings_in([value]))
        elif isinstance(value, operators.OPERATORS):
            self.add_operator(value)
        elif _has_no_state_of_its_own(value):
            self.open(self.source(*path))
        elif id(value) in self._paths:
            self.source(*path)  # so that it is required to be the same object
        elif not _is_of_the_compiler(value):
            self.offer(value, *path)
            self._meet_first(value, path)

    def _meet_first(self, value: object, path: SourceRow) -> None:
        """Add the premises that an object needs when the first path to it is found."""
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
        elif is_triton_kernel(value) or is_cached_function(value):
            self.open(self.source(*path))
        elif is_programs(type(value)):
            self.read("type({0})", self.source(*path))

    def keep(self, value: object) -> str:
        """Return the name under which a load finds this object, which must have a path."""
        return self._keep(self.source(*self._paths[id(value)][1]))

    def functions(self) -> list[types.FunctionType]:
        """Return the functions that were there before the compile."""
        found = [*self.values, *(value for value, _ in self._paths.values())]
        return [value for value in found if isinstance(value, types.FunctionType)]

    def _keep(self, source: int) -> str:
        """Have a load find the live object again, and return its name.

        A loaded graph must hold this very object, and so see later writes to it.
        """
        name = digest(self.expression(source), fingerprint(self.values[source], Depth.SURFACE))
        self.require(source, kinds.LIVE_OBJECT, name)
        self.kept[name] = self.values[source]
        return name

    def _spell_by_path(self, value: object) -> str:
        if isinstance(value, enum.Enum | pathlib.Path) or not self.has_path(value):
            return ""
        return escaped(self.expression(self.source(*self._paths[id(value)][1])))

    def _spell_text(self, value: Text, may_be_long: bool) -> str:
        text = os.fsdecode(value)
        if self.public.has(text):
            return escaped(repr(value))
        if value in self.texts.seen:
            return self.recalling(value)
        secrets = self.secrets()
        for secret in sorted(secrets, key=lambda each: (-len(each), each)):
            if type(value) is str and secret in text and secret in self.texts.seen:
                pieces = (self._spell_text(piece, may_be_long) for piece in text.split(secret))
                return f"{self.recalling(secret)}.join([{', '.join(pieces)}])"
        if is_made_from(text, secrets) or not (may_be_long or len(text) <= LONGEST_SHORT_TEXT):
            raise Unportable("it uses long text, or a part of a string that it read, which may be a secret")
        return escaped(repr(value))

    def require_libraries(self, *others: str) -> None:
        """Require that the program patches the libraries that ran in the same ways.

        See Note [Patches to torch]. These premises come last, as they take the longest to check.
        """
        for library in sorted({*self.libraries, *others}):
            listed = listing(library)
            with self.texts:
                patches = kinds.PATCHES.observe(library, in_doubt(listed))
            self.require(self.source(repr(library)), kinds.PATCHES, listed, patches)

    def adopt(self, table: Table, roots: Callable[[str], str | None]) -> dict[int, int]:
        sources = super().adopt(table, roots)
        for source in (sources[index] for index in table.objects if index in sources):
            self.offer(self.values[source], *self._table.sources[source])
        return sources

    def check_unchanged(self) -> None:
        """Refuse the code if what it read has changed since.

        See Note [State of a pass]. This also finds a read that would give something else each time.
        """
        if self.values and not self.problems:
            with self.refuse_on_error("code"):
                self.verify(Checks.of(self.table(), []), self.supplied)

    def table(self) -> Table:
        """Return the premises so far as a table."""
        return self._close({}, [index for index, value in enumerate(self.values) if self.has_path(value)])


def _may_be_found_by_name(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return not source_layout.is_of_the_compiler(value.__name__)
    return isinstance(value, type) and is_programs(value)


def _has_no_state_of_its_own(value: object) -> bool:
    """Say whether it only holds other objects, so that torch or Python takes it apart unobserved."""
    return isinstance(value, tuple | frozenset) or (is_wrapper(value) and not is_cached_function(value))


def _is_of_the_compiler(value: object) -> bool:
    """Say whether this is one of torch's own tables or handles, which a module of the program's has imported."""
    if is_programs(value) or isinstance(value, type | types.FunctionType | types.ModuleType):
        return False
    return id(value) in _globals_of_the_compiler(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _globals_of_the_compiler(module_count: int) -> dict[int, object]:
    modules = (module for name, module in list(sys.modules.items()) if source_layout.is_of_the_compiler(name))
    return {id(value): value for module in modules for value in list(getattr(module, "__dict__", {}).values())}
