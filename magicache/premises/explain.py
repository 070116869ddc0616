"""Say what differs from a stored variant. The words are in `sentences`, which a hit does not import."""

from typing import NamedTuple

from magicache.premises.kinds import KINDS
from magicache.premises.table import Difference, Missing

_FACTOR_CAUSES = {
    "code": "code",
    **dict.fromkeys(("rank", "process groups"), "ranks"),
    **dict.fromkeys(("format", "torch", "python", "Triton", "GPU toolkit"), "software"),
    "current device": "machine",
}
_TRAIT_CAUSES = {"placements": "placements", "size": "shape", "stride": "shape"}


class Reason(NamedTuple):
    cause: str  # a class of reasons, to count by
    text: str


def readable(expression: str) -> str:
    from magicache.premises import wording

    return wording.readable(expression)


def explain_premise(difference: Difference, places: dict[str, str]) -> Reason:
    """`places` maps the qualified names of traced functions to their file and line."""
    from magicache.premises import sentences

    table, premise, now = difference.table, difference.premise, difference.now
    if premise.kind == "state":
        return Reason("state", sentences.state_changes(premise.observed, now)[0])
    cause = "aliasing" if premise.kind == "same" else KINDS[premise.kind].cause
    if isinstance(now, Missing):
        return Reason(cause, sentences.unreachable(table, premise, now.why))
    if premise.kind == "tensor":
        cause = _TRAIT_CAUSES.get(sentences.changed_trait(premise.observed, now), "tensor")
    elif str(premise.observed).startswith(("function ", "code #")):
        cause = "code"
    elif premise.kind == "is" and table.sources[premise.source][0] == "type({0})":
        cause = "structure"
    return Reason(cause, sentences.premise_change(table, premise, now, places))


def explain_factors(before: dict[str, str], now: dict[str, str], place: str) -> Reason:
    from magicache.premises import sentences

    name = sentences.changed_factors(before, now)[0]
    if name == "rank" and before.get(name, "").partition(" of ")[2] == now.get(name, "").partition(" of ")[2]:
        return Reason("new", f"nothing that fits is stored for rank {now[name]} yet")  # a peer's variant is no change
    other = "placements" if name.endswith(": placements") else "machine" if name.startswith("device") else "config"
    return Reason(_FACTOR_CAUSES.get(name, other), sentences.factor_change(name, before, now, place))
