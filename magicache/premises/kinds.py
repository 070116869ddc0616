"""The kinds of premise: what each observes of a value, and how a later call checks it again.

To add one, define it here, give it words in `explain/wordings.py`, and pass it to `require` where the fact comes up.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from magicache.fingerprint import hidden
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.tensors import tensor_traits
from magicache.fingerprint.values import compiler_marks_of, tensor_digest
from magicache.keys import dtensor, machine, patches, process_state
from magicache.premises import members, objects, rechecks, registries
from magicache.premises.rechecks import Recheck
from magicache.state import devices, distributed, layouts
from magicache.state.arguments import has_tensors
from magicache.torch_compat import tensors

BY_NAME: dict[str, Kind] = {}


class Kind(str):
    """A kind of premise. It is equal to its name, which is what a stored premise holds."""

    name: str
    # Gives JSON for a value and the premise's argument. The premise holds if that equals the stored observation.
    observe: Callable[[Any, Any], Any]
    recheck: Recheck  # unless `require` is given another
    is_of_container: bool  # it is observed on a copy of the container, as the trace read it
    keeps_sizes: bool  # if it fails, the sizes that the variant saw still apply
    is_meant_to_differ: bool  # programs have variants that differ in it
    is_slow: bool  # it takes milliseconds, so it is left out once another premise has failed

    def __new__(
        cls,
        name: str,
        observe: Callable[[Any, Any], Any],
        recheck: Recheck = rechecks.ONCE,
        *,
        is_of_container: bool = False,
        keeps_sizes: bool = False,
        is_meant_to_differ: bool = False,
        is_slow: bool = False,
    ) -> Kind:
        kind = super().__new__(cls, name)
        kind.name, kind.observe, kind.recheck = name, observe, recheck
        kind.is_of_container, kind.keeps_sizes = is_of_container, keeps_sizes
        kind.is_meant_to_differ, kind.is_slow = is_meant_to_differ, is_slow
        return BY_NAME.setdefault(name, kind)


# Any value. The argument is the depth of its fingerprint.

VALUE = Kind("value", fingerprint)
NOT_NONE = Kind("present", lambda value, _: value is not None, rechecks.NOT_NONE)
SHAPE_GUARD = Kind("holds", lambda value, _: bool(value), rechecks.TRUTH, keeps_sizes=True, is_meant_to_differ=True)

# Structure

LENGTH = Kind("length", lambda items, _: len(items), rechecks.LENGTH, is_of_container=True)
KEYS = Kind("keys", objects.keys, rechecks.KEYS, is_of_container=True)
CONTAINS = Kind("contains", lambda items, key: key in items, rechecks.MEMBERSHIP, is_of_container=True)
HASATTR = Kind("has", hasattr, rechecks.HASATTR)
HOOKS = Kind("hooks", lambda module, _: tensors.hook_layout(module), rechecks.HOOKS)
ATTRIBUTES = Kind("attributes", members.attributes)
NAMESPACE = Kind("namespace", lambda value, _: members.namespace(value))
DEFINITIONS = Kind("definitions", members.definitions)
GLOBALS = Kind("globals", lambda scope, names: [name for name in names if name in scope])  # each hides any builtin

# Tensors

TENSOR = Kind("tensor", tensor_traits, rechecks.TENSOR_GUARDS, is_meant_to_differ=True)
MARKS = Kind("marks", tensors.marks_within, rechecks.MARKS, keeps_sizes=True)
HINTS = Kind("hints", lambda tensor, _: tensors.dim_hints(tensor))
SUBCLASS = Kind("subclass", lambda tensor, _: objects.subclass_metadata(tensor), rechecks.METADATA)
SPEC = Kind("spec", lambda spec, _: fingerprint(spec, Depth.STATELESS), rechecks.SPEC)
LAYOUT = Kind("layout", lambda tensor, _: layouts.layout(tensor), rechecks.LAYOUT)
WEIGHTS = Kind("weights", lambda tensor, _: f"#{tensor_digest(tensor)}", is_meant_to_differ=True)
STORAGE = Kind("storage", tensors.shared_storage)
OFFSETS = Kind("offsets", lambda inputs, _: tensors.storage_offsets(inputs), is_meant_to_differ=True)
TENSORLESS = Kind("tensorless", lambda arguments, _: not has_tensors(arguments))
OPTIMIZER = Kind("optimizer", lambda optimizer, _: objects.prepare_state(optimizer))

# What Dynamo read and does not guard. See Note [What a trace reads]

CONSTANT = Kind("constant", members.constant)
CLOSURE = Kind("closure", members.closure)
CONTEXT = Kind("context", lambda method, _: objects.context(method))
METHOD = Kind("method", members.method)
PROTOCOL = Kind("protocol", lambda cls, _: members.protocol(cls))
REGISTERED = Kind("registered", registries.entry)
# The fingerprint of a function or a class has its marks in it. Any other callable needs this premise.
COMPILER_MARKS = Kind("compiler marks", lambda function, _: f"a callable{compiler_marks_of(function)}")

# What untraced code read, and torch itself. See Note [Untraced code] and Note [Patches to torch]

DEFINITION = Kind("definition", lambda found, _: found.digest)
LIVE_OBJECT = Kind("live object", lambda value, name: hidden.remember_object(name, value))
PROCESS_STATE = Kind("process state", lambda _, __: process_state.of_untraced_code())
PATCHES = Kind("patches", lambda name, parts: patches.patches(name, parts, members.known_in_check()), is_slow=True)
OVERRIDES = Kind("overrides", lambda _, ops: patches.overrides(ops), is_slow=True)
INDUCTOR_RULES = Kind("inductor rules", lambda _, rules: patches.inductor_changes(*rules), is_slow=True)
# See Note [The state of DTensor].
DTENSOR_STATE = Kind("DTensor state", lambda _, modules: dtensor.fingerprints(modules), is_meant_to_differ=True)

# Where it runs

MACHINE = Kind("machine", lambda _, device: machine.traits(device), is_meant_to_differ=True)
HOST = Kind("host", lambda _, traits: machine.host(traits), is_meant_to_differ=True)
GPU_INDEX = Kind("gpu index", lambda _, __: devices.current_gpu(starts_cuda=True), is_meant_to_differ=True)
GROUP_NAME = Kind("group name", lambda names, _: distributed.labels_for(names))
JOB = Kind("job", lambda _, used: distributed.job(used), is_meant_to_differ=True)
GROUPS = Kind("groups", lambda _, used: distributed.groups(used), is_meant_to_differ=True)
ALL_GROUPS = Kind("all groups", lambda _, __: distributed.all_groups(), is_meant_to_differ=True)
# The argument is a Question. See Note [What tells ranks apart].
RANK = Kind("rank", lambda _, question: distributed.answer(*question), is_meant_to_differ=True)

# The first two stand for parts of a table that are not among its premises. The last makes a check fetch its source.

STATE = Kind("state", lambda _, __: None, is_meant_to_differ=True)
SAME = Kind("same", lambda _, __: None)
SOURCE_RESOLVES = Kind("reached", lambda _, __: True)
