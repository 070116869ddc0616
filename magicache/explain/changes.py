"""Find the reason why a stored variant differs from a call, or from another variant."""

from collections.abc import Mapping, Sequence
from typing import Any

from magicache.explain import contents, wordings, words
from magicache.explain.reasons import Code, Reason
from magicache.explain.spelling import readable
from magicache.store.records import Missing, Table

# A new Python changes the code's fingerprint too: name the root first.
_FIRST_FACTORS = ("format", "python", "torch", "cpu", "C libraries", "rank")


def of_factors(before: Mapping[str, str], now: Mapping[str, str], place: str) -> list[Reason]:
    """Return a reason for each factor that differs, the likeliest root cause first.

    `place` is the frame's file and line.
    """
    order = {name: rank for rank, name in enumerate(_FIRST_FACTORS, -len(_FIRST_FACTORS))}
    names = sorted(words.changed_names(before, now), key=lambda name: order.get(name, 0))
    return [words.of_factor(name, before, now, place) for name in names]


def of_premise(table: Table, premise: Sequence[Any], now: object, places: Mapping[str, str]) -> Reason:
    """Return the reason why a premise does not hold.

    `now` is what was found in place of the premise's observation. `places` has each traced function's line.
    """
    kind, change = premise[1], _change(table, premise, now, places)
    wording = wordings.wording_of(kind)
    reason = _unreachable(kind, change, now.error) if isinstance(now, Missing) else wording.explain(change)
    return reason._replace(cause=reason.cause or wording.cause)


def statement(table: Table, premise: Sequence[Any]) -> tuple[str, str]:
    """Return what a premise is about, and what it says of that."""
    return wordings.wording_of(premise[1]).state(_change(table, premise, None, {}))


def statements(table: Table) -> list[tuple[str, str, str]]:
    """Return all that a table requires, each as its kind, what it is about and what it says."""
    rows = [(wordings.STATE, name, words.state_value(name, value)) for name, value in table.state.items()]
    premises = [premise for premise in table.premises if premise[1] != wordings.SOURCE_RESOLVES]
    rows += [(premise[1], *statement(table, premise)) for premise in premises]
    return rows + [(wordings.SAME, name, f"the same object as {first}") for name, first in contents.aliases(table)]


def _change(table: Table, premise: Sequence[Any], now: object, places: Mapping[str, str]) -> words.Change:
    source, kind, argument, before = premise
    name = "" if kind == wordings.STATE else readable(table.expression(source))
    return words.Change(table, source, name, argument, before, now, places)


def _unreachable(kind: str, change: words.Change, error: Exception) -> Reason:
    if kind == "machine":
        return Code.NO_DEVICE(name=change.argument)
    if isinstance(error, LookupError | AttributeError | NameError):
        return Code.GONE(name=change.name)
    return Code.UNREACHABLE(name=change.name, error=type(error).__name__)  # its message may quote a secret
