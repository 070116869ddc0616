"""Write a table of premises. `frame/builder.py` does so for a trace, and `untraced/reads.py` for untraced code."""

import enum
import sys
from collections.abc import Callable
from typing import Any

from magicache import kinds
from magicache.keys.names import reference
from magicache.premises.scope import scope_of
from magicache.store.records import ROOT, Premise, SourceRow, Table


class TableWriter:
    """Each source is followed as it is added, and each premise is observed on the live value."""

    def __init__(self, frame: Any, given: dict[str, object]) -> None:
        self.values: list[Any] = []  # of the sources
        self.problems: list[str] = []  # what no premise covers
        self._scope, self._locals = scope_of(frame, given), frame.f_locals
        self._table = Table({}, [], [], [], [], {})
        self._accessors: dict[str, Callable[[object, object], object]] = {}  # by template
        self._indices: dict[SourceRow, int] = {}
        self._premises: dict[tuple[int, str, str], Premise] = {}  # by source, kind and argument

    def source(self, template: str, parent: int = ROOT) -> int:
        row = (sys.intern(template), parent)
        if row not in self._indices:
            if template not in self._accessors:
                self._accessors[template] = eval(f"lambda v, L: {template.format('v')}", self._scope)
            self.values.append(self._accessors[template](None if parent == ROOT else self.values[parent], self._locals))
            self._indices[row] = len(self._table.sources)
            self._table.sources.append(row)
        return self._indices[row]

    def expression(self, source: int) -> str:
        return self._table.expression(source)

    def require(self, source: int, kind: kinds.Kind, argument: object = None) -> Any:
        """Add a premise, and give its observation."""
        if (slot := (source, kind, repr(argument))) not in self._premises:
            self._premises[slot] = Premise(source, kind.name, argument, kind.observe(self.values[source], argument))
        return self._premises[slot].observed

    def require_here(self, kind: kinds.Kind, argument: object = None) -> Any:
        """A premise on the process or the machine, whose argument says all."""
        return self.require(self.source("None"), kind, argument)

    def _in_order(self) -> list[tuple[int, str, Any, Any]]:
        """The premises as a table holds them: by source, and as plain tuples."""
        return sorted((premise[:] for premise in self._premises.values()), key=lambda premise: premise[0])


def by_name(value: object) -> str:
    """A template that finds a class, a function or an enum's member in another process. Empty if it has no name."""
    if named := reference(value):
        return f"resolve{named!r}"
    if isinstance(value, enum.Enum) and (named := reference(type(value))):
        return f"resolve{named!r}[{value.name!r}]"
    return ""
