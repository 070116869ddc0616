"""Say why a search loaded nothing, judging by the stored variant that came nearest."""

from __future__ import annotations

import itertools

import torch

from magicache.cpython.names import place_of
from magicache.explain import changes
from magicache.explain.reasons import Code, Reason
from magicache.explain.spelling import readable, signature
from magicache.fingerprint.public import PublicText, revealed
from magicache.premises import kinds
from magicache.premises.check import Check, differences
from magicache.runtime.search import Search
from magicache.runtime.varying_sizes import with_advice
from magicache.state import libraries
from magicache.state.arguments import leaves_of
from magicache.store import Store, Variant
from magicache.torch_compat import private
from magicache.torch_compat.protocols import Frame

_STARTS_TO_TELL = 2
MAX_CANDIDATES_COMPARED = 8
MAX_TENSORS_SHOWN = 8


def why_missed(search: Search, store: Store, has_traced: bool = False, graph: str = "") -> Reason:
    """Return the reason why a search loaded nothing.

    `has_traced` says that Dynamo has traced the frame since, and `graph` is the blob id of the graph that it got.
    """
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
    if nearest := _nearest(search, graph):
        variant, check = nearest
        return _with_upgrades(with_advice(in_words(search, check, variant.details.places), search, check), variant)
    now = search.key.factors
    related = [v for v in store.catalog(search.tag) if v.factors.get("frame") == now["frame"] and v.factors != now]
    if not related:
        return Code.NEW("new")
    related.sort(key=lambda v: (len(v.factors.items() ^ now.items()), -v.created))
    factors = [related[0].factors, now]
    if "text #" in str(factors):
        public = _public_text(search)
        factors = revealed(factors, public.legend(factors, public.all_texts()))
    return _with_upgrades(changes.of_factors(factors[0], factors[1], place_of(search.frame.f_code))[0], related[0])


def _with_upgrades(reason: Reason, nearest: Variant) -> Reason:
    """Name the packages that have another version than the nearest variant ran, if they may be what has changed."""
    upgrades = "" if reason.cause in ("shape", "state") else libraries.upgrades(nearest.details.libraries)
    return reason._replace(fields=reason.fields | {"libraries": upgrades}) if upgrades else reason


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


def _nearest(search: Search, graph: str) -> tuple[Variant, Check] | None:
    """Return the variant that came nearest, with its check.

    That is one with the same graph, else one that differs only in sizes, else the one with the fewest differences.
    """
    near = [
        (variant, check.difference, check)
        for variant, check in search.others
        if check.difference and variant.kind != "skip"
    ]
    near = [each for each in near if each[0].blobs.get("graph") == graph] or near
    near.sort(key=lambda each: (each[2].only_shapes, each[1].held, each[0].created), reverse=True)
    if len(near) > 1 and not near[0][2].only_shapes:
        near = [each for each in near if each[1].premise.kind != kinds.STATE][:MAX_CANDIDATES_COMPARED] or near[:1]
        given = search.key.user_callables if search.key else {}
        near.sort(key=lambda each: len(differences(each[2].checks, search.frame, given)))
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


def with_shapes(reason: Reason, frame: Frame) -> Reason:
    """Add the dtypes and shapes of a call's tensors to the reason for a miss that stores no variant to show them."""
    shown = []
    with private.DisableTorchFunction():
        for name, value in frame.f_locals.items():
            leaves = (leaf for _, leaf in itertools.islice(leaves_of(value), MAX_TENSORS_SHOWN))
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_nested]
            shown += [f"{name}: {signature({'dtype': each.dtype, 'size': list(each.shape)})}" for each in tensors]
    return reason._replace(fields=reason.fields | {"called_with": ", ".join(shown[:MAX_TENSORS_SHOWN])})
