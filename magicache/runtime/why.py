"""Why a search loaded nothing, judged by the stored variant that came nearest."""

from __future__ import annotations

from magicache import kinds
from magicache.explain import changes
from magicache.explain.reasons import Code, Reason
from magicache.explain.spelling import readable
from magicache.keys.names import place_of
from magicache.premises.check import Difference, distance
from magicache.runtime.search import Search
from magicache.store import Store, Variant

_STARTS_TO_TELL = 2
MAX_CANDIDATES_COMPARED = 8


def why_missed(search: Search, store: Store, has_traced: bool = False) -> Reason:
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
        variant, (table, premise, seen, _) = nearest
        return changes.of_premise(table, premise, seen, variant.details.places)
    now, rank = search.key.factors, search.key.factors.get("rank", "")
    related = [v for v in store.catalog(search.tag) if v.frame == now["frame"] and v.factors != now]
    if not related:
        return Code.NEW("new")
    related.sort(key=lambda v: (v.factors.get("rank", "") != rank, len(v.factors.items() ^ now.items()), -v.created))
    reason = changes.of_factors(related[0].factors, now, place_of(search.frame.f_code))[0]
    is_same_world = related[0].factors.get("rank", "").partition(" of ")[2] == rank.partition(" of ")[2]
    return Code.NEW_RANK("new", rank=rank) if reason.fields.get("name") == "rank" and is_same_world else reason


def _nearest(search: Search) -> tuple[Variant, Difference] | None:
    """One that differs only in sizes, or else in the fewest values."""
    near = [(v, c.difference, c) for v, c in search.others if c.difference and v.kind != "skip"]
    near.sort(key=lambda each: (each[2].only_shapes, each[1].held, each[0].created), reverse=True)
    if len(near) > 1 and not near[0][2].only_shapes:
        near = [each for each in near if each[1].premise.kind != kinds.STATE][:MAX_CANDIDATES_COMPARED] or near[:1]
        near.sort(key=lambda each: distance(each[2].checks, search.frame, search.key.given if search.key else {}))
    return near[0][:2] if near else None


def why_it_never_hits(search: Search, stored: Variant) -> str:
    """For a variant that was just stored: why the next process will miss too, if what is stored already shows that."""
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
        if kinds.MEANT_TO_DIFFER not in kinds.BY_NAME[premise.kind].traits
    ]
    if len(places) >= _STARTS_TO_TELL and len(set(places)) == 1:
        return f"{readable(places[0])} has been different at each of {len(places) + 1} compiles, with the same graph"
    return ""
