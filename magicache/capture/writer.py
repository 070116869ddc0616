"""Write a table of premises: all that the recorders of a trace and of untraced code have in common.

`trace/builder.py` and `untraced/reads.py` each add how they find a path to an object, and which strings are secrets.
"""

import abc
import contextlib
import enum
import json
import os
import pathlib
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from magicache.cpython.names import class_name, home, reference
from magicache.errors import Unportable, raise_if_emergency
from magicache.explain import changes
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.hidden import Text, Texts, hash_of
from magicache.premises import kinds
from magicache.premises.check import Check, Checks, check, first_occurrences
from magicache.premises.scope import scope_of
from magicache.state import operators
from magicache.store.records import ROOT, Missing, Premise, SourceRow, Table, escaped

CONSTANTS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, type(...), range})
_LOCAL = re.compile(r"\bL\['(\w+)'\]")


class TableWriter(abc.ABC):
    """Writes a table of premises.

    Each source is followed as it is added, and each premise is observed on the live value.
    """

    def __init__(self, frame: Any, given: dict[str, object]) -> None:
        self.values: list[Any] = []  # of the sources
        self.problems: list[str] = []  # what no premise covers
        self.texts = Texts()  # that its premises have hashed, or that its sources may recall
        self._frame = frame
        self._scope, self._locals = scope_of(frame, self.texts, given), frame.f_locals
        self._table = Table({}, [], [], [], [], {})
        self._accessors: dict[str, Callable[[object, object], object]] = {}  # by template
        self._indices: dict[SourceRow, int] = {}
        self._premises: dict[tuple[int, str, str], Premise] = {}  # by source, kind and argument
        self._written: dict[str, Any] = {}  # the arguments and observations, by their JSON

    @abc.abstractmethod
    def refuse(self, subject: str, why: str) -> None:
        """Add a problem, which keeps what was compiled from being stored."""

    @abc.abstractmethod
    def _spell_text(self, text: Text, may_be_long: bool) -> str:
        """Spell a string so that no secret in it is written down. See Note [Hidden text]."""

    @abc.abstractmethod
    def _spell_by_path(self, value: object) -> str:
        """Spell a value through the source that led to it, or return an empty string."""

    @contextlib.contextmanager
    def refuse_on_error(self, subject: str) -> Iterator[None]:
        """Refuse `subject` if the block cannot make its premises."""
        try:
            yield
        except Exception as error:
            self.refuse_for(subject, error)

    def refuse_for(self, subject: str, error: Exception) -> None:
        """Refuse `subject` because of an error that was raised while its premises were made."""
        self.refuse(subject, str(error) if isinstance(error, Unportable) else repr(error))
        raise_if_emergency(error)

    def source(self, template: str, parent: int = ROOT) -> int:
        """Return the number of the source that applies `template` to the value of `parent`."""
        return self._add_source(template, parent)

    def _add_source(self, template: str, parent: int) -> int:
        row = (sys.intern(template), parent)
        if row not in self._indices:
            if template not in self._accessors:
                self._accessors[template] = eval(f"lambda v, L: {template.format('v')}", self._scope)
            with self.texts:
                value = self._accessors[template](None if parent == ROOT else self.values[parent], self._locals)
            self.values.append(value)
            self._indices[row] = len(self._table.sources)
            self._table.sources.append(row)
        return self._indices[row]

    def expression(self, source: int) -> str:
        """Return the whole Python expression of a source."""
        return self._table.expression(source)

    def require(self, source: int, kind: kinds.Kind, argument: object = None, observed: object = None) -> Any:
        """Add a premise and return its observation, which is made now unless one is given."""
        return self._premise(source, kind, argument, observed).observed

    def _premise(self, source: int, kind: kinds.Kind, argument: object, observed: object) -> Premise:
        slot = (source, kind.name, json.dumps(argument))
        if slot not in self._premises:
            if observed is None:
                with self.texts:
                    observed = kind.observe(self._value_to_observe(source, kind), argument)
            if (written := self._as_written([argument, observed])) != [argument, observed]:
                raise Unportable(f"{argument!r} cannot be written down")
            self._premises[slot] = Premise(source, kind.name, *written)
        return self._premises[slot]

    def _value_to_observe(self, source: int, kind: kinds.Kind) -> object:
        return self.values[source]

    def _as_written(self, data: object) -> Any:
        """Make equal data one object, which is stored and loaded once for all the layers of a model."""
        if (text := json.dumps(data)) not in self._written:
            self._written[text] = json.loads(text)
        return self._written[text]

    def require_variable(self, name: bytes, value: bytes | None) -> int:
        """Require the value that was read from the environment, of which only a hash is stored. Return its source."""
        source = self.source(escaped(f"module('os').environ._data.get({name!r})"))
        with self.texts:
            self.require(source, kinds.VALUE, Depth.VARIABLE, fingerprint(value, Depth.VARIABLE))
        return source

    def require_here(self, kind: kinds.Kind, argument: object = None) -> Any:
        """Add a premise on the process or the machine, and return its observation."""
        return self.require(self.source("None"), kind, argument)

    def recalling(self, text: Text) -> str:
        """Return a template that finds a string again by its hash. An earlier premise has to have hashed it."""
        self.texts.seen.add(text)
        return f"recall({hash_of(text)!r})"

    def require_text(self, text: Text) -> None:
        """Require that a load can recall a string, of which a blob holds only the hash."""
        self.require(self.source(self.recalling(text)), kinds.SOURCE_RESOLVES)

    def spell(self, value: Any, may_be_long: bool = False) -> str:
        """Return an expression for a key or an argument, as part of a template."""
        if template := self._spell_by_path(value):
            return template
        if type(value) in (str, bytes):
            return self._spell_text(value, may_be_long)
        if isinstance(value, pathlib.Path):
            return f"module('pathlib').Path({self._spell_text(os.fspath(value), may_be_long)})"
        if type(value) in (tuple, list, torch.Size):
            items = "".join(f"{self.spell(item, may_be_long)}, " for item in value)
            if type(value) is torch.Size:
                return f"torch.Size([{items}])"
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if type(value) in CONSTANTS:
            return escaped(repr(value))
        if isinstance(value, operators.OPERATORS[:2]):
            return f"torch.ops.{value}"
        if isinstance(value, enum.Enum):
            return f"{self.spell(type(value))}[{value.name!r}]"
        if template := by_name(value):
            return template
        if (name := getattr(value, "__name__", "")) and getattr(torch, name, None) is value:
            return f"torch.{name}"
        raise Unportable(f"it uses a {class_name(type(value))}, which has no name in another process")

    def adopt(self, table: Table, roots: Callable[[str], str | None]) -> dict[int, int]:
        """Take over another table's premises, and return our source for each of its own.

        `roots` gives our expression for each of its `L[name]`, or None to leave out all that lies under that one.
        """
        sources = {ROOT: ROOT}
        for index, (template, parent) in enumerate(table.sources):
            if parent in sources and all(map(roots, _LOCAL.findall(template))):
                ours = _LOCAL.sub(lambda found: escaped(roots(found[1]) or ""), template)
                sources[index] = self._add_source(ours, sources[parent])
        for source, kind, argument, observed in table.premises:
            if source in sources:
                known = self._premise(sources[source], kinds.BY_NAME[kind], argument, observed)
                if known.observed != observed:
                    raise Unportable("what the compiler reads changed while it ran")
        return sources

    def verify(self, checks: Checks, known: Iterable[str] = (), with_slow: bool = True) -> Check:
        """Check the premises as a later process will, with the strings that it knows. Refuse them if one fails now."""
        result = check(checks, self._frame, self._scope["GIVEN"], known, with_slow)
        if (found := result.difference) is None:
            return result
        if isinstance(found.now, Missing) and "recall(" in checks.table.expression(found.premise.source):
            raise Unportable("it needs text that it made from a string which may be a secret")
        change = changes.of_premise(found.table, found.premise, found.now, {}).text
        raise Unportable(f"what it reads changed while it was compiled ({change})")

    def _close(self, state: dict[str, Any], objects: list[int]) -> Table:
        """Return the table. `objects` are the sources of which it matters whether two lead to one object."""
        if self.values:
            self.require(len(self.values) - 1, kinds.SOURCE_RESOLVES)  # so that a check fetches every source
        by_source = sorted(self._premises.values(), key=lambda premise: premise.source)
        premises = [premise[:] for premise in by_source]  # as plain tuples
        firsts = first_occurrences(objects, self.values)
        return self._table.replace(state=state, premises=premises, objects=objects, firsts=firsts)


def by_name(value: object) -> str:
    """Return a template that finds a module, a class, a function or an enum's member by name, or an empty string."""
    if isinstance(value, types.ModuleType):
        return f"module({home(value)!r})" if sys.modules.get(value.__name__) is value else ""
    if named := reference(value):
        return f"resolve{named!r}"
    if isinstance(value, enum.Enum) and (named := reference(type(value))):
        return f"resolve{named!r}[{value.name!r}]"
    return ""
