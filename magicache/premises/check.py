"""Check a variant's premises for the first time in a process."""

from __future__ import annotations

import bisect
import heapq
import marshal
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import field
from itertools import repeat
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

from magicache.errors import raise_if_emergency
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.hidden import Texts
from magicache.keys.process_state import portable_state
from magicache.premises import kinds
from magicache.premises.members import one_check
from magicache.premises.scope import scope_of
from magicache.record import Record
from magicache.store.records import ROOT, Missing, Premise, Table
from magicache.torch_compat.private import DisableTorchFunction

if TYPE_CHECKING:
    from magicache.premises.columns import Column, Requirement


class Checks(Record):
    """The blob `checks`, which a load evaluates.

    It has the table too, which takes far longer to read from the JSON that is for people. See Note [Columns].
    """

    head: Table  # the table without what the next three fields have
    columns: list[Column]
    distinct: list[int]  # the sources that must each lead to an object of its own
    aliases: dict[int, int]  # a source -> the one of those whose object it must lead to
    accessors: CodeType  # gives a function for each template of a source
    recheck: list[CodeType]  # the check of later calls
    legend: dict[str, str] = field(default_factory=dict)  # the public strings that its premises hash, by hash

    @classmethod
    def of(cls, table: Table, recheck: list[CodeType]) -> Checks:
        from magicache.premises.columns import accessors_of, columns_of  # a hit finds them stored

        head = table.replace(sources=[], premises=[], objects=[], firsts=[])
        firsts = dict(zip(table.objects, table.firsts, strict=True))
        distinct = [source for source, first in firsts.items() if source == first]
        aliases = {source: first for source, first in firsts.items() if source != first}
        return cls(head, columns_of(table), distinct, aliases, accessors_of(table), recheck)

    @property
    def table(self) -> Table:
        """The whole table, put together anew. A hit has no need of it."""
        sources: list[Any] = [None] * self.source_count
        requirements: list[Any] = [None] * len(sources)
        for members, parents, templates, required, _ in self.columns:
            for source, parent, template in zip(members, parents, templates, strict=True):
                sources[source], requirements[source] = (template, parent), required
        premises = [(source, *each) for source, required in enumerate(requirements) for each in required]
        objects = sorted([*self.distinct, *self.aliases])
        firsts = [*map(self.aliases.get, objects, objects)]
        return self.head.replace(sources=sources, premises=premises, objects=objects, firsts=firsts)

    @property
    def source_count(self) -> int:
        return sum(len(column[0]) for column in self.columns)

    def arguments_of(self, kind: kinds.Kind) -> dict[int, Any]:
        """Return the argument of each premise of this kind, by its source."""
        found: dict[int, Any] = {}
        for sources, _, _, required, _ in self.columns:
            for name, argument, _ in required:
                if name == kind:
                    found |= dict.fromkeys(sources, argument)
        return found

    def to_bytes(self) -> bytes:
        head, *rest = vars(self).values()
        return marshal.dumps((vars(head), *rest))

    @classmethod
    def from_bytes(cls, data: bytes) -> Checks:
        head, *rest = marshal.loads(data)
        return cls(Table(**head), *rest)


class Difference(NamedTuple):
    """The first premise that does not hold."""

    table: Table
    premise: Premise
    now: Any
    held: int  # how many held before it


class Check:
    """The result of comparing stored premises with a frame. They all hold if `difference` is None."""

    def __init__(self, checks: Checks, texts: Texts) -> None:
        self.checks = checks
        self.texts = texts  # that the premises have hashed. See Note [Hidden text]
        self.values: list[Any] = []  # of the sources
        self.difference: Difference | None = None
        self.only_shapes = False  # nothing differs but sizes and integers


def check(
    checks: Checks, frame: object, given: dict[str, object], known: Iterable[str] = (), with_slow: bool = True
) -> Check:
    """Compare stored premises with a frame that is about to run. Its sources may recall the `known` strings.

    Only a caller that has just observed the premises of slow kinds may leave those out.
    """
    result, head = Check(checks, Texts(known)), checks.head
    if head.state and (state := portable_state()) != head.state:
        result.difference = Difference(checks.table, Premise(ROOT, kinds.STATE, None, head.state), state, 0)
        return result
    with DisableTorchFunction(), one_check(), result.texts:
        comparison = _Comparison(checks, frame, scope_of(frame, result.texts, given), with_slow)
        result.values = comparison.values
        for difference in comparison.differences():
            result.only_shapes = _is_shape(difference.premise, difference.now)
            if result.difference is None or not result.only_shapes:
                result.difference = difference
            if not result.only_shapes:
                break
    if result.difference is None and not _are_shared_alike(checks, result.values):
        table = checks.table
        firsts = first_occurrences(table.objects, result.values)
        for source, before, now in zip(table.objects, table.firsts, firsts, strict=True):
            if before != now:
                premise = Premise(source, kinds.SAME, None, before)
                result.difference = Difference(table, premise, now, len(table.premises))
                break
    return result


def differences(checks: Checks, frame: object, given: dict[str, object]) -> list[Difference]:
    """Return all premises that do not hold. An object that differs counts once, whatever lies in it."""
    with DisableTorchFunction(), one_check(), Texts() as texts:
        return list(_Comparison(checks, frame, scope_of(frame, texts, given)).differences())


