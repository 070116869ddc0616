"""The kinds of premise. Each says how it is observed, how later calls recheck it, and how a change is put in words.

To add one, define it below, and give it to `require` where the fact comes up. The command line reads this file and has
no torch, and a hit needs no words. So the modules that do the work are imported only when they are first used.
"""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any


class _OnFirstUse:
    def __init__(self, module: str) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        found = vars(self)[name] = getattr(importlib.import_module(self.__module), name)
        return found


if TYPE_CHECKING:
    from magicache.explain import words
    from magicache.explain.reasons import Reason
    from magicache.keys import contents, devices, hidden, machine, patches, values
    from magicache.premises import comparing, lookups, members, objects, registries
    from magicache.torch_compat import distributed, tensors
else:
    words = _OnFirstUse("magicache.explain.words")
    contents, devices, hidden, machine, patches, values = (
        _OnFirstUse(f"magicache.keys.{name}")
        for name in ("contents", "devices", "hidden", "machine", "patches", "values")
    )
    comparing, lookups, members, objects, registries = (
        _OnFirstUse(f"magicache.premises.{name}")
        for name in ("comparing", "lookups", "members", "objects", "registries")
    )
    distributed, tensors = (_OnFirstUse(f"magicache.torch_compat.{name}") for name in ("distributed", "tensors"))

BY_NAME: dict[str, Kind] = {}


class Kind(str):
    """It is equal to its name, which is what a stored premise holds."""

    name: str
    # Gives JSON for a value and the premise's argument. The premise holds if that equals the stored observation.
    observe: Callable[[Any, Any], Any]
    # The test on later calls, over the value `v`, the argument `a`, the observation `w`, and the constant `c` that
    # `keep(value, argument)` made at the first. With none, it is checked once: Dynamo would not notice a change either.
    recheck: str | None
    keep: Callable[[Any, Any], Any]
    cause: str  # the class of reasons that a miss is counted under
    explain: Callable[[words.Change], Reason]
    state: Callable[[words.Change], tuple[str, str]]  # what it is about and what it says, for `magicache show`
    traits: frozenset[str]

    def __new__(
        cls,
        name: str,
        observe: Callable[[Any, Any], Any],
        recheck: str | None = None,
        keep: Callable[[Any, Any], Any] = lambda v, a: v,
        *,
        cause: str = "value",
        explain: Callable[[words.Change], Reason] = lambda c: words.of_value(c),
        state: Callable[[words.Change], tuple[str, str]] | None = None,
        traits: tuple[str, ...] = (),
    ) -> Kind:
        kind = super().__new__(cls, name)
        kind.observe, kind.recheck, kind.keep, kind.cause, kind.explain = observe, recheck, keep, cause, explain
        kind.name, kind.traits = name, frozenset(traits)
        kind.state = state or (lambda c: (c.name, f"{name} {c.before}"))
        return BY_NAME.setdefault(name, kind)


def named(name: str) -> Kind:
    """A kind that only another release knows can still be shown."""
    return BY_NAME.get(name) or Kind(name, lambda v, a: None)


def with_trait(trait: str) -> set[str]:
    return {name for name, kind in BY_NAME.items() if trait in kind.traits}


# Traits
FIXES_VALUE = "fixes the value"  # so a read of it needs no other premise
HAS_CODE = "has the code of a function"
BY_IDENTITY = "is equal for one object, so that it is observed once"
OF_CONTAINER = "is observed on a copy of the container, as the trace read it"
OF_CLASS = "differs as a matter of course for another class"
KEEPS_SIZES = "if it fails, the sizes that the variant saw still apply"
MEANT_TO_DIFFER = "programs have variants that differ in it"
ARGUMENT_IS_NO_SUBJECT = "its argument says how to look, and not at what"
SLOW = "takes milliseconds, so it is left out once another premise has failed"


def _as_it_is(change: words.Change) -> tuple[str, str]:
    return change.name, str(change.before)


def _hash_of(what: str) -> Callable[[words.Change], Reason]:
    return lambda change: words.of_hash(change, what)


# Values that Dynamo guards

