"""A set of premises as plain data, and its first check in a process."""

import json
from types import CodeType
from typing import Any, NamedTuple

import torch

from magicache.errors import is_fatal
from magicache.premises.kinds import KINDS
from magicache.premises.members import one_check
from magicache.premises.scope import scope_of
from magicache.premises.state import portable_state

ROOT = -1
_MEMOIZED = frozenset({"is", "function", "value"})


Source = tuple[str, int]  # where to look: a Python expression in which `{0}` is the value of a parent source, and that


class Premise(NamedTuple):
    source: int
    kind: str
    argument: Any
    observed: Any


class Table(NamedTuple):
    state: dict[str, Any]  # empty where the state does not matter
    sources: list[Source]  # parents first
    premises: list[Premise]  # in the order of their sources
    objects: list[int]  # sources of which it matters which are one object,
    firsts: list[int]  # and for each, the first of them that was the same object
    names: dict[str, list[str]]  # by kind, the argument that all its premises have, which is too long to repeat

    def to_json(self) -> bytes:
        return json.dumps(self._asdict(), separators=(",", ":")).encode()

    @classmethod
    def from_json(cls, data: bytes) -> "Table":
        return cls(**json.loads(data))  # rows stay lists: making tuples of them would cost a millisecond

    def expression(self, index: int) -> str:
        template, parent = self.sources[index]
        return template.format("" if parent == ROOT else self.expression(parent))

    def accessors(self) -> CodeType:
        """Code that gives a function for each template. It is stored, as compiling it would slow a hit."""
        templates = dict.fromkeys(template for template, _ in self.sources)
        lines = [f"{template!r}: lambda v, L: {template.format('v')}," for template in templates]
        return compile("{\n" + "\n".join(lines) + "\n}", "<magicache sources>", "eval")


class Difference(NamedTuple):
    """The first premise that does not hold."""

    table: Table
    premise: Premise
    now: Any
    held: int  # how many held before it


class Check:
    def __init__(self) -> None:
        self.values: list[Any] = []  # of the sources
        self.difference: Difference | None = None
        self.only_shapes = False  # nothing differs but sizes, integers and source files


def check(table: Table, accessors: CodeType, frame: Any) -> Check:
    """Compare stored premises with a frame that is about to run."""
    result = Check()
    if table.state and (state := portable_state()) != table.state:
        result.difference = Difference(table, Premise(ROOT, "state", None, table.state), state, 0)
        return result
    with torch._C.DisableTorchFunction(), one_check():
        _check_premises(table, eval(accessors, scope_of(frame)), frame.f_locals, result)
    if result.difference is None:
        firsts = first_occurrences(table.objects, result.values)
        for source, before, now in zip(table.objects, table.firsts, firsts, strict=True):
            if before != now:
                result.difference = Difference(table, Premise(source, "same", None, before), now, len(table.premises))
                break
    return result


def first_occurrences(sources: list[int], values: list[Any]) -> list[int]:
    firsts: dict[int, int] = {}
    return [firsts.setdefault(id(values[source]), source) for source in sources]


def _check_premises(table: Table, fetch: dict[str, Any], local_values: dict[str, Any], result: Check) -> None:
    """Fetch each source only after the premises of its parents held, as a getter may be user code."""
    values, sources = result.values, table.sources
    shared = {kind: set(names) for kind, names in table.names.items()}
    observers = {name: kind.observe for name, kind in KINDS.items()}
    memo: dict[tuple[int, str], Any] = {}
    for held, (source, kind, argument, observed) in enumerate(table.premises):
        try:
            while len(values) <= source:
                template, parent = sources[len(values)]
                values.append(fetch[template](None if parent == ROOT else values[parent], local_values))
            value = values[source]
            if kind in _MEMOIZED:
                slot = (id(value), kind)
                now = memo.get(slot) or memo.setdefault(slot, observers[kind](value, argument))
            else:
                now = observers[kind](value, shared.get(kind, argument))
        except Exception as error:
            if is_fatal(error) and not isinstance(error, AssertionError):
                raise
            now = Missing(f"{type(error).__name__}: {error}")
        if now != observed:
            premise = Premise(source, kind, argument, observed)
            is_shape = _is_shape(premise, now)
            if result.difference is None or not is_shape:
                result.difference = Difference(table, premise, now, held)
            result.only_shapes = is_shape
            if not is_shape:
                return


class Missing(NamedTuple):
    """Stands for the observation of something that could not be reached."""

    why: str


def _is_shape(premise: Premise, now: Any) -> bool:
    """Whether this is a difference that Dynamo answers by making something dynamic, or that leaves that as it was."""
    if isinstance(now, Missing):
        return False
    if premise.kind == "tensor":
        return all(now[trait] == before or trait in ("size", "stride") for trait, before in premise.observed.items())
    if premise.kind == "equals":
        return now.lstrip("-").isdigit() and premise.observed.lstrip("-").isdigit()
    return premise.kind in ("holds", "marks", "source")
