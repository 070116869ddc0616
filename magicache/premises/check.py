"""Check a variant's premises for the first time in a process."""

from __future__ import annotations

import marshal
from collections.abc import Iterable, Iterator
from dataclasses import field
from types import CodeType
from typing import Any, NamedTuple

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


class Checks(Record):
    """The blob `checks`, which a load evaluates.

    It has the table too, which takes far longer to read from the JSON that is for people.
    """

    table: Table
    accessors: CodeType  # gives a function for each template of a source
    recheck: list[CodeType]  # the check of later calls
    legend: dict[str, str] = field(default_factory=dict)  # the public strings that its premises hash, by hash

    @classmethod
    def of(cls, table: Table, recheck: list[CodeType]) -> Checks:
        lines = {f"{template!r}: lambda v, L: {template.format('v')},": None for template, _ in table.sources}
        return cls(table, compile("\n".join(["{", *lines, "}"]), "<magicache sources>", "eval"), recheck)

    def to_bytes(self) -> bytes:
        """Write each distinct template, argument and observation once, as equal blocks have equal ones."""
        known: dict[str, Any] = {}

        def shared(value: Any) -> Any:
            return known.setdefault(repr(value), value)

        sources = [(shared(template), parent) for template, parent in self.table.sources]
        premises = [(source, *map(shared, rest)) for source, *rest in self.table.premises]
        table = self.table.replace(sources=sources, premises=premises)
        return marshal.dumps((vars(table), self.accessors, self.recheck, self.legend))

    @classmethod
    def from_bytes(cls, data: bytes) -> Checks:
        table, *rest = marshal.loads(data)
        return cls(Table(**table), *rest)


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
    result, table = Check(checks, Texts(known)), checks.table
    if table.state and (state := portable_state()) != table.state:
        result.difference = Difference(table, Premise(ROOT, kinds.STATE, None, table.state), state, 0)
        return result
    with DisableTorchFunction(), one_check(), result.texts:
        for difference in _differences(checks, frame, scope_of(frame, result.texts, given), result.values, with_slow):
            result.only_shapes = _is_shape(difference.premise, difference.now)
            if result.difference is None or not result.only_shapes:
                result.difference = difference
            if not result.only_shapes:
                break
    if result.difference is None and (firsts := first_occurrences(table.objects, result.values)) != table.firsts:
        for source, before, now in zip(table.objects, table.firsts, firsts, strict=True):
            if before != now:
                premise = Premise(source, kinds.SAME, None, before)
                result.difference = Difference(table, premise, now, len(table.premises))
                break
    return result


def differences(checks: Checks, frame: object, given: dict[str, object]) -> list[Difference]:
    """Return all premises that do not hold. An object that differs counts once, whatever lies in it."""
    with DisableTorchFunction(), one_check(), Texts() as texts:
        return list(_differences(checks, frame, scope_of(frame, texts, given), []))


def first_occurrences(sources: list[int], values: list[Any]) -> list[int]:
    """Return, for each of these sources, the first of them that leads to the same object."""
    firsts: dict[int, int] = {}
    return [*map(firsts.setdefault, map(id, map(values.__getitem__, sources)), sources)]


def _differences(
    checks: Checks, frame: Any, scope: dict[str, Any], values: list[Any], with_slow: bool = True
) -> Iterator[Difference]:
    """Yield each premise that does not hold.

    A source is fetched into `values` only after the premises of its parents held, as a getter may be user code.
    """
    table = checks.table
    fetch, local_values, sources = eval(checks.accessors, scope), frame.f_locals, table.sources
    shared = {kind: set(names) for kind, names in table.names.items()}
    observers = {name: kind.observe for name, kind in kinds.BY_NAME.items()}
    fingerprints: dict[int, str] = {}  # by id, at `Depth.VALUE`, as many sources lead to one class or function
    failed: set[int] = set()
    slow = {name for name, kind in kinds.BY_NAME.items() if kind.is_slow}
    left_out = set() if with_slow else slow  # and once a premise has failed
    fetched = 0
    now: Any
    # A large model has tens of thousands of premises, so the loop looks up no global, and knows the commonest kinds.
    of_length, of_value, at_value = kinds.LENGTH.name, kinds.VALUE.name, Depth.VALUE.value
    root, append = ROOT, values.append
    for held, (source, kind, argument, observed) in enumerate(table.premises):
        try:
            while fetched <= source:
                template, parent = sources[fetched]
                if failed and parent in failed:
                    failed.add(fetched)
                    append(None)
                else:
                    append(fetch[template](None if parent == root else values[parent], local_values))
                fetched += 1
            if (failed and source in failed) or (left_out and kind in left_out):
                continue
            value = values[source]
            if kind == of_length:
                now = len(value)
            elif kind == of_value and argument == at_value:
                if (now := fingerprints.get(id(value))) is None:
                    now = fingerprints[id(value)] = fingerprint(value, argument)
            else:
                now = observers[kind](value, shared.get(kind, argument))
        except Exception as error:
            raise_if_emergency(error)
            now = Missing(error.with_traceback(None))
            if fetched <= source:
                failed.add(fetched)
                values.append(None)
                fetched += 1
        if now != observed:
            premise = Premise(source, kind, argument, observed)
            if not _is_shape(premise, now):
                failed.add(source)
            left_out = slow
            yield Difference(table, premise, now, held)


def _is_shape(premise: Premise, now: Any) -> bool:
    """Say whether the sizes that a variant saw still apply after this difference."""
    if isinstance(now, Missing):
        return False
    if premise.kind == kinds.TENSOR:
        return all(now[trait] == before or trait in ("size", "stride") for trait, before in premise.observed.items())
    if premise.kind == kinds.VALUE and premise.argument == Depth.VALUE:
        return now.lstrip("-").isdigit() and premise.observed.lstrip("-").isdigit()
    return kinds.BY_NAME[premise.kind].keeps_sizes