IS = Kind(
    "is",
    lambda v, a: objects.fingerprint(v),
    "{v} is {c}",
    explain=lambda c: words.of_identity(c),
    state=_as_it_is,
    traits=(FIXES_VALUE, HAS_CODE, BY_IDENTITY),
)
# Holding a model or a tensor would keep its memory for as long as the code lives.
INSTANCE = Kind(
    "instance",
    lambda v, a: objects.fingerprint(v),
    "{c}() is {v} is not None",
    lambda v, a: comparing.weakly(v),
    state=_as_it_is,
    traits=(FIXES_VALUE,),
)
# Dynamo traced into this one, so what it read of its state has guards.
TRACED_INSTANCE = Kind("traced instance", lambda v, a: values.describe_class(type(v)), INSTANCE.recheck, INSTANCE.keep)
EQUALS = Kind(
    "equals",
    lambda v, a: objects.fingerprint(v),
    "{v} is {c} or type({v}) is type({c}) and {v} == {c}",
    lambda v, a: copy.deepcopy(v) if type(v) in (list, set) else v,
    state=_as_it_is,
    traits=(FIXES_VALUE, HAS_CODE),
)
SECRET = Kind("secret", lambda v, a: objects.hashed(v), "{v} == {c}", traits=(FIXES_VALUE,))
FUNCTION = Kind(
    "function",
    lambda v, a: values.describe(v),
    "{v}.__code__ is {c}",
    lambda v, a: v.__code__,
    cause="code",
    state=_as_it_is,
    traits=(FIXES_VALUE, HAS_CODE, BY_IDENTITY),
)
DESCRIBED = Kind(
    "described",
    lambda v, a: values.describe(v),
    "{c}({v})",
    lambda v, a: comparing.same_description(v),
    state=_as_it_is,
    traits=(FIXES_VALUE,),
)
PRESENT = Kind("present", lambda v, a: v is not None, "{v} is not None", explain=lambda c: words.of_none(c))
HOLDS = Kind(
    "holds",
    lambda v, a: bool(v),
    "{v}",
    cause="shape",
    explain=lambda c: words.Code.CONDITION(name=c.name),
    state=lambda c: (c.name, "holds"),
    traits=(KEEPS_SIZES, MEANT_TO_DIFFER),
)
CONTENTS = Kind(
    "contents", lambda v, a: f"#{contents.contents(v)}", "{v} == {c}", lambda v, a: dict(v), traits=(FIXES_VALUE,)
)

# Structure

LENGTH = Kind(
    "length",
    lambda v, a: len(v),
    "len({v}) == {w}",
    cause="structure",
    explain=lambda c: words.of_members(c, "length"),
    traits=(OF_CONTAINER,),
)
KEYS = Kind(
    "keys",
    lambda v, a: objects.keys(v),
    "{c}({v})",
    lambda v, a: comparing.same_keys(v),
    cause="structure",
    explain=lambda c: words.of_members(c, "keys"),
    traits=(OF_CONTAINER,),
)
ALL_KEYS = Kind("all keys", KEYS.observe, cause="structure", explain=KEYS.explain, traits=(OF_CONTAINER,))
CONTAINS = Kind(
    "contains",
    lambda v, a: a in v,
    "({a} in {v}) is {w}",
    cause="structure",
    explain=lambda c: words.of_key(c),
    state=lambda c: words.presence(c),
    traits=(OF_CONTAINER,),
)
HAS = Kind(
    "has",
    hasattr,
    "hasattr({v}, {a}) is {w}",
    cause="structure",
    explain=lambda c: words.of_attribute(c),
    state=CONTAINS.state,
)
OFFERS = Kind("offers", hasattr, cause="structure", explain=HAS.explain)
HOOKS = Kind(
    "hooks",
    lambda v, a: tensors.hook_layout(v),
    "{c}({v}) == {w}",
    lambda v, a: tensors.hook_layout,
    cause="structure",
    explain=_hash_of("its forward hooks"),
)
ATTRIBUTES = Kind(
    "attributes", lambda v, a: members.attributes(v, a), cause="structure", explain=lambda c: words.of_names(c)
)
NAMESPACE = Kind("namespace", lambda v, a: members.namespace(v), cause="structure", explain=ATTRIBUTES.explain)
DEFINITIONS = Kind("definitions", lambda v, a: members.definitions(v, a), cause="structure", explain=ATTRIBUTES.explain)
# Which of these names are globals, and so hide any builtin.
GLOBALS = Kind(
    "globals",
    lambda v, a: [name for name in a if name in v],
    cause="code",
    explain=lambda c: words.of_names(c, "global "),
)

