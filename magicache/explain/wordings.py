"""The words for each kind of premise, by the name that a stored premise holds. `premises/kinds.py` has the kinds."""

from collections.abc import Callable
from typing import NamedTuple

from magicache.explain import words
from magicache.explain.reasons import Code, Reason
from magicache.explain.words import Change

STATE, SAME, SOURCE_RESOLVES = "state", "same", "reached"
Explain = Callable[[Change], Reason]
Statement = Callable[[Change], tuple[str, str]]


def _as_stored(change: Change) -> tuple[str, str]:
    return change.name, str(change.before)


class Wording(NamedTuple):
    """Says how one kind of premise is put into words."""

    cause: str = "value"  # the class of reasons that a miss is counted under, unless its reason names another
    explain: Explain = words.of_value
    state: Statement = _as_stored  # what the premise is about and what it says, for `magicache show`
    is_of_class: bool = False  # true if it is bound to differ once the object has another class
    is_about_argument: bool = True  # false if the premise's argument only says how to look


def wording_of(kind: str) -> Wording:
    """Return the wording of a kind of premise. A kind that only another release knows is worded as a value is."""
    return BY_KIND.get(kind, Wording())


def _hidden(what: str) -> Explain:
    return lambda change: words.of_hash(change, what)


def _listed(subject: str) -> Statement:
    return lambda change: (subject, words.listed(change.before))


def _named(subject: str) -> Statement:
    return lambda change: (subject, ", ".join(change.before) or "none")


def _labelled(label: str) -> Statement:
    return lambda change: (change.name, f"{label} {change.before}")


def _marks(change: Change) -> tuple[str, str]:
    marked = f"dims marked within {change.argument}" if change.argument else "no dim is marked dynamic or static"
    return change.name, marked


def _special_methods(change: Change) -> tuple[str, str]:
    return change.name, f"the code of {', '.join(change.before) or 'no special method'}"


def _of_context(change: Change) -> Reason:
    return words.of_value(change._replace(name=change.name.partition(".__closure__")[0]))


def _of_offsets(change: Change) -> Reason:
    return words.of_trait(change._replace(name="its inputs"), "storage_offset()")


def _of_process(change: Change) -> Reason:
    return Code.HIDDEN(name="the process", trait=words.first_changed(change))


_OF_LAYOUT = Wording("placements", lambda change: words.of_layout(change.name, change.before, change.now))
_OF_RANKS = Wording("ranks", words.of_ranks, _listed("ranks"), is_about_argument=False)
BY_KIND: dict[str, Wording] = {
    "value": Wording(),
    "present": Wording("value", words.of_none, _labelled("present")),
    "holds": Wording("shape", lambda change: Code.CONDITION(name=change.name), lambda change: (change.name, "holds")),
    "length": Wording("structure", lambda change: words.of_members(change, "length"), _labelled("length")),
    "keys": Wording("structure", lambda change: words.of_members(change, "keys"), _labelled("keys")),
    "contains": Wording("structure", words.of_key, words.presence),
    "has": Wording("structure", words.of_attribute, words.presence),
    "hooks": Wording("structure", _hidden("its forward hooks"), _labelled("hooks")),
    "attributes": Wording("structure", words.of_names, _labelled("attributes")),
    "namespace": Wording("structure", words.of_names, _labelled("namespace")),
    "definitions": Wording("structure", words.of_names, _labelled("definitions")),
    "globals": Wording("code", lambda change: words.of_names(change, "global "), _labelled("globals")),
    "tensor": Wording("tensor", words.of_tensor, words.tensor, is_about_argument=False),
    "marks": Wording("shape", lambda change: Code.MARKS(name=change.name), _marks),
    "hints": Wording("shape", _hidden("the bounds or hints of its marked dims"), _labelled("hints")),
    "subclass": Wording(state=_labelled("subclass")),
    "spec": _OF_LAYOUT,
    "layout": _OF_LAYOUT,
    "weights": Wording("value", _hidden("the values that freezing put into the code"), _labelled("weights")),
    "storage": Wording("aliasing", lambda change: Code.SHARED_MEMORY(), _labelled("storage")),
    "offsets": Wording("aliasing", _of_offsets, _labelled("offsets")),
    "tensorless": Wording(state=_labelled("tensorless")),
    "optimizer": Wording(state=_labelled("optimizer")),
    "constant": Wording("value", lambda change: words.of_value(words.member(change)), _labelled("constant")),
    "closure": Wording(
        "value",
        lambda change: words.of_hash(words.member(change), "a default or a value in its closure"),
        _labelled("closure"),
    ),
    "context": Wording("code", _of_context, _labelled("context")),
    "method": Wording(
        "code", words.of_method, lambda change: (f"{change.name}.{change.argument}", change.before), is_of_class=True
    ),
    "protocol": Wording("code", words.of_method, _special_methods, is_of_class=True),
    "registered": Wording("code", _hidden("what is registered for it"), is_of_class=True),
    "compiler marks": Wording(),
    "definition": Wording("code", _hidden("its code or contents"), _labelled("definition")),
    "live object": Wording(state=lambda change: (change.name, "its graph holds this object")),
    "process state": Wording("state", _of_process, _listed("the process")),
    "patches": Wording(
        "code",
        words.of_patch,
        lambda change: (f"the functions of {change.name} that ran", words.patched(change.before)),
        is_about_argument=False,
    ),
    "overrides": Wording(
        "code",
        lambda change: Code.KERNEL(name=words.first_changed(change)),
        _named("kernels over torch's ops"),
        is_about_argument=False,
    ),
    "inductor rules": Wording(
        "config", words.of_setting, _named("changes to Inductor's rules"), is_about_argument=False
    ),
    "DTensor state": Wording(
        "config", words.of_setting, _listed("DTensor's switches and tables"), is_about_argument=False
    ),
    "machine": Wording(
        "machine", words.of_setting, lambda change: (f"machine, for {change.argument}", words.listed(change.before))
    ),
    "host": Wording("machine", words.of_setting, _listed("host"), is_about_argument=False),
    "gpu index": Wording("machine", words.of_gpu_index, _labelled("gpu index"), is_about_argument=False),
    "rank": Wording("ranks", words.of_rank, words.rank_statement, is_about_argument=False),
    "group name": Wording("ranks"),
    "job": _OF_RANKS,
    "groups": _OF_RANKS,
    "all groups": _OF_RANKS,
    STATE: Wording("state", lambda change: words.of_state(change.before, change.now)[0]),
    SAME: Wording("aliasing", words.of_sameness),
    SOURCE_RESOLVES: Wording(),
}
