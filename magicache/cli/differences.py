"""Everything that separates two stored variants, in the sentences of the log."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from magicache.cli import contents
from magicache.cli.contents import Premises
from magicache.premises import sentences
from magicache.store.local import Local
from magicache.store.records import Variant

_OF_A_CLASS = ("method", "protocol", "registered")  # kinds that differ as a matter of course for another class


@dataclass(frozen=True)
class Differences:
    factors: list[str]
    premises: list[str]  # of which both have one, with another value
    only_before: list[str]
    only_now: list[str]

    @property
    def changes(self) -> list[str]:
        return list(dict.fromkeys(self.factors + self.premises))


def between(local: Local, before: Variant, now: Variant) -> Differences:
    places = before.details.get("places", {}) | now.details.get("places", {})
    factors = [
        sentences.factor_change(name, before.factors, now.factors, places.get(now.frame, ""))
        for name in sentences.changed_factors(before.factors, now.factors)
    ]
    old, new = contents.premises_of(local, before), contents.premises_of(local, now)
    old_rows, new_rows = _by_subject(old), _by_subject(new)
    changed = sentences.state_changes(old.state, new.state) if old.state and new.state else []
    subjects = [subject for subject, row in old_rows.items() if row[3] != new_rows.get(subject, row)[3]]
    replaced = {expression for expression, kind, _ in subjects if kind == "is"}
    changed += [
        sentences.premise_change(old, old_rows[subject], new_rows[subject][3], places)
        for subject in subjects
        if not (subject[0] in replaced and subject[1] in _OF_A_CLASS)
    ]
    return Differences(
        _folded(factors),
        _folded([sentence for sentence in dict.fromkeys(changed) if sentence not in factors]),
        list(_only_in(old, old_rows, new, new_rows)),
        list(_only_in(new, new_rows, old, old_rows)),
    )


def _folded(changes: list[str]) -> list[str]:
    """Where many tensors changed their placements alike, name the first and count the rest."""
    groups: dict[str, list[str]] = {}
    for sentence in changes:
        groups.setdefault(sentence.partition(": placements ")[2] or sentence, []).append(sentence)
    return [
        line
        for change, (first, *rest) in groups.items()
        for line in (first, *(rest if len(rest) < 3 else [f"{len(rest):,} more tensors: placements {change}"]))
    ]


def _by_subject(table: Premises) -> dict[tuple[str, ...], list[Any]]:
    """The arguments of some kinds say how to look, and not what at."""
    rows: dict[tuple[str, ...], list[Any]] = {}
    for premise in table.premises:
        source, kind, argument, _ = premise
        rows[
            table.expression(source), kind, "" if kind in ("tensor", "patches", "python kernels") else repr(argument)
        ] = premise
    return rows


def _only_in(table: Premises, rows: dict[Any, list[Any]], other: Premises, others: dict[Any, Any]) -> Iterator[str]:
    for subject, premise in rows.items():
        if subject not in others:
            yield ": ".join(contents.statement(table, premise))
    for name, first in sorted(set(table.aliases()) - set(other.aliases())):
        yield f"{name}: the same object as {first}"
