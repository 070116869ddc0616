"""The first check of a variant's premises in a process."""

from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from magicache.errors import is_fatal
from magicache.keys.values import outline
from magicache.premises.kinds import KINDS
from magicache.premises.members import one_check
from magicache.premises.scope import scope_of
from magicache.store.records import ROOT, Missing, Premise, Table
from magicache.torch_compat.private import DisableTorchFunction
from magicache.torch_compat.thread_state import portable_state

_MEMOIZED = frozenset({"is", "function", "value"})


def accessors_of(table: Table) -> CodeType:
    """Code that gives a function for each template. It is stored, as compiling it would slow a hit."""
    templates = dict.fromkeys(template for template, _ in table.sources)
    lines = [f"{template!r}: lambda v, L: {template.format('v')}," for template in templates]
    return compile("{\n" + "\n".join(lines) + "\n}", "<magicache sources>", "eval")


class Difference(NamedTuple):
    """The first premise that does not hold."""

    table: Table
    premise: Premise
    now: Any
    held: int  # how many held before it


class Check:
    def __init__(self, accessors: CodeType) -> None:
        self.accessors = accessors
        self.values: list[Any] = []  # of the sources
        self.difference: Difference | None = None
        self.only_shapes = False  # nothing differs but sizes, integers and source files


def check(table: Table, accessors: CodeType, frame: Any) -> Check:
    """Compare stored premises with a frame that is about to run."""
    result = Check(accessors)
    if table.state and (state := portable_state(outline)) != table.state:
        result.difference = Difference(table, Premise(ROOT, "state", None, table.state), state, 0)
        return result
    with DisableTorchFunction(), one_check():
        for difference in _differences(table, accessors, frame, result.values):
            result.only_shapes = _is_shape(difference.premise, difference.now)
            if result.difference is None or not result.only_shapes:
                result.difference = difference
            if not result.only_shapes:
                break
    if result.difference is None:
        firsts = first_occurrences(table.objects, result.values)
        for source, before, now in zip(table.objects, table.firsts, firsts, strict=True):
            if before != now:
                result.difference = Difference(table, Premise(source, "same", None, before), now, len(table.premises))
                break
    return result


def distance(table: Table, accessors: CodeType, frame: Any) -> int:
    """How many of the premises do not hold. An object that differs counts once, whatever lies in it."""
    with DisableTorchFunction(), one_check():
        return sum(1 for _ in _differences(table, accessors, frame, []))


def first_occurrences(sources: list[int], values: list[Any]) -> list[int]:
    firsts: dict[int, int] = {}
    return [firsts.setdefault(id(values[source]), source) for source in sources]


def _differences(table: Table, accessors: CodeType, frame: Any, values: list[Any]) -> Iterator[Difference]:
    """Fetch each source into `values` only after the premises of its parents held, as a getter may be user code."""
    fetch, local_values, sources = eval(accessors, scope_of(frame)), frame.f_locals, table.sources
    shared = {kind: set(names) for kind, names in table.names.items()}
    observers = {name: kind.observe for name, kind in KINDS.items()}
    memo: dict[tuple[int, str], Any] = {}
    failed: set[int] = set()
    for held, (source, kind, argument, observed) in enumerate(table.premises):
        try:
            while len(values) <= source:
                template, parent = sources[len(values)]
                if parent in failed:
                    failed.add(len(values))
                    values.append(None)
                else:
                    values.append(fetch[template](None if parent == ROOT else values[parent], local_values))
            if source in failed:
                continue
            value = values[source]
            if kind in _MEMOIZED:
                slot = (id(value), kind)
                now = memo.get(slot) or memo.setdefault(slot, observers[kind](value, argument))
            else:
                now = observers[kind](value, shared.get(kind, argument))
        except Exception as error:
            if is_fatal(error) and not isinstance(error, AssertionError):
                raise
            now = Missing(error.with_traceback(None))
            if len(values) <= source:
                failed.add(len(values))
                values.append(None)
        if now != observed:
            premise = Premise(source, kind, argument, observed)
            if not _is_shape(premise, now):
                failed.add(source)
            yield Difference(table, premise, now, held)


def _is_shape(premise: Premise, now: Any) -> bool:
    """Whether the sizes that a variant saw still apply after this difference. See `shapes.recall`."""
    if isinstance(now, Missing):
        return False
    if premise.kind == "tensor":
        return all(now[trait] == before or trait in ("size", "stride") for trait, before in premise.observed.items())
    if premise.kind == "equals":
        return now.lstrip("-").isdigit() and premise.observed.lstrip("-").isdigit()
    return premise.kind in ("holds", "marks", "source")
