"""Find the miss or fallback to explain, and the stored variant that came nearest to serving it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from operator import attrgetter

from magicache.cli import failures
from magicache.cli.selection import View
from magicache.errors import Damaged
from magicache.explain import contents, differences, words
from magicache.explain.reasons import Code, Reason
from magicache.store.entries import Entry
from magicache.store.events import TimedEvents
from magicache.store.records import Event, Variant

_MAX_CANDIDATES_READ = 256
_MAX_CANDIDATES_COMPARED = 16
_QUIET_SECONDS = 300.0  # seconds without a miss, after which the next is taken to have a cause of its own
_created = attrgetter("created")


@dataclass(frozen=True)
class Miss:
    when: float
    event: Event
    outcome: str  # `compiled`, `traced` (a fallback whose graph was loaded), `refused` or `uncompiled`
    reason: Reason
    fallback: Reason | None
    variant: Variant | None  # what it stored, if that is still there


def of_run(view: View, events: TimedEvents, run: str) -> Miss | None:
    """Find the miss with which a process began to compile, or return None if the log has none of it."""
    misses = [(when, event) for when, event in events if event.kind in ("miss", "fallback") and event.process == run]
    return _miss_from_event(view, events, *_first_of_process(misses)) if misses else None


def find(view: View, events: TimedEvents, name: str | None) -> Miss:
    """Find the latest miss of all or of a tag, or the miss that stored the variant with this ID."""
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
        stored = {(entry.key, entry.id) for entry in entries}
        misses = of_tag or [(when, event) for when, event in misses if (event.key, event.variant) in stored]
    frames = [entry for entry in entries if entry.is_frame]
    latest = max(frames or entries, key=_created, default=None)
    is_newer_than_misses = misses and frames and latest and latest.created > misses[-1][0]
    if misses and not is_newer_than_misses:
        return _miss_from_event(view, events, *_first_of_process(misses))
    if latest is None:
        raise failures.Failure(view.empty_message(), failures.NOT_FOUND)
    variant = latest.variant
    reason = variant.reason or f"this is a {variant.kind} record, which keeps no reason"
    event = Event("miss", variant.tag, reason, seconds=variant.compile_seconds)
    return Miss(variant.created, event, "compiled", Reason.of(event), _fallback_of(variant, []), variant)


def _first_of_process(misses: TimedEvents) -> tuple[float, Event]:
    """Return the miss with which the latest process began to compile, since later ones often follow from it.

    If that one is only the first compile of its frame, a later miss with a real cause, such as an edit, tells more.
    """
    if Reason.of(misses[-1][1]).code is Code.PAST_LIMIT:  # which tells more than the misses that led to it
        return misses[-1]
    run = [misses[-1]]
    for when, event in reversed(misses[:-1]):
        later, after = run[0]
        if event.process and event.process == after.process and event.kind == "miss":
            if (after.kind == "miss" and not after.seconds) or later - after.seconds - when > _QUIET_SECONDS:
                break
            run.insert(0, (when, event))
    has_cause = (row for row in run if row[1].cause not in ("new", "tensor", "unstorable"))
    return next(has_cause, run[0]) if run[0][1].cause == "new" else run[0]


def _miss_from_event(view: View, events: TimedEvents, when: float, event: Event) -> Miss:
    reason = Reason.of(event)
    if event.kind == "fallback":
        of_tag = (entry for entry in view.entries if entry.tag == event.tag and entry.is_frame)
        variant = _latest_variant(entry for entry in of_tag if entry.fallback == reason.fields["why"])
        outcome = {Code.COMPILED_EACH_START: "compiled", Code.PAST_LIMIT: "uncompiled"}.get(reason.code, "traced")
        return Miss(when, event, outcome, Code.TEXT(event.cause, why=""), reason, variant)
    of_key = (entry for entry in view.entries if entry.key == event.key and entry.is_frame)
    variant = _latest_variant(entry for entry in of_key if entry.id == event.variant)
    logged = [Reason.of(other) for _, other in events if (other.kind, other.process) == ("fallback", event.process)]
    return Miss(when, event, event.outcome or "compiled", reason, _fallback_of(variant, logged), variant)


def _latest_variant(entries: Iterable[Entry]) -> Variant | None:
    return next(_read_variants(sorted(entries, key=_created, reverse=True)), None)


def _read_variants(entries: Iterable[Entry]) -> Iterator[Variant]:
    """Read the entries' records, and leave out those that are gone or damaged by now."""
    for entry in entries:
        with suppress(Damaged):
            yield entry.variant


def _fallback_of(variant: Variant | None, logged: list[Reason]) -> Reason | None:
    """Return why the variant was not stored whole. A logged reason is preferred, since it has more details."""
    if variant is None or not variant.fallback:
        return None
    return next(
        (reason for reason in logged if reason.fields["why"] == variant.fallback), Code.TEXT(why=variant.fallback)
    )


def nearest(view: View, miss: Miss) -> tuple[Variant | None, list[Reason]]:
    """Return the earlier variant that the miss's reason refers to, or else the most alike, and what else differs."""
    now, event = miss.variant, miss.event
    if event.cause in ("bypass", "unstorable", "refresh") or (event.cause == "new" and now is None):
        return None, []
    before = now.created if now else miss.when
    key, tag = (now.key, now.tag) if now else (event.key, event.tag)
    alike = (entry for entry in view.entries if entry.tag == tag or entry.key == key)
    earlier = [entry for entry in alike if entry.is_frame and entry.created < before]
    of_key = [entry for entry in earlier if entry.key == key]
    if now is None:  # nothing was stored that could be compared, so name one only where there is no choice
        others = of_key or earlier
        return (_latest_variant(others) if len(others) == 1 else None), []
    candidates = of_key or [entry for entry in earlier if entry.frame == now.frame]
    if event.cause == "new":  # the process saw only a tag's latest variants, which may all be of other ranks
        candidates = [entry for entry in candidates if entry.rank == now.rank]
    candidates.sort(key=lambda entry: (entry.rank != now.rank, -entry.created))
    related = list(_read_variants(candidates[:_MAX_CANDIDATES_READ]))
    related.sort(key=lambda other: (other.rank != now.rank, len(words.changed_names(other.factors, now.factors))))
    best: tuple[Variant | None, list[Reason]] = (None, [])
    for candidate in related[:_MAX_CANDIDATES_COMPARED]:
        with suppress(Damaged), contents.understood(candidate, now):
            found = differences.between(view.local, candidate, now)
            changed = found.factors + found.premises
            rest = [change for change in changed if not _is_same_change(miss.reason, change)]
            if len(rest) < len(changed):
                return candidate, rest
            best = best if best[0] else (candidate, rest)
    return best


def _is_same_change(reason: Reason, change: Reason) -> bool:
    """Say whether a difference between two variants is the one that the miss's reason names.

    The miss has a size as it was passed and a line as it was, where a variant has `dynamic` and the new line.
    """
    ignored = {"place", "now"} if change.fields.get("now") == "dynamic" else {"place"}
    ignored |= {"dims", "called_with", "libraries"}  # which only a miss has
    is_comparable = change.code is reason.code or "now" in ignored or "dim" in reason.fields
    differing = words.changed_names(reason.fields, change.fields)
    return reason.text == change.text or (is_comparable and ignored.issuperset(differing))
