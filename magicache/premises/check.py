"""The first check of a variant's premises in a process."""

from __future__ import annotations

import marshal
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from magicache import kinds
from magicache.errors import is_fatal
from magicache.keys.values import outline
from magicache.premises.members import one_check
from magicache.premises.scope import scope_of
from magicache.record import Record
from magicache.store.records import ROOT, Missing, Premise, Table
from magicache.torch_compat.private import DisableTorchFunction
from magicache.torch_compat.thread_state import portable_state


class Checks(Record):
    """The blob `checks`. It has the table too, which takes far longer to read from the JSON that is for people."""

    table: Table
    accessors: CodeType  # gives a function for each template of a source
    recheck: list[CodeType]  # the check of later calls

    @classmethod
    def of(cls, table: Table, recheck: list[CodeType]) -> Checks:
        lines = {f"{template!r}: lambda v, L: {template.format('v')},": None for template, _ in table.sources}
        return cls(table, compile("\n".join(["{", *lines, "}"]), "<magicache sources>", "eval"), recheck)

    def to_bytes(self) -> bytes:
        return marshal.dumps((vars(self.table), self.accessors, self.recheck))

    @classmethod
    def from_bytes(cls, data: bytes) -> Checks:
        table, accessors, recheck = marshal.loads(data)
        return cls(Table(**table), accessors, recheck)


class Difference(NamedTuple):
    """The first premise that does not hold."""

    table: Table
    premise: Premise
    now: Any
    held: int  # how many held before it


class Check:
    def __init__(self, checks: Checks) -> None:
        self.checks = checks
        self.values: list[Any] = []  # of the sources
        self.difference: Difference | None = None
        self.only_shapes = False  # nothing differs but sizes and integers


def check(checks: Checks, frame: object, given: dict[str, object]) -> Check:
    """Compare stored premises with a frame that is about to run."""
    result, table = Check(checks), checks.table
    if table.state and (state := portable_state(outline)) != table.state:
        result.difference = Difference(table, Premise(ROOT, kinds.STATE, None, table.state), state, 0)
        return result
    with DisableTorchFunction(), one_check():
        for difference in _differences(checks, frame, given, result.values):
            result.only_shapes = _is_shape(difference.premise, difference.now)
            if result.difference is None or not result.only_shapes:
                result.difference = difference
            if not result.only_shapes:
                break
    if result.difference is None and (firsts := first_occurrences(table.objects, result.values)) != table.firsts:
        for source, before, now in zip(table.objects, table.firsts, firsts, strict=True):
            if before != now:
                result.difference = Difference(
                    table, Premise(source, kinds.SAME, None, before), now, len(table.premises)
                )
                break
    return result


def distance(checks: Checks, frame: object, given: dict[str, object]) -> int:
    """How many of the premises do not hold. An object that differs counts once, whatever lies in it."""
    with DisableTorchFunction(), one_check():
        return sum(1 for _ in _differences(checks, frame, given, []))


def first_occurrences(sources: list[int], values: list[Any]) -> list[int]:
    firsts: dict[int, int] = {}
    return [*map(firsts.setdefault, map(id, map(values.__getitem__, sources)), sources)]


def _differences(checks: Checks, frame: Any, given: dict[str, object], values: list[Any]) -> Iterator[Difference]:
    """Fetch each source into `values` only after the premises of its parents held, as a getter may be user code."""
    table = checks.table
    fetch, local_values, sources = eval(checks.accessors, scope_of(frame, given)), frame.f_locals, table.sources
    shared = {kind: set(names) for kind, names in table.names.items()}
    observers = {name: kind.observe for name, kind in kinds.BY_NAME.items()}
    memo: dict[str, dict[int, Any]] = {name: {} for name in kinds.with_trait(kinds.BY_IDENTITY)}
    special = {*shared, *memo}
    failed: set[int] = set()
    left_out: set[str] = set()  # kinds
    fetched = 0
    for held, (source, kind, argument, observed) in enumerate(table.premises):
        try:
            while fetched <= source:
                template, parent = sources[fetched]
                if parent in failed:
                    failed.add(fetched)
                    values.append(None)
                else:
                    values.append(fetch[template](None if parent == ROOT else values[parent], local_values))
                fetched += 1
            if source in failed or kind in left_out:
                continue
            value = values[source]
            if kind not in special:
                now = observers[kind](value, argument)
            elif kind in shared:
                now = observers[kind](value, shared[kind])
            elif (now := memo[kind].get(id(value))) is None:
                now = memo[kind][id(value)] = observers[kind](value, argument)
        except Exception as error:
            if is_fatal(error) and not isinstance(error, AssertionError):
                raise
            now = Missing(error.with_traceback(None))
            if fetched <= source:
                failed.add(fetched)
                values.append(None)
                fetched += 1
        if now != observed:
            premise = Premise(source, kind, argument, observed)
            if not _is_shape(premise, now):
                failed.add(source)
            left_out = left_out or kinds.with_trait(kinds.SLOW)
            yield Difference(table, premise, now, held)


def _is_shape(premise: Premise, now: Any) -> bool:
    """Whether the sizes that a variant saw still apply after this difference. See `shapes.recall`."""
    if isinstance(now, Missing):
        return False
    if premise.kind == kinds.TENSOR:
        return all(now[trait] == before or trait in ("size", "stride") for trait, before in premise.observed.items())
    if premise.kind == kinds.EQUALS:
        return now.lstrip("-").isdigit() and premise.observed.lstrip("-").isdigit()
    return kinds.KEEPS_SIZES in kinds.BY_NAME[premise.kind].traits