# Tensors

# Later calls check all of these together, in C++.
TENSOR = Kind(
    "tensor",
    lambda v, a: objects.tensor_traits(v, a),
    cause="tensor",
    explain=lambda c: words.of_tensor(c),
    state=lambda c: words.tensor(c),
    traits=(FIXES_VALUE, MEANT_TO_DIFFER, ARGUMENT_IS_NO_SUBJECT),
)
MARKS = Kind(
    "marks",
    lambda v, a: tensors.marks_within(v, a),
    "not {v}.__dict__ or {c}({v}, {a})",
    lambda v, a: tensors.marks_within,
    cause="shape",
    explain=lambda c: words.Code.MARKS(name=c.name),
    state=lambda c: (
        c.name,
        f"dims marked within {c.argument}" if c.argument else "no dim is marked dynamic or static",
    ),
    traits=(KEEPS_SIZES,),
)
HINTS = Kind(
    "hints",
    lambda v, a: tensors.dim_hints(v),
    cause="shape",
    explain=_hash_of("the bounds or hints of its marked dims"),
)
SUBCLASS = Kind(
    "subclass",
    lambda v, a: contents.contents(v.__tensor_flatten__()[1]),
    "{c}({v})",
    lambda v, a: comparing.same_metadata(v),
)
SPEC = Kind(
    "spec",
    lambda v, a: values.describe(v),
    "{c}({v})",
    lambda v, a: distributed.same_spec(v),
    cause="placements",
    explain=lambda c: words.of_layout(c.name, c.before, c.now),
)
LAYOUT = Kind(
    "layout",
    lambda v, a: distributed.layout(v),
    "{c}({v}) == {w}",
    lambda v, a: distributed.layout,
    cause="placements",
    explain=SPEC.explain,
)
WEIGHTS = Kind(
    "weights",
    lambda v, a: f"#{values.tensor_digest(v)}",
    explain=_hash_of("the values that freezing put into the code"),
    traits=(MEANT_TO_DIFFER,),
)
STORAGE = Kind(
    "storage", lambda v, a: tensors.shared_storage(v, a), cause="aliasing", explain=lambda c: words.Code.SHARED_MEMORY()
)
OFFSETS = Kind(
    "offsets",
    lambda v, a: tensors.storage_offsets(v),
    cause="aliasing",
    explain=lambda c: words.of_trait(c._replace(name="its inputs"), "storage_offset()"),
    traits=(MEANT_TO_DIFFER,),
)
TENSORLESS = Kind("tensorless", lambda v, a: not objects.has_tensors(v))
OPTIMIZER = Kind("optimizer", lambda v, a: objects.prepare_state(v))

# What Dynamo read and does not guard. See Note [What a trace reads]

VALUE = Kind("value", lambda v, a: objects.fingerprint(v), traits=(HAS_CODE, BY_IDENTITY))
FACT = Kind("fact", lambda v, a: values.describe(v))
CONSTANT = Kind("constant", lambda v, a: members.constant(v, a), explain=lambda c: words.of_value(words.member(c)))
CLOSURE = Kind(
    "closure",
    lambda v, a: members.closure(v, a),
    explain=lambda c: words.of_hash(words.member(c), "a default or a value in its closure"),
)
CONTEXT = Kind(
    "context",
    lambda v, a: objects.context(v),
    cause="code",
    explain=lambda c: words.of_value(c._replace(name=c.name.partition(".__closure__")[0])),
)
CODE = Kind("code", lambda v, a: f"code #{values.digest(members.code_of(v))}", cause="code", state=_as_it_is)
METHOD = Kind(
    "method",
    lambda v, a: members.method(v, a),
    cause="code",
    explain=lambda c: words.of_method(c, IS),
    state=lambda c: (f"{c.name}.{c.argument}", c.before),
    traits=(OF_CLASS,),
)
PROTOCOL = Kind(
    "protocol",
    lambda v, a: members.protocol(v),
    cause="code",
    explain=METHOD.explain,
    state=lambda c: (c.name, f"the code of {', '.join(c.before) or 'no special method'}"),
    traits=(OF_CLASS,),
)
# The fingerprint of a function or a class has this in it. Any other callable needs the premise.
DIRECTED = Kind("directed", lambda v, a: f"a callable{values.directed(v)}", state=_as_it_is)
REGISTERED = Kind(
    "registered",
    lambda v, a: registries.entry(v, a),
    cause="code",
    explain=_hash_of("what is registered for it"),
    traits=(OF_CLASS,),
)

