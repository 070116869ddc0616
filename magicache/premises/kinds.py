"""The kinds of premise. Each says how to observe a value portably, and how to recheck it on later calls."""

import copy
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from magicache.keys import distributed, hidden, machine, sources
from magicache.keys.behaviour import behaviour, operator_behaviour
from magicache.keys.names import class_name, home
from magicache.keys.patches import patches, python_kernels
from magicache.keys.values import describe, describe_class, digest, outline
from magicache.premises import members, registries
from magicache.premises.objects import fingerprint, tensor_traits
from magicache.premises.optimizers import prepare_state

_DIM_MARKS = ("dynamic", "weak_dynamic", "unbacked", "strict_unbacked", "static")
_NO_HINTS = ("_indices", "_static_input_type", "_marked_static")  # the marks themselves, and what Dynamo sets
HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


class Kind(NamedTuple):
    """`observe(value, argument)` gives JSON that must equal the stored observation.

    `recheck` is the per-call test, over the value `v`, the argument `a`, the observation `w` and the
    constant `c` that `keep(value, argument)` made when binding. Without one, the premise is checked
    once a process: Dynamo would not notice a later change either.
    """

    observe: Callable[[Any, Any], Any]
    cause: str
    recheck: str | None = None
    keep: Callable[[Any, Any], Any] | None = None


def _secret(value: Any, _: None) -> str:
    if isinstance(value, str | bytes):
        hidden.remember(value)
    return "unset" if value is None else f"#{digest(fingerprint(value))}"


def dim_marks(tensor: torch.Tensor) -> dict[str, list[int]]:
    marks = {mark: getattr(tensor, f"_dynamo_{mark}_indices", None) for mark in _DIM_MARKS}
    return {mark: sorted(dims) for mark, dims in marks.items() if dims}


def _dim_hints(tensor: torch.Tensor, _: None) -> dict[str, str]:
    """Whatever else marking a dim leaves on a tensor: its bounds, its hint for tuning, and the like."""
    hints = {}
    for name, value in vars(tensor).items():
        if name.startswith(("_dynamo_", "_specialize_on")) and not name.endswith(_NO_HINTS):
            items = value.items() if isinstance(value, dict) else value if isinstance(value, set) else [value]
            # Marking a dim and saying no more leaves empty entries.
            if said := sorted(text for text in map(repr, items) if not text.endswith(("min=None, max=None)", " [])"))):
                hints[name] = ", ".join(said)
    return hints


def _marks_within(tensor: torch.Tensor, traced: dict[str, list[int]]) -> bool:
    return all(set(dims) <= set(traced.get(mark, ())) for mark, dims in dim_marks(tensor).items())


def hook_layout(module: torch.nn.Module, _: None = None) -> list[list[int]]:
    """Which hooks have which flags, by position: their ids are counters of the process."""
    # Dynamo's sources count hooks in the order they were added, which `prepend` does not change.
    added = (*dict.keys(module._forward_pre_hooks), *dict.keys(module._forward_hooks))
    position = {key: index for index, key in enumerate(added)}
    return [[position.get(key, -1) for key in getattr(module, table)] for table in HOOK_TABLES]


def _keys(mapping: Any, _: None) -> str:
    return describe([outline(key) for key in mapping]) if len(mapping) > 8 else f"[{', '.join(map(outline, mapping))}]"


def _keep_keys(mapping: Any, _: None) -> Callable[[Any], bool]:
    # Comparing lists would call __eq__ on keys that are tensors.
    if any(isinstance(key, torch.Tensor) for key in mapping):
        identities = list(map(id, mapping))
        return lambda live: list(map(id, live)) == identities
    keys = list(mapping)
    return lambda live: list(live) == keys


def _keep_weakly(value: object, _: None) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _subclass_metadata(tensor: Any, _: None) -> Callable[[Any], bool]:
    kept = copy.deepcopy(tensor.__tensor_flatten__()[1])
    same = getattr(type(tensor), "__metadata_guard__", lambda before, now: before == now)
    return lambda live: same(kept, live.__tensor_flatten__()[1])


def has_tensors(value: object, depth: int = 8) -> bool:
    if isinstance(value, torch.Tensor | torch.nn.Module) or home(value).startswith("numpy"):
        return True
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return depth > 0 and any(has_tensors(item, depth - 1) for item in items)


def shared_storage(tensors: Any, mutated: list[int]) -> list[list[int]]:
    """Which inputs lie in the storage of an input that the graph writes to, and how far from it."""
    owners: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors if mutated else ()):
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
            owners.setdefault(tensor.untyped_storage()._cdata, []).append(index)
    written = set(mutated)
    return [
        [
            part
            for index in group
            for part in (index, tensors[index].storage_offset() - tensors[group[0]].storage_offset())
        ]
        for group in owners.values()
        if len(group) > 1 and not written.isdisjoint(group)
    ]


