"""Say why a search loaded nothing, judging by the stored variant that came nearest."""

from __future__ import annotations

from magicache.cpython.names import place_of
from magicache.explain import changes
from magicache.explain.reasons import Code, Reason
from magicache.explain.spelling import readable
from magicache.fingerprint.public import PublicText, revealed
from magicache.premises import kinds
from magicache.premises.check import Check, distance
from magicache.runtime.search import Search
from magicache.store import Store, Variant

_STARTS_TO_TELL = 2
MAX_CANDIDATES_COMPARED = 8


def why_missed(search: Search, store: Store, has_traced: bool = False) -> Reason:
    """Return the reason why a search loaded nothing. `has_traced` says that Dynamo has traced the frame since."""
    if search.key is None:
        return Code.TEXT("bypass", why=search.refusal)
    if search.policy.traced_because and not has_traced:
        return Code.TEXT("bypass", why=search.policy.traced_because)
    if not (has_traced or search.fault) and (search.matched_but_not_loadable or not search.policy.is_aot):
        if search.matched_but_not_loadable and search.matched_but_not_loadable[0].fallback:
            return Code.TEXT("bypass", why=search.matched_but_not_loadable[0].fallback)
        return Code.ONLY_GRAPH("new") if search.policy.is_aot else Code.AOT_OFF("config")
    if search.fault or search.matched_but_not_loadable:
        return search.fault or Code.GRAPH_GONE("graph")
    if nearest := _nearest(search):
        variant, check = nearest
        return in_words(search, check, variant.details.places)
    now = search.key.factors
    related = [v for v in store.catalog(search.tag) if v.frame == now["frame"] and v.factors != now]
    if not related:
        return Code.NEW("new")
    related.sort(key=lambda v: (len(v.factors.items() ^ now.items()), -v.created))
    factors = [related[0].factors, now]
    if "text #" in str(factors):
        public = _public_text(search)
        factors = revealed(factors, public.legend(factors, public.all_texts()))
    return changes.of_factors(factors[0], factors[1], place_of(search.frame.f_code))[0]


def in_words(search: Search, check: Check, places: dict[str, str]) -> Reason:
    """Return the reason for a check that failed, with the text of each string that is public."""
    assert check.difference
    table, premise, now, _ = check.difference
    legend = check.checks.legend | _public_text(search).legend(now, check.texts)
    before, now = revealed([premise.observed, now], legend)
    return changes.of_premise(table, premise._replace(observed=before), now, places)


def _public_text(search: Search) -> PublicText:
    public = PublicText()
    public.add_code(search.frame.f_code)
    for value in search.frame.f_locals.values():
        public.add_class(type(value))
    return public


def _nearest(search: Search) -> tuple[Variant, Check] | None:
    """Return the variant that came nearest, with its check: one that differs only in sizes, or in the fewest values."""
    near = [
        (variant, check.difference, check)
        for variant, check in search.others
        if check.difference and variant.kind != "skip"
    ]
    near.sort(key=lambda each: (each[2].only_shapes, each[1].held, each[0].created), reverse=True)
    if len(near) > 1 and not near[0][2].only_shapes:
        near = [each for each in near if each[1].premise.kind != kinds.STATE][:MAX_CANDIDATES_COMPARED] or near[:1]
        near.sort(
            key=lambda each: distance(each[2].checks, search.frame, search.key.user_callables if search.key else {})
        )
    return (near[0][0], near[0][2]) if near else None


def why_it_never_hits(search: Search, stored: Variant) -> str:
    """Return why the next process will miss a variant that was just stored, if earlier variants show that."""
    missed = [
        (variant, check.difference) for variant, check in search.others if check.difference and variant.kind == "aot"
    ]
    for variant, (table, premise, now, _) in missed:
        if variant.blobs["premises"] == stored.blobs["premises"]:
            return f"compiling it changes what it depends on ({changes.of_premise(table, premise, now, {}).text})"
    # The same code came out each time, and the same value differed.
    alike = [each for each in missed if each[0].blobs.get("summary") == stored.blobs.get("summary")]
    if len({variant.details.process for variant in (stored, *(each[0] for each in alike))}) <= len(alike):
        return ""  # one process has used several values, as for its optimizers or adapters, and the next will too
    places = [
        table.expression(premise.source)
        for _, (table, premise, *_) in alike
        if not kinds.BY_NAME[premise.kind].is_meant_to_differ
    ]
    if len(places) >= _STARTS_TO_TELL and len(set(places)) == 1:
        return f"{readable(places[0])} has been different at each of {len(places) + 1} compiles, with the same graph"
    return ""