def first_occurrences(sources: list[int], values: list[Any]) -> list[int]:
    """Return, for each of these sources, the first of them that leads to the same object."""
    firsts: dict[int, int] = {}
    return [*map(firsts.setdefault, map(id, map(values.__getitem__, sources)), sources)]


def _are_shared_alike(checks: Checks, values: list[Any]) -> bool:
    """Say whether the sources that led to one object still do, and no others."""
    value_of, aliases = values.__getitem__, checks.aliases
    if not all(map(operator.is_, map(value_of, aliases), map(value_of, aliases.values()))):
        return False
    return len(set(map(id, map(value_of, checks.distinct)))) == len(checks.distinct)


class _Comparison:
    """One pass over the columns of a variant. See Note [Columns].

    A source is fetched into `values` only after the premises of its parents held, as a getter may be user code.
    """

    def __init__(self, checks: Checks, frame: Any, scope: dict[str, Any], with_slow: bool = True) -> None:
        self.values: list[Any] = [None] * checks.source_count
        self._checks, self._with_slow = checks, with_slow
        self._accessors = eval(checks.accessors, scope | {"L": frame.f_locals, "lookups": operator})
        self._names = {kind: set(names) for kind, names in checks.head.names.items()}
        self._observers = {name: kind.observe for name, kind in kinds.BY_NAME.items()}
        self._observers[kinds.VALUE] = _fingerprinting_once()
        self._failed: set[int] = set()  # sources, whose children are left out
        self._table: Table | None = None  # made at the first difference

    def differences(self) -> Iterator[Difference]:
        """Yield each premise that does not hold, in the order of the table."""
        pending = list(self._checks.columns)  # a heap, as the list is sorted
        in_doubt: set[int] = set()  # the columns of which some source has failed or is still to be checked
        while pending:
            sources, parents, templates, required, after = column = heapq.heappop(pending)
            first = sources[0]
            if len(sources) == 1:
                yield from self._differences_of_source(first, parents[0], templates[0], required)
                if after in in_doubt or first in self._failed:
                    in_doubt.add(first)
            elif after in in_doubt or not self._holds(column):
                in_doubt.add(first)
                for source, parent, template in zip(sources, parents, templates, strict=True):
                    heapq.heappush(pending, ([source], [parent], [template], required, after))

    def _holds(self, column: Column) -> bool:
        """Fetch all sources of a column, and say whether each meets what is required."""
        sources, parents, templates, required, _ = column
        values, accessors = self.values, map(self._accessors.__getitem__, templates)
        try:
            found = [*map(operator.call, accessors, map(values.__getitem__, parents))]
            for source, value in zip(sources, found, strict=True):  # a getter's StopIteration leaves too few
                values[source] = value
            if all(map(operator.is_, found, repeat(found[0]))):
                del found[1:]
            for kind, argument, observed in required:
                observe, argument = self._observers[kind], self._names.get(kind, argument)
                for value in found:
                    if observe(value, argument) != observed:
                        return False
        except Exception as error:
            raise_if_emergency(error)
            return False
        return True

    def _differences_of_source(
        self, source: int, parent: int, template: str, required: list[Requirement]
    ) -> Iterator[Difference]:
        if parent in self._failed:
            self._failed.add(source)
            return
        try:
            value = self.values[source] = self._accessors[template](self.values[parent])
        except Exception as error:
            raise_if_emergency(error)
            self._failed.add(source)
            yield self._difference(source, 0, Missing(error.with_traceback(None)))
            return
        for place, (kind, argument, observed) in enumerate(required):
            if source in self._failed or ((self._table or not self._with_slow) and kinds.BY_NAME[kind].is_slow):
                continue
            try:
                now = self._observers[kind](value, self._names.get(kind, argument))
            except Exception as error:
                raise_if_emergency(error)
                now = Missing(error.with_traceback(None))
            if now != observed:
                yield self._difference(source, place, now)

    def _difference(self, source: int, place: int, now: Any) -> Difference:
        """Note that the premise in this place among those of a source has failed.

        For a source that has none, the next premise of the table stands in.
        """
        table = self._table = self._table or self._checks.table
        held = bisect.bisect_left(table.premises, source, key=operator.itemgetter(0)) + place
        premise = Premise(*table.premises[held])
        if not _is_shape(premise, now):
            self._failed.add(premise.source)
        return Difference(table, premise, now, held)


def _fingerprinting_once() -> Callable[[object, Depth], str]:
    """Return a `fingerprint` that remembers those of `Depth.VALUE`, as many sources lead to one class or function."""
    known: dict[int, tuple[object, str]] = {}  # by id. It holds the value, so that no other gets that id

    def fingerprint_once(value: object, depth: Depth) -> str:
        if depth != Depth.VALUE:
            return fingerprint(value, depth)
        if id(value) not in known:
            known[id(value)] = value, fingerprint(value, depth)
        return known[id(value)][1]

    return fingerprint_once


def _is_shape(premise: Premise, now: Any) -> bool:
    """Say whether the sizes that a variant saw still apply after this difference."""
    if isinstance(now, Missing):
        return False
    if premise.kind == kinds.TENSOR:
        return all(now[trait] == before or trait in ("size", "stride") for trait, before in premise.observed.items())
    if premise.kind == kinds.VALUE and premise.argument == Depth.VALUE:
        return now.lstrip("-").isdigit() and premise.observed.lstrip("-").isdigit()
    return kinds.BY_NAME[premise.kind].keeps_sizes
