"""Collect premises into a table, observing each on the live frame."""

import contextlib
import json
import os
import re
import sys
import types
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import torch

from magicache import kinds
from magicache.capture.frame import recheck
from magicache.capture.frame.secrets import Secrets
from magicache.capture.table import TableWriter, by_name
from magicache.errors import Unportable, raise_if_fatal
from magicache.explain.spelling import readable
from magicache.keys.names import cell_values
from magicache.keys.values import describe, digest
from magicache.premises.check import Checks, first_occurrences
from magicache.store.records import ROOT, Premise, SourceRow, Table, escaped
from magicache.torch_compat import distributed
from magicache.torch_compat.protocols import Frame

_ROOT = re.compile(r"L\['\w+'\]")


class TableBuilder(TableWriter):
    """Any of its `problems` makes the frame JIT."""

    def __init__(
        self, frame: Frame, secrets: Secrets, copies: dict[int, tuple[Any, Any]], given: dict[str, object]
    ) -> None:
        """`copies` has containers as they were when the trace read them."""
        super().__init__(frame, given)
        self.secrets, self._copies = secrets, copies
        self._definitions: dict[int, int] = {}  # id of a class or a module -> the first source that gave it
        self._written: dict[str, Any] = {}
        self._kinds: dict[int, set[kinds.Kind]] = defaultdict(set)  # by source
        self._firsts: dict[int, int] = {}  # id of a value -> the first source that gave it
        self.recallable: set[str] = set()  # secrets that a check of these premises finds again
        self._pairs: dict[tuple[int, int], None] = {}
        self._rechecked: tuple[int, int, bool] | None = None  # how many premises and pairs, and the state

    @contextlib.contextmanager
    def covering(self, subject: str) -> Iterator[None]:
        """Note it as a problem if `subject` cannot be made a premise."""
        try:
            yield
        except Exception as error:
            raise_if_fatal(error)
            detail = error if isinstance(error, Unportable) else repr(error)
            self.problems.append(self.secrets.scrubbed(f"{readable(subject)}: {detail}"))

    def source(self, template: str, parent: int = ROOT) -> int:
        if template == "{0}":
            return parent
        # Many sources lead to one class or module. A premise says that each still does, so its contents need one check.
        parent = parent if parent == ROOT else self._definitions.get(id(self.values[parent]), parent)
        template = self._without_secrets(template, parent)
        is_new = (template, parent) not in self._indices
        index = super().source(template, parent)
        if is_new:
            self._firsts.setdefault(id(self.values[index]), index)
            if isinstance(self.values[index], type | types.ModuleType):
                self._definitions.setdefault(id(self.values[index]), index)
                self.require(index, kinds.IS)
        return index

    def adopt(self, table: Table, roots: dict[str, list[int]]) -> None:
        """Take over the premises of a graph, or of untraced code. `roots` has our sources for each of its `L[name]`."""
        spelt = {f"L[{name!r}]": escaped(self.expression(sources[0])) for name, sources in roots.items()}
        indices: list[int] = []
        for template, parent in table.sources:
            template = _ROOT.sub(lambda match: spelt[match[0]], template)
            indices.append(super().source(template, ROOT if parent == ROOT else indices[parent]))
        for source, kind, argument, observed in table.premises:
            self.require(indices[source], kinds.named(kind), argument, observed)

    def _without_secrets(self, template: str, parent: int) -> str:
        for key in self.secrets.keys:
            if (spelt := escaped(repr(key))) in template:
                is_its_key = parent != ROOT and isinstance(self.values[parent], dict)
                found = f"key_of({{0}}, {digest(key)!r})" if is_its_key else f"recall({digest(key)!r})"
                template = template.replace(spelt, found)
                self.recallable.add(key)
        return template

    def type_of(self, source: int) -> int:
        return self.source("type({0})", source)

    def class_source(self, cls: type) -> int | None:
        return self._definitions.get(id(cls))

    def locate(self, value: object) -> list[int]:
        """The sources that lead to an object: one that the trace used, and the name that a stored graph calls."""
        sources = [self._firsts[id(value)]] if id(value) in self._firsts else []
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            sources.append(self.source(f"module({value.__name__!r})"))
        elif template := by_name(value):
            sources.append(self.source(template))
        sources = sources or self._inside_wrappers(value)
        if not sources:
            raise Unportable("the compiler uses it, and no name leads to it")
        return sources

    def _inside_wrappers(self, value: object) -> list[int]:
        """A function's closure or attribute may be the only way to an object, as after `nonstrict_trace`."""
        sources = []
        for source, wrapper in self.instances(types.FunctionType):
            cells = (i for i, held in enumerate(cell_values(wrapper.__closure__)) if held is value)
            sources += [self.source(f"{{0}}.__closure__[{index}].cell_contents", source) for index in cells]
            names = (name for name, held in vars(wrapper).items() if held is value and name.isidentifier())
            sources += [self.source(f"{{0}}.{name}", source) for name in names]
        return sources

    def globals_source(self, scope: dict[str, Any]) -> int:
        if scope is self._scope["G"]:
            return self.source("G")
        if getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None) is scope:
            return self.source(f"vars(module({scope['__name__']!r}))")
        for source, function in self.instances(types.FunctionType):
            if function.__globals__ is scope:
                return self.source("{0}.__globals__", source)
        raise Unportable("it is looked up in globals that no name leads to")

    def kinds_of(self, source: int) -> set[kinds.Kind]:
        return self._kinds[source]

    def guarded_code(self) -> list[Any]:
        """The functions and code objects that a premise already fingerprints."""
        values = (self.values[at] for at, kind, _ in self._premises if kinds.HAS_CODE in kinds.BY_NAME[kind].traits)
        return [value for value in values if isinstance(value, types.FunctionType | types.CodeType)]

    def spells(self, text: str) -> bool:
        return any(text in template for template in self._accessors)

    def parent_of(self, source: int) -> SourceRow:
        return self._table.sources[source]

    def require(self, source: int, kind: kinds.Kind, argument: object = None, observed: object = None) -> Any:
        """Add a premise and give its observation, which is made now unless one is given."""
        template, parent = self.parent_of(source)
        is_name_of_group = template == "{0}.group_name" and distributed.is_group(self.values[parent])
        if is_name_of_group and kind in (kinds.EQUALS, kinds.VALUE):
            source, kind = parent, kinds.INSTANCE  # see Note [Group labels]
        slot = (source, kind, repr(argument))
        if slot not in self._premises:
            value = self.values[source]
            _, as_it_was_read = self._copies.get(id(value), (value, value))
            if kinds.OF_CONTAINER in kind.traits and type(as_it_was_read) is type(value):
                is_same_set = type(value) is set and value == as_it_was_read  # whose copy may have another order
                value = value if is_same_set else as_it_was_read
            observed = kind.observe(value, argument) if observed is None else observed
            if (written := self._as_written([argument, observed])) != [argument, observed]:
                raise Unportable(f"{argument!r} cannot be written down")
            if kind == kinds.SECRET and isinstance(value, str | bytes):
                self.recallable |= self.secrets.values & {os.fsdecode(value)}
            self._kinds[source].add(kind)
            self._premises[slot] = Premise(source, kind.name, *written)
        return self._premises[slot].observed

    def _as_written(self, data: object) -> Any:
        """Equal data become one object, which is stored and loaded once for all the layers of a model."""
        if (text := json.dumps(data)) not in self._written:
            self._written[text] = json.loads(text)
        return self._written[text]

    def require_variable(self, name: bytes, value: bytes | None) -> None:
        """Of the environment. Only a hash of its value is stored."""
        source = self.source(escaped(f"module('os').environ._data.get({name!r})"))
        self.require(source, kinds.SECRET, None, kinds.SECRET.observe(value, None))

    def require_names(self, kind: kinds.Kind, names: set[str], sources: list[int]) -> None:
        """Add a premise for each source, which says which of these names it has."""
        self._table.names[kind.name] = sorted(names)
        if names:
            for source in sources:
                self.require(source, kind, None, kind.observe(self.values[source], names))

    def instances(self, among: type | tuple[type, ...]) -> list[tuple[int, Any]]:
        """Each one that the sources lead to, with the first source that does."""
        found = ((source, self.values[source]) for source in self._firsts.values())
        return [(source, value) for source, value in found if issubclass(type(value), among)]

    def require_same(self, first: int, second: int) -> None:
        if first != second:
            self._pairs[min(first, second), max(first, second)] = None

    def check_the_rest_once(self, has_state: bool) -> None:
        """Later calls recheck only what was required up to here, and grad mode and the like if `has_state`."""
        self._rechecked = (len(self._premises), len(self._pairs), has_state)

    def finish(self, state: dict[str, Any]) -> Checks:
        self.require(self.source("True"), kinds.REACHED)  # the last source, so that a check fetches them all
        paired = {source for pair in self._pairs for source in pair}
        objects = [i for i, value in enumerate(self.values) if state and (i in paired or _has_identity(value))]
        premises = self._in_order()
        firsts = first_occurrences(objects, self.values)
        table = self._table.replace(state=state, premises=premises, objects=objects, firsts=firsts)
        count, pairs, has_state = self._rechecked or (len(premises), len(self._pairs), True)
        later = list(self._premises.values())  # one that is checked once keeps its place, as a kind with no recheck
        later[count:] = [Premise(premise.source, kinds.REACHED.name, None, None) for premise in later[count:]]
        later.sort(key=itemgetter(0))
        return Checks.of(table, recheck.generate(table.replace(premises=later), list(self._pairs)[:pairs], has_state))


def _has_identity(value: object) -> bool:
    """Whether a trace can tell this object from an equal one."""
    if isinstance(value, type | torch.Tensor | list | dict | set) or type(value) in (object, types.FunctionType):
        return True
    if isinstance(value, tuple | frozenset | types.MappingProxyType | types.CellType | types.MethodType):
        return False
    try:
        describe(value)
    except Unportable:
        return True
    return False
