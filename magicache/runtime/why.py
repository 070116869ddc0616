"""Why a search loaded nothing, judged by the stored variant that came nearest."""

from magicache.explain import changes
from magicache.explain.reasons import Code, Reason
from magicache.keys.names import place_of
from magicache.runtime.search import Search
from magicache.store import Store


def why_missed(search: Search, store: Store) -> Reason:
    if search.key is None:
        return Code.TEXT("bypass", why=search.refusal)
    if search.fault or search.holding:
        return search.fault or Code.GRAPH_GONE("graph")
    near = [(c.only_shapes, c.difference, v) for v, c in search.others if c.difference and v.kind != "skip"]
    if near:
        _, (table, premise, seen, _), variant = max(near, key=lambda each: (each[0], each[1].held, each[2].created))
        return changes.of_premise(table, premise, seen, variant.details.get("places", {}))
    now, rank = search.key.factors, search.key.factors.get("rank", "")
    related = [v for v in store.catalog(search.tag) if v.frame == now["frame"] and v.factors != now]
    if not related:
        return Code.NEW("new")
    related.sort(key=lambda v: (v.factors.get("rank", "") != rank, len(v.factors.items() ^ now.items()), -v.created))
    reason = changes.of_factors(related[0].factors, now, place_of(search.frame.f_code))[0]
    is_same_world = related[0].factors.get("rank", "").partition(" of ")[2] == rank.partition(" of ")[2]
    return Code.NEW_RANK("new", rank=rank) if reason.fields.get("name") == "rank" and is_same_world else reason
