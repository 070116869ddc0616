"""Write the premises of a frame, observing each on the live frame, and note which of them later calls check."""

import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from magicache.capture.trace.recheck import Guard, generate
from magicache.capture.trace.secrets import Secrets
from magicache.capture.writer import TableWriter, by_name
from magicache.cpython.names import names_with_address
from magicache.cpython.wrappers import cell_values
from magicache.errors import Unportable, raise_if_fatal
from magicache.explain.spelling import readable
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.hidden import Text, hash_of
from magicache.fingerprint.public import strings_in, without_secrets
from magicache.premises import kinds, rechecks
from magicache.premises.check import Checks
from magicache.premises.rechecks import Recheck
from magicache.state import distributed, meshes
from magicache.store.records import ROOT, SourceRow, escaped
from magicache.torch_compat.protocols import Frame

_OF_AN_OP = re.compile(r"\.ops\.(?!aten\b)")
_ARGUMENT_OR_DEFAULT = re.compile(r"(L|\{0\}\.__kwdefaults__)\['(\w+)'\]")


class TableBuilder(TableWriter):
    """Writes the premises of a frame. Any of its `problems` makes the frame JIT."""

    def __init__(
        self,
        frame: Frame,
        secrets: Secrets,
        copies: dict[int, tuple[Any, Any]],
        given: dict[str, object],
        has_imports: bool = False,
    ) -> None:
        """Start an empty table. `copies` has containers as they were when the trace read them."""
        super().__init__(frame, given)
        self.secrets, self._copies, self._locals = secrets, copies, frame.f_locals
        self._after_imports: list[tuple[str, Callable[[], object]]] | None = [] if has_imports else None
        self._definitions: dict[int, int] = {}  # id of a class or a module -> the first source that gave it
        self.addresses: dict[int, int] = {}  # what the trace may have taken the id() of -> its source
        self._guards: dict[tuple[int, str], Guard] = {}  # by id of the premise and name of the recheck
        self._guards_on: dict[int, list[Guard]] = defaultdict(list)  # the same, by source
        self._firsts: dict[int, int] = {}  # id of a value -> the first source that gave it
        self._pairs: dict[tuple[int, int], None] = {}
        self._rechecked: tuple[int, int, bool] | None = None  # how many guards and pairs, and the state

    def refuse(self, subject: str, why: str) -> None:
        self.problems.append(self.secrets.scrubbed(f"{readable(subject)}: {why}"))

    def refuse_for(self, subject: str, error: Exception) -> None:
        raise_if_fatal(error)
        super().refuse_for(subject, error)

    def in_turn(self, subject: str, require: Callable[[], object]) -> None:
        """Add the premises about `subject` now. If it is an op, wait for those of the imports, which may define it."""
        if self._after_imports is not None and _OF_AN_OP.search(subject):
            self._after_imports.append((subject, require))
        else:
            with self.refuse_on_error(subject):
                require()

    def end_imports(self) -> None:
        """Add the premises that have waited for those of the imports."""
        waiting, self._after_imports = self._after_imports or [], None
        for subject, require in waiting:
            self.in_turn(subject, require)

    def _spell_by_path(self, value: object) -> str:
        is_address = type(value) is int and value in self.addresses
        return f"id({escaped(self.expression(self.addresses[value]))})" if is_address else ""  # type: ignore[index]

    def _spell_text(self, text: Text, may_be_long: bool) -> str:
        """Spell a string, or refuse one that was made from a secret.

        A secret that was read is spelt out here, and `source` then puts its hash in its place.
        """
        if any(self.secrets.may_be_one(each) and not self.secrets.is_read(each) for each in strings_in([text])):
            raise Unportable("it uses text that it made from a string which may be a secret")
        return escaped(repr(text))

    def source(self, template: str, parent: int = ROOT) -> int:
        if template == "{0}":
            return parent
        # Many sources lead to one class or module. A premise says that each still does, so its contents need one check.
        parent = parent if parent == ROOT else self._definitions.get(id(self.values[parent]), parent)
        if self._is_of_a_mesh(parent, meshes.GROUPS_BY_NAME):
            by_label = {f"{{0}}[{name!r}]": label for name, label in distributed.labels().items()}
            template = f"{{0}}[group_name({by_label[template]!r})]" if template in by_label else template
        template = self._without_secrets(self._without_address(template, parent), parent)
        is_new = (template, parent) not in self._indices
        index = self._add_source(template, parent)
        if is_new:
            self._firsts.setdefault(id(self.values[index]), index)
            if isinstance(self.values[index], type | types.ModuleType):
                self._definitions.setdefault(id(self.values[index]), index)
                self.require_value(index, recheck=rechecks.IDENTITY)
        return index

    def _without_address(self, template: str, parent: int) -> str:
        """Return a template that finds an argument or its default by its place, if its name holds an id()."""
        if not (found := _ARGUMENT_OR_DEFAULT.fullmatch(template)) or not names_with_address([found[2]]):
            return template
        mapping = self._locals if parent == ROOT else self.values[parent].__kwdefaults__
        return f"by_place({found[1]}, {names_with_address(mapping).index(found[2])})"

    def _without_secrets(self, template: str, parent: int) -> str:
        """Return the template with each string that may be a secret found by its hash."""

        def by_hash(spelt: str) -> str | None:
            text = spelt.replace("{{", "{").replace("}}", "}")
            return self._hidden(text, parent) if self.secrets.is_read(text) else None

        return without_secrets(template, by_hash)

    def _hidden(self, text: str, parent: int) -> str:
        """Return a template for a secret: a key of the dict `parent`, or else a string that a premise has hashed."""
        self.secrets.hidden_keys.add(text)
        container = None if parent == ROOT else self.values[parent]
        if issubclass(type(container), dict | types.MappingProxyType) and text in container:  # type: ignore[operator]
            return f"key_of({{0}}, {hash_of(text)!r})"
        return self.recalling(text)

    def type_of(self, source: int) -> int:
        """Require the class of a source's value, and return the source of that class."""
        return self.source("type({0})", source)

    def class_source(self, cls: type) -> int | None:
        """Return the first source that led to a class, or None."""
        return self._definitions.get(id(cls))

    def locate(self, value: object) -> list[int]:
        """Return the sources that lead to an object: one that the trace used, and the name that a graph calls it by."""
        sources = [self._firsts[id(value)]] if id(value) in self._firsts else []
        if template := by_name(value):
            sources.append(self.source(template))
        sources = sources or self._inside_wrappers(value)
        if not sources:
            raise Unportable("the compiler uses it, and no name leads to it")
        return sources

    def _inside_wrappers(self, value: object) -> list[int]:
        """Return sources that reach an object through a function's closure or attribute.

        That may be the only way to it, as after `nonstrict_trace`.
        """
        sources = []
        for source, wrapper in self.instances(types.FunctionType):
            cells = (i for i, held in enumerate(cell_values(wrapper.__closure__)) if held is value)
            sources += [self.source(f"{{0}}.__closure__[{index}].cell_contents", source) for index in cells]
            names = (name for name, held in vars(wrapper).items() if held is value and name.isidentifier())
            sources += [self.source(f"{{0}}.{name}", source) for name in names]
        return sources

    def globals_source(self, scope: dict[str, Any]) -> int:
        """Return a source for the globals of a function that was traced."""
        if scope is self._scope["G"]:
            return self.source("G")
        if getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None) is scope:
            return self.source(f"vars(module({scope['__name__']!r}))")
        for source, function in self.instances(types.FunctionType):
            if function.__globals__ is scope:
                return self.source("{0}.__globals__", source)
        raise Unportable("it is looked up in globals that no name leads to")

    def is_rechecked(self, source: int, *ways: Recheck) -> bool:
        """Say whether later calls check a source in one of these ways."""
        return any(recheck in ways for _, recheck in self._guards_on[source])

    def is_fixed(self, source: int) -> bool:
        """Say whether a guard fixes the value of a source, so that a read of it needs no other premise."""
        premises = (premise for premise, _ in self._guards_on[source])
        whole = (kinds.TENSOR, kinds.GROUP_NAME)
        return any(kind in whole or (kind == kinds.VALUE and depth != Depth.CLASS) for _, kind, depth, _ in premises)

    def guarded_code(self) -> list[Any]:
        """Return the functions and code objects that a premise already fingerprints."""
        premises = self._premises.values()
        values = (self.values[at] for at, kind, depth, _ in premises if kind == kinds.VALUE and depth == Depth.VALUE)
        return [value for value in values if isinstance(value, types.FunctionType | types.CodeType)]

    def requirements(self) -> list[Guard]:
        """Return each premise so far, once for each way in which it is checked."""
        guarded = {id(premise) for premise, _ in self._guards.values()}
        once = [(premise, rechecks.ONCE) for premise in self._premises.values() if id(premise) not in guarded]
        return [*self._guards.values(), *once]

    def spells(self, text: str) -> bool:
        """Say whether the template of any source contains this text."""
        return any(text in template for template in self._accessors)

    def parent_of(self, source: int) -> SourceRow:
        """Return the template of a source and the number of its parent."""
        return self._table.sources[source]

    def require(
        self,
        source: int,
        kind: kinds.Kind,
        argument: object = None,
        observed: object = None,
        recheck: Recheck | None = None,
    ) -> Any:
        """Add a premise and return its observation. Later calls check it by `recheck`, or else as its kind says."""
        premise, recheck = self._premise(source, kind, argument, observed), recheck or kind.recheck
        if recheck is not rechecks.ONCE and (slot := (id(premise), recheck.name)) not in self._guards:
            self._guards[slot] = (premise, recheck)
            self._guards_on[source].append((premise, recheck))
        return premise.observed

    def require_value(self, source: int, depth: Depth = Depth.VALUE, recheck: Recheck = rechecks.ONCE) -> None:
        """Require that the value of a source has the fingerprint that it has now."""
        names_groups = self._is_name_of_a_group(source) or self._is_of_a_mesh(source, meshes.GROUP_NAMES)
        if names_groups:  # see Note [Group labels]
            self.require(source, kinds.GROUP_NAME, recheck=recheck)
        else:
            self.require(source, kinds.VALUE, depth, recheck=recheck)

    def _is_name_of_a_group(self, source: int) -> bool:
        """Say whether a source reads a group's name from that group, or from a mesh that has it."""
        template, parent = self.parent_of(source)
        if type(self.values[source]) is not str:
            return False
        if template == "{0}.group_name":
            return distributed.is_group(self.values[parent])
        return self._is_of_a_mesh(parent, meshes.GROUP_NAMES)

    def _is_of_a_mesh(self, source: int, attribute: str) -> bool:
        """Say whether a source leads to this attribute of a mesh."""
        if source == ROOT:
            return False
        template, parent = self.parent_of(source)
        return template == f"{{0}}.{attribute}" and meshes.is_mesh(self.values[parent])

    def require_variable(self, name: bytes, value: bytes | None) -> int:
        source = super().require_variable(name, value)
        self.require_value(source, Depth.VARIABLE, rechecks.EQUALITY)
        return source

    def _value_to_observe(self, source: int, kind: kinds.Kind) -> object:
        value = self.values[source]
        _, as_it_was_read = self._copies.get(id(value), (value, value))
        if not kind.is_of_container or type(as_it_was_read) is not type(value):
            return value
        is_same_set = type(value) is set and value == as_it_was_read  # whose copy may have another order
        return value if is_same_set else as_it_was_read

    def require_names(self, kind: kinds.Kind, names: set[str], sources: list[int]) -> None:
        """Add a premise for each source, which says which of these names it has."""
        self._table.names[kind.name] = sorted(names)
        if names:
            for source in sources:
                self.require(source, kind, None, kind.observe(self.values[source], names))

    def instances(self, among: type | tuple[type, ...]) -> list[tuple[int, Any]]:
        """Return each object of these classes that the sources lead to, with the first source that does."""
        found = ((source, self.values[source]) for source in self._firsts.values())
        return [(source, value) for source, value in found if issubclass(type(value), among)]

    def require_same(self, first: int, second: int) -> None:
        """Have later calls check that two sources lead to one object."""
        if first != second:
            self._pairs[min(first, second), max(first, second)] = None

    def pairs(self) -> list[tuple[int, int]]:
        """Return the sources of which later calls check that they lead to one object."""
        return list(self._pairs)

    def check_the_rest_once(self, has_state: bool) -> None:
        """Have later calls recheck only what was required up to here, and grad mode and the like if `has_state`."""
        self._rechecked = (len(self._guards), len(self._pairs), has_state)

    def finish(self, state: dict[str, Any]) -> Checks:
        """Close the table, and return it with the generated check of later calls."""
        paired = {source for pair in self._pairs for source in pair}
        objects = [i for i, value in enumerate(self.values) if state and (i in paired or has_identity(value))]
        table = self._close(state, objects)
        guard_count, pair_count, has_state = self._rechecked or (len(self._guards), len(self._pairs), True)
        guards, pairs = list(self._guards.values())[:guard_count], list(self._pairs)[:pair_count]
        checks = Checks.of(table, generate(table, guards, pairs, has_state))
        return checks.replace(legend=self.secrets.public.legend([*self._written], self.texts))


def has_identity(value: object) -> bool:
    """Say whether a trace can tell this object from an equal one."""
    if isinstance(value, type | torch.Tensor | list | dict | set) or type(value) in (object, types.FunctionType):
        return True
    if isinstance(value, tuple | frozenset | types.MappingProxyType | types.CellType | types.MethodType):
        return False
    try:
        fingerprint(value, Depth.STATELESS)
    except Unportable:
        return True
    return False
