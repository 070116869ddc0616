"""Keep a log of what the trace of a frame writes to, and of whose attributes it reads.

Dynamo leaves the real objects alone while it traces. So an object that it has written to is no longer what it seems.
"""

from __future__ import annotations

from typing import NamedTuple

from magicache.capture.trace.reads import attributes_of, real_object, realized
from magicache.capture.trace.stamping.values import UNKNOWN
from magicache.torch_compat.compiler.dynamo import variables
from magicache.torch_compat.compiler.protocols import Variable

_SINGLETONS = (None, True, False)


class Write(NamedTuple):
    owner: Variable
    name: str | None = None  # of the attribute, or None if the owner is a list, a dict or the like
    before: Variable | None = None  # None if the attribute was still that of the real object
    after: Variable | None = None


class Writes:
    """The writes of one attempt at a frame. The length of the log serves as a clock."""

    def __init__(self) -> None:
        self.log: list[Write] = []
        self.asked: list[Variable] = []  # Dynamo asks whether a cell, a global or an attribute was written, to read it
        self._last: dict[int, int] = {}  # by the id of a variable, the time just after the last write to it

    @property
    def now(self) -> int:
        return len(self.log)

    def note(self, write: Write) -> None:
        self.log.append(write._replace(owner=realized(write.owner)))
        self._last[id(self.log[-1].owner)] = self.now

    def is_written(self, variable: Variable | None, since: int = 0) -> bool:
        return self._last.get(id(variable), 0) > since

    def net(self, start: int, end: int | None = None) -> list[Write]:
        """Return one write for each attribute that was written in this time, from its first state to its last."""
        found: dict[tuple[int, str | None], Write] = {}
        for write in self.log[start:end]:
            first = found.setdefault((id(write.owner), write.name), write)
            found[id(write.owner), write.name] = first._replace(after=write.after)
        return list(found.values())

    def changed(self, start: int, end: int | None = None) -> list[Variable]:
        """Return the variables that were written to in this time, but for those whose attributes were all put back."""
        return [write.owner for write in self.net(start, end) if not is_put_back(write)]


def reaches_far(variable: Variable) -> bool:
    """Say whether a change to this may show in code that never gets hold of it, as one to a class or a global does."""
    is_definition = issubclass(type(variable), variables.UserDefinedClassVariable | variables.PythonModuleVariable)
    return is_definition or (variable.source is not None and "GLOBAL" in variable.source.guard_source.name)


def is_put_back(write: Write) -> bool:
    """Say whether a write leaves an attribute as it was."""
    if write.name is None or write.after is None:
        return False
    if write.before is not None and realized(write.before) is realized(write.after):
        return True
    before = _real_attribute(write.owner, write.name) if write.before is None else real_object(write.before, UNKNOWN)
    return any(before is each and real_object(write.after, UNKNOWN) is each for each in _SINGLETONS)


def _real_attribute(owner: Variable, name: str) -> object:
    """Return an attribute that the real object has itself, or UNKNOWN."""
    return attributes_of(real_object(owner)).get(name, UNKNOWN) if owner.source else UNKNOWN
