"""Find the miss or fallback to explain, and the stored variant that came nearest to serving it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from magicache.cli import differences, failures
from magicache.cli.selection import View
from magicache.errors import Damaged
from magicache.premises.sentences import changed_factors
from magicache.store.index import Index
from magicache.store.records import Event, Variant

Events = list[tuple[float, Event]]
_CANDIDATES = 16


@dataclass(frozen=True)
class Occasion:
    """A call that was not a hit."""

    when: float
    tag: str
    outcome: str  # `compiled`, `traced` (a fallback whose graph was loaded) or `refused` (a CacheMissError)
    reason: str
    cause: str
    fallback: str
    seconds: float
    variant: Variant | None  # what it stored, if that is still there
    key: str = ""
    process: str = ""


def recent_events(view: View) -> Events:
    try:
        return Index(view.local.folder).events()
    except Damaged:  # or read-only. Each variant keeps its own reason.
        return []


def find(view: View, events: Events, name: str | None) -> Occasion:
    """The latest of all, or of a tag; or the one that stored the variant with this ID."""
    troubles = [(when, event) for when, event in events if event.kind in ("miss", "fallback")]
    entries = view.entries
    if name is not None:
        of_tag = [(when, event) for when, event in troubles if event.tag == name or fnmatchcase(event.tag, name)]
        try:
            entries = view.named([name])
        except failures.Failure:
            if not of_tag:  # a tag that stored nothing is known from its events alone
                raise
            entries = []
        stored = {(entry.variant.key, entry.variant.id) for entry in entries}
        troubles = of_tag or [(when, event) for when, event in troubles if (event.key, event.variant) in stored]
    latest = max(entries, key=lambda entry: (entry.is_frame, entry.variant.created), default=None)
    if troubles and not (latest and latest.is_frame and latest.variant.created > troubles[-1][0]):
        return _of_event(view, events, *troubles[-1])
    if latest is None:
        raise failures.Failure(view.empty_line(), failures.NOT_FOUND)
    variant = latest.variant
    reason = variant.reason or f"this is a {variant.kind} record, which keeps no reason"
    return Occasion(
        variant.created, variant.tag, "compiled", reason, "", variant.fallback, variant.compile_seconds, variant
    )


def _of_event(view: View, events: Events, when: float, event: Event) -> Occasion:
    variants = [entry.variant for entry in view.entries if entry.is_frame]
    if event.kind == "fallback":
        fitting = (v for v in variants if v.tag == event.tag and v.fallback and event.message.endswith(v.fallback))
        variant = max(fitting, key=lambda variant: variant.created, default=None)
        outcome = "compiled" if "is compiled at each start" in event.message else "traced"
        return Occasion(when, event.tag, outcome, "", event.cause, event.message, 0, variant, "", event.process)
    variant = next((v for v in variants if (v.key, v.id) == (event.key, event.variant)), None)
    fallback = variant.fallback if variant else ""
    told = (e.message for _, e in events if (e.kind, e.process) == ("fallback", event.process))
    fallback = fallback and next((message for message in told if message.endswith(fallback)), fallback)
    outcome = "compiled" if event.variant or event.seconds else "refused"
    return Occasion(
        when, event.tag, outcome, event.message, event.cause, fallback, event.seconds, variant, event.key, event.process
    )


def nearest(view: View, occasion: Occasion) -> tuple[Variant | None, list[str]]:
    """The earlier variant that the reason speaks of, or else the most alike, and all that has changed since."""
    now = occasion.variant
    if occasion.cause in ("bypass", "unstorable", "refresh") or (occasion.cause == "new" and now is None):
        return None, []
    earlier = [
        e.variant for e in view.entries if e.is_frame and e.variant.created < (now.created if now else occasion.when)
    ]
    if now is None:  # nothing was stored that could be compared, so name one only where there is no choice
        others = [v for v in earlier if v.key == occasion.key] or [v for v in earlier if v.tag == occasion.tag]
        return (others[0] if len(others) == 1 else None), []
    related = [v for v in earlier if v.key == now.key] or [
        v for v in earlier if (v.frame, v.tag) == (now.frame, now.tag)
    ]
    if occasion.cause == "new":  # the process saw only a tag's latest variants, which may all be of other ranks
        related = [v for v in related if not _other_rank(v, now)]
    related.sort(key=lambda v: (_other_rank(v, now), len(changed_factors(v.factors, now.factors)), -v.created))
    compared = list(_compared(view, related[:_CANDIDATES], now))
    return min(compared, key=lambda pair: not _among(occasion.reason, pair[1]), default=(None, []))


def _other_rank(variant: Variant, now: Variant) -> bool:
    return variant.factors.get("rank") != now.factors.get("rank")


def _compared(view: View, candidates: list[Variant], now: Variant) -> Iterable[tuple[Variant, list[str]]]:
    for candidate in candidates:
        with suppress(Damaged):
            yield candidate, differences.between(view.local, candidate, now).changes


def _among(reason: str, changes: list[str]) -> bool:
    return any(is_same_change(reason, change) for change in changes)


def is_same_change(reason: str, change: str) -> bool:
    """The log has a size as it was passed and a line as it was; a variant has `dynamic` and the new line."""
    subjects = [text.partition(" → ")[0] if " → " in text else text.partition(" (")[0] for text in (reason, change)]
    return subjects[0].removesuffix(": code changed") == subjects[1].removesuffix(": code changed") and (
        reason == change or " → " not in change or change.endswith("→ dynamic")
    )
