"""List everything that separates two stored variants."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from magicache.explain import changes, contents, words
from magicache.explain.reasons import Code, Reason
from magicache.explain.wordings import wording_of
from magicache.store.local import Local
from magicache.store.records import Table, Variant

_OF_LAYOUTS = (Code.PLACEMENTS, Code.MESH, Code.PLACEMENTS_AND_MESH)


class Differences(NamedTuple):
    factors: list[Reason]
    premises: list[Reason]  # those that both variants have, with different values
    only_before: list[str]
    only_now: list[str]


def between(local: Local, before: Variant, now: Variant) -> Differences:
    """Return how two variants differ, in their factors and in their premises."""
    places = before.details.places | now.details.places
    factors = changes.of_factors(before.factors, now.factors, places.get(now.frame, ""))
    old, new = contents.premises_of(local, before), contents.premises_of(local, now)
    old_rows, new_rows = _by_subject(old), _by_subject(new)
    changed = words.of_state(old.state, new.state) if old.state and new.state else []
    subjects = [subject for subject, row in old_rows.items() if row[3] != new_rows.get(subject, row)[3]]
    replaced = {expression for expression, kind, _ in subjects if wording_of(kind) == wording_of("value")}
    changed += [
        changes.of_premise(old, old_rows[subject], new_rows[subject][3], places)
        for subject in subjects
        if not (subject[0] in replaced and wording_of(subject[1]).is_of_class)
    ]
    by_text = {reason.text: reason for reason in changed}
    changed = [reason for reason in by_text.values() if reason not in factors]
    return Differences(_folded(factors), _folded(changed), [*_only_in(old, new)], [*_only_in(new, old)])


def _folded(reasons: list[Reason]) -> list[Reason]:
    """Where many tensors changed their placements alike, name the first and count the rest."""
    groups = defaultdict(list)
    for reason in reasons:
        groups[_renamed(reason, "").text if reason.code in _OF_LAYOUTS else reason.text].append(reason)
    folded = []
    for first, *rest in groups.values():
        folded.append(first)
        folded += rest if len(rest) < 3 else [_renamed(first, f"{len(rest):,} more tensors")]
    return folded


def _renamed(reason: Reason, name: str) -> Reason:
    return reason._replace(fields=reason.fields | {"name": name})


def _by_subject(table: Table) -> dict[tuple[str, ...], list[Any]]:
    rows = {}
    for source, kind, argument, observed in table.premises:
        about = repr(argument) if wording_of(kind).is_about_argument else ""
        subject: tuple[str, ...] = (table.expression(source), kind, about)
        rows[subject] = [source, kind, argument, observed]
    return rows


def _only_in(table: Table, other: Table) -> Iterator[str]:
    others = _by_subject(other)
    yield from (
        ": ".join(changes.statement(table, row)) for key, row in _by_subject(table).items() if key not in others
    )
    for name, first in sorted(set(contents.aliases(table)) - set(contents.aliases(other))):
        yield f"{name}: the same object as {first}"
