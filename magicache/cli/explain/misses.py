"""Find the miss or fallback to explain, and the stored variant that came nearest to serving it."""

from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from magicache.cli import failures
from magicache.cli.selection import View
from magicache.errors import Damaged
from magicache.explain import contents, differences, words
from magicache.explain.reasons import Code, Reason
from magicache.store import journal
from magicache.store.events import TimedEvents
from magicache.store.records import Event, Variant

_MAX_CANDIDATES_COMPARED = 16
_PAUSE = 300.0  # seconds without a miss, after which the next is taken to have a cause of its own


@dataclass(frozen=True)
class Miss:
    when: float
    event: Event
    outcome: str  # `compiled`, `traced` (a fallback whose graph was loaded), `refused` or `uncompiled`
    reason: Reason
    fallback: Reason | None
    variant: Variant | None  # what it stored, if that is still there


def recent_events(view: View) -> TimedEvents:
    return sorted((row for log in journal.logs_of(view.local) for row in log.read()[1]), key=lambda row: row[0])


def find(view: View, events: TimedEvents, name: str | None) -> Miss:
    """The latest of all, or of a tag; or the one that stored the variant with this ID."""
    misses = [(when, event) for when, event in events if event.kind in ("miss", "fallback")]
    entries = view.entries
    if name is not None:
        of_tag = [(when, event) for when, event in misses if event.tag == name or fnmatchcase(event.tag, name)]
        try:
            entries = view.named([name])
        except failures.Failure:
            if not of_tag:  # a tag that stored nothing is known from its events alone
                raise
            entries = []
        stored = {(entry.variant.key, entry.variant.id) for entry in entries}
        misses = of_tag or [(when, event) for when, event in misses if (event.key, event.variant) in stored]
    latest = max(entries, key=lambda entry: (entry.is_frame, entry.variant.created), default=None)
    if misses and not (latest and latest.is_frame and latest.variant.created > misses[-1][0]):
        return _of_event(view, events, *_first_of_process(misses))
    if latest is None:
        raise failures.Failure(view.empty_line(), failures.NOT_FOUND)
    variant = latest.variant
    reason = variant.reason or f"this is a {variant.kind} record, which keeps no reason"
    event = Event("miss", variant.tag, reason, seconds=variant.compile_seconds)
    return Miss(variant.created, event, "compiled", Reason.of(event), _fallback_of(variant, []), variant)


def _first_of_process(misses: TimedEvents) -> tuple[float, Event]:
    """The miss with which the latest process began to compile, as those that came soon after it often follow from it.

    If that one is only the first compile of its frame, a later miss with a real cause, such as an edit, tells more.
    """
    run = [misses[-1]]
    for when, event in reversed(misses[:-1]):
        later, after = run[0]
        if event.process and event.process == after.process and event.kind == "miss":
            if (after.kind == "miss" and not after.seconds) or later - after.seconds - when > _PAUSE:
                break
            run.insert(0, (when, event))
    has_cause = (row for row in run if row[1].cause not in ("new", "tensor", "unstorable"))
    return next(has_cause, run[0]) if run[0][1].cause == "new" else run[0]


def _of_event(view: View, events: TimedEvents, when: float, event: Event) -> Miss:
    variants, reason = [entry.variant for entry in view.entries if entry.is_frame], Reason.of(event)
    if event.kind == "fallback":
        fitting = (v for v in variants if v.tag == event.tag and v.fallback == reason.fields["why"])
        variant = max(fitting, key=lambda variant: variant.created, default=None)
        outcome = "compiled" if reason.code is Code.COMPILED_EACH_START else "traced"
        return Miss(when, event, outcome, Code.TEXT(event.cause, why=""), reason, variant)
    variant = next((v for v in variants if (v.key, v.id) == (event.key, event.variant)), None)
    told = [Reason.of(other) for _, other in events if (other.kind, other.process) == ("fallback", event.process)]
    return Miss(when, event, event.outcome or "compiled", reason, _fallback_of(variant, told), variant)


def _fallback_of(variant: Variant | None, told: list[Reason]) -> Reason | None:
    if variant is None or not variant.fallback:
        return None
    return next(
        (reason for reason in told if reason.fields["why"] == variant.fallback), Code.TEXT(why=variant.fallback)
    )


def nearest(view: View, miss: Miss) -> tuple[Variant | None, list[Reason]]:
    """The earlier variant that the reason speaks of, or else the most alike, and what else has changed since."""
    now, event = miss.variant, miss.event
    if event.cause in ("bypass", "unstorable", "refresh") or (event.cause == "new" and now is None):
        return None, []
    earlier = [
        e.variant for e in view.entries if e.is_frame and e.variant.created < (now.created if now else miss.when)
    ]
    if now is None:  # nothing was stored that could be compared, so name one only where there is no choice
        others = [v for v in earlier if v.key == event.key] or [v for v in earlier if v.tag == event.tag]
        return (others[0] if len(others) == 1 else None), []
    related = [v for v in earlier if v.key == now.key]
    related = related or [v for v in earlier if (v.frame, v.tag) == (now.frame, now.tag)]
    if event.cause == "new":  # the process saw only a tag's latest variants, which may all be of other ranks
        related = [v for v in related if not _other_rank(v, now)]
    related.sort(key=lambda v: (_other_rank(v, now), len(words.changed_names(v.factors, now.factors)), -v.created))
    best: tuple[Variant | None, list[Reason]] = (None, [])
    for candidate in related[:_MAX_CANDIDATES_COMPARED]:
        with suppress(Damaged), contents.understood(candidate, now):
            found = differences.between(view.local, candidate, now)
            changed = found.factors + found.premises
            rest = [change for change in changed if not _is_same(miss.reason, change)]
            if len(rest) < len(changed):
                return candidate, rest
            best = best if best[0] else (candidate, rest)
    return best


def _other_rank(variant: Variant, now: Variant) -> bool:
    return variant.rank != now.rank


def _is_same(reason: Reason, change: Reason) -> bool:
    """A miss has a size as it was passed and a line as it was; a variant has `dynamic` and the new line."""
    ignored = {"place", "now"} if change.fields.get("now") == "dynamic" else {"place"}
    is_comparable = change.code is reason.code or "now" in ignored
    differing = words.changed_names(reason.fields, change.fields)
    return reason.text == change.text or (is_comparable and ignored.issuperset(differing))