def _context(method: types.MethodType, _: None) -> str:
    return f"{class_name(type(method.__self__))}({getattr(method.__self__, 'mode', '')})"


KINDS: dict[str, Kind] = {
    "is": Kind(lambda v, a: fingerprint(v), "value", "{v} is {c}", lambda v, a: v),
    # Holding a model or a tensor would keep its memory for as long as the code lives.
    "instance": Kind(lambda v, a: fingerprint(v), "value", "{c}() is {v} is not None", _keep_weakly),
    # Dynamo traced into this one, so what it read of its state has guards.
    "traced instance": Kind(lambda v, a: describe_class(type(v)), "value", "{c}() is {v} is not None", _keep_weakly),
    "equals": Kind(
        lambda v, a: fingerprint(v),
        "value",
        "{v} is {c} or type({v}) is type({c}) and {v} == {c}",
        lambda v, a: copy.deepcopy(v) if type(v) in (list, set) else v,
    ),
    "secret": Kind(_secret, "value", "{v} == {c}", lambda v, a: v),
    "function": Kind(lambda v, a: describe(v), "code", "{v}.__code__ is {c}", lambda v, a: v.__code__),
    "described": Kind(lambda v, a: describe(v), "value", "{c}({v}) == {w}", lambda v, a: describe),
    "holds": Kind(lambda v, a: bool(v), "shape", "{v}"),
    "present": Kind(lambda v, a: v is not None, "value", "{v} is not None"),
    "length": Kind(lambda v, a: len(v), "structure", "len({v}) == {w}"),
    "keys": Kind(_keys, "structure", "{c}({v})", _keep_keys),
    "hooks": Kind(hook_layout, "structure", "{c}({v}) == {w}", lambda v, a: hook_layout),
    "has": Kind(hasattr, "structure", "hasattr({v}, {a}) is {w}"),
    "contains": Kind(lambda v, a: a in v, "structure", "({a} in {v}) is {w}"),
    "tensor": Kind(tensor_traits, "shape"),  # rechecked all together, in C++
    "marks": Kind(_marks_within, "shape", "not {v}.__dict__ or {c}({v}, {a})", lambda v, a: _marks_within),
    "hints": Kind(_dim_hints, "shape"),
    "source": Kind(lambda v, a: sources.is_unchanged(*a), "code"),
    "subclass": Kind(lambda v, a: behaviour(v.__tensor_flatten__()[1]), "value", "{c}({v})", _subclass_metadata),
    "spec": Kind(
        lambda v, a: describe(v), "placements", "{v}._check_equals({c}, skip_shapes=True)", lambda v, a: copy.copy(v)
    ),
    "layout": Kind(
        lambda v, a: distributed.layout(v), "placements", "{c}({v}) == {w}", lambda v, a: distributed.layout
    ),
    "contents": Kind(lambda v, a: f"#{behaviour(v)}", "value", "{v} == {c}", lambda v, a: dict(v)),
    "registered": Kind(registries.entry, "code"),
    "optimizer": Kind(prepare_state, "value"),
    "context": Kind(_context, "code"),
    "value": Kind(lambda v, a: fingerprint(v), "value"),
    "all keys": Kind(_keys, "structure"),
    "fact": Kind(lambda v, a: describe(v), "value"),
    "attributes": Kind(members.attributes, "structure"),
    "globals": Kind(lambda v, a: [name for name in a if name in v], "code"),  # that hide builtins
    "namespace": Kind(members.namespace, "structure"),
    "offers": Kind(hasattr, "structure"),
    "definitions": Kind(members.definitions, "structure"),
    "method": Kind(members.method, "code"),
    "constant": Kind(members.constant, "value"),
    "closure": Kind(members.closure, "value"),
    "protocol": Kind(members.protocol, "code"),
    "code": Kind(lambda v, a: f"code #{digest(members.code_of(v))}", "code"),
    "behaviour": Kind(lambda v, a: f"code #{behaviour(v)}", "code"),
    "operator": Kind(lambda v, a: f"code #{operator_behaviour(a)}", "code"),
    "patches": Kind(lambda v, a: patches(a), "code"),
    "python kernels": Kind(lambda v, a: python_kernels(a), "code"),
    "machine": Kind(lambda v, a: machine.traits(a), "machine"),
    "storage": Kind(shared_storage, "aliasing"),
    "tensorless": Kind(lambda v, a: not has_tensors(v), "value"),
}