# What untraced code read, and torch itself. See Note [Untraced code] and Note [Patches to torch]

READ = Kind("read", lambda v, a: lookups.surface(v), state=_as_it_is)
DEFINITION = Kind("definition", lambda v, a: f"#{v.digest}", cause="code", explain=_hash_of("its code or contents"))
KEPT = Kind("kept", lambda v, a: hidden.remember_object(a, v), state=lambda c: (c.name, "its graph holds this object"))
PATCHES = Kind(
    "patches",
    lambda v, a: patches.patches(v, a),
    cause="code",
    explain=lambda c: words.of_patch(c),
    state=lambda c: (f"the functions of {c.name} that ran", words.patched(c.before)),
    traits=(ARGUMENT_IS_NO_SUBJECT, SLOW),
)
OVERRIDES = Kind(
    "overrides",
    lambda v, a: patches.overrides(a),
    cause="code",
    explain=lambda c: words.Code.KERNEL(name=words.first_changed(c)),
    state=lambda c: ("kernels over torch's ops", ", ".join(c.before) or "none"),
    traits=(ARGUMENT_IS_NO_SUBJECT, SLOW),
)
INDUCTOR_RULES = Kind(
    "inductor rules",
    lambda v, a: patches.inductor_changes(*a),
    cause="config",
    explain=lambda c: words.of_setting(c),
    state=lambda c: ("changes to Inductor's rules", ", ".join(c.before) or "none"),
    traits=(ARGUMENT_IS_NO_SUBJECT, SLOW),
)

# Where it runs

_OF_A_PLACE = (MEANT_TO_DIFFER, ARGUMENT_IS_NO_SUBJECT)
MACHINE = Kind(
    "machine",
    lambda v, a: machine.traits(a),
    cause="machine",
    explain=INDUCTOR_RULES.explain,
    state=lambda c: (f"machine, for {c.argument}", words.listed(c.before)),
    traits=(MEANT_TO_DIFFER,),
)
HOST = Kind(
    "host",
    lambda v, a: machine.host(a),
    cause="machine",
    explain=MACHINE.explain,
    state=lambda c: ("host", words.listed(c.before)),
    traits=_OF_A_PLACE,
)
GPU_INDEX = Kind(
    "gpu index",
    lambda v, a: devices.current_gpu(starts_cuda=True),
    cause="machine",
    explain=lambda c: words.of_gpu_index(c),
    traits=_OF_A_PLACE,
)
RANKS = Kind(
    "ranks",
    lambda v, a: distributed.place(a),
    cause="ranks",
    explain=lambda c: words.of_ranks(c),
    state=lambda c: ("ranks", words.listed(c.before)),
    traits=_OF_A_PLACE,
)
GROUPS = Kind(
    "groups",
    lambda v, a: distributed.groups(a),
    cause="ranks",
    explain=RANKS.explain,
    state=RANKS.state,
    traits=_OF_A_PLACE,
)
ALL_GROUPS = Kind(
    "all groups",
    lambda v, a: {"rank": distributed.rank(), **distributed.labels()},
    cause="ranks",
    explain=RANKS.explain,
    state=RANKS.state,
    traits=_OF_A_PLACE,
)

# The first two stand for parts of a table that are not among its premises. The last makes a check fetch all sources.

STATE = Kind(
    "state",
    lambda v, a: None,
    cause="state",
    explain=lambda c: words.of_state(c.before, c.now)[0],
    traits=(MEANT_TO_DIFFER,),
)
SAME = Kind("same", lambda v, a: None, cause="aliasing", explain=lambda c: words.of_sameness(c))
REACHED = Kind("reached", lambda v, a: True)
