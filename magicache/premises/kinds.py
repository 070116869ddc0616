"""The kinds of premise. Each says how to observe a value portably, and how to recheck it on later calls."""

from __future__ import annotations

import copy
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from magicache.keys import hidden, machine, sources
from magicache.keys.contents import contents
from magicache.keys.names import class_name, home
from magicache.keys.patches import inductor_changes, overrides, patches
from magicache.keys.values import describe, describe_class, digest, outline, tensor_digest
from magicache.premises import lookups, members, registries
from magicache.premises.objects import fingerprint, prepare_state, tensor_traits
from magicache.record import Record
from magicache.torch_compat import distributed, tensors


class Kind(Record):
    """`observe(value, argument)` gives JSON that must equal the stored observation.

    `recheck` is the per-call test, over the value `v`, the argument `a`, the observation `w` and the
    constant `c` that `keep(value, argument)` made when binding. Without one, the premise is checked
    once a process: Dynamo would not notice a later change either.
    """

    observe: Callable[[Any, Any], Any]
    recheck: str | None = None
    keep: Callable[[Any, Any], Any] = lambda v, a: v


def _secret(value: Any, _: None) -> str:
    if isinstance(value, str | bytes):
        hidden.remember(value)
    return "unset" if value is None else f"#{digest(fingerprint(value))}"


def _keys(mapping: Any, _: None) -> str:
    return describe([outline(key) for key in mapping]) if len(mapping) > 8 else f"[{', '.join(map(outline, mapping))}]"


def _keep_keys(mapping: Any, _: None) -> Callable[[Any], bool]:
    if not any(isinstance(key, torch.Tensor | torch.nn.Module) for key in mapping):
        keys = list(mapping)
        return lambda live: list(live) == keys
    # Holding such keys would keep their memory, and comparing tensors would call their __eq__.
    kept = [(isinstance(key, torch.Tensor | torch.nn.Module), key) for key in mapping]
    same = [_same_object(weakref.ref(key)) if is_weak else _same_value(key) for is_weak, key in kept]
    return lambda live: len(live) == len(same) and all(map(operator.call, same, live))


def _same_object(kept: Callable[[], object]) -> Callable[[Any], bool]:
    return lambda key: key is not None and kept() is key


def _same_value(kept: object) -> Callable[[Any], bool]:
    return lambda key: type(key) is type(kept) and key == kept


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


def _context(method: types.MethodType, _: None) -> str:
    return f"{class_name(type(method.__self__))}({getattr(method.__self__, 'mode', '')})"


KINDS: dict[str, Kind] = {
    "is": Kind(lambda v, a: fingerprint(v), "{v} is {c}"),
    # Holding a model or a tensor would keep its memory for as long as the code lives.
    "instance": Kind(lambda v, a: fingerprint(v), "{c}() is {v} is not None", _keep_weakly),
    # Dynamo traced into this one, so what it read of its state has guards.
    "traced instance": Kind(lambda v, a: describe_class(type(v)), "{c}() is {v} is not None", _keep_weakly),
    "equals": Kind(
        lambda v, a: fingerprint(v),
        "{v} is {c} or type({v}) is type({c}) and {v} == {c}",
        lambda v, a: copy.deepcopy(v) if type(v) in (list, set) else v,
    ),
    "secret": Kind(_secret, "{v} == {c}"),
    "function": Kind(lambda v, a: describe(v), "{v}.__code__ is {c}", lambda v, a: v.__code__),
    "described": Kind(lambda v, a: describe(v), "{c}({v}) == {w}", lambda v, a: describe),
    "holds": Kind(lambda v, a: bool(v), "{v}"),
    "present": Kind(lambda v, a: v is not None, "{v} is not None"),
    "length": Kind(lambda v, a: len(v), "len({v}) == {w}"),
    "keys": Kind(_keys, "{c}({v})", _keep_keys),
    "hooks": Kind(tensors.hook_layout, "{c}({v}) == {w}", lambda v, a: tensors.hook_layout),
    "has": Kind(hasattr, "hasattr({v}, {a}) is {w}"),
    "contains": Kind(lambda v, a: a in v, "({a} in {v}) is {w}"),
    "tensor": Kind(tensor_traits),  # rechecked all together, in C++
    "marks": Kind(tensors.marks_within, "not {v}.__dict__ or {c}({v}, {a})", lambda v, a: tensors.marks_within),
    "hints": Kind(tensors.dim_hints),
    "source": Kind(lambda v, a: sources.is_unchanged(*a)),
    "subclass": Kind(lambda v, a: contents(v.__tensor_flatten__()[1]), "{c}({v})", _subclass_metadata),
    "spec": Kind(lambda v, a: describe(v), distributed.SAME_SPEC, lambda v, a: copy.copy(v)),
    "layout": Kind(lambda v, a: distributed.layout(v), "{c}({v}) == {w}", lambda v, a: distributed.layout),
    "contents": Kind(lambda v, a: f"#{contents(v)}", "{v} == {c}", lambda v, a: dict(v)),
    "registered": Kind(registries.entry),
    "optimizer": Kind(prepare_state),
    "context": Kind(_context),
    "value": Kind(lambda v, a: fingerprint(v)),
    "all keys": Kind(_keys),
    "fact": Kind(lambda v, a: describe(v)),
    "attributes": Kind(members.attributes),
    "globals": Kind(lambda v, a: [name for name in a if name in v]),  # that hide builtins
    "namespace": Kind(members.namespace),
    "offers": Kind(hasattr),
    "definitions": Kind(members.definitions),
    "method": Kind(members.method),
    "constant": Kind(members.constant),
    "closure": Kind(members.closure),
    "protocol": Kind(members.protocol),
    "code": Kind(lambda v, a: f"code #{digest(members.code_of(v))}"),
    "reached": Kind(lambda v, a: True),
    "read": Kind(lambda v, a: lookups.surface(v)),
    "definition": Kind(lambda v, a: f"#{v.digest}"),
    "kept": Kind(lambda v, a: hidden.remember_object(a, v)),
    "patches": Kind(lambda v, a: patches(v, a)),
    "overrides": Kind(lambda v, a: overrides(a)),
    "inductor rules": Kind(lambda v, a: inductor_changes(*a)),
    "groups": Kind(lambda v, a: distributed.groups(a)),
    "all groups": Kind(lambda v, a: {"rank": distributed.rank(), **distributed.labels()}),
    "offsets": Kind(lambda v, a: [tensor.storage_offset() if torch.is_tensor(tensor) else None for tensor in v]),
    "machine": Kind(lambda v, a: machine.traits(a)),
    "host": Kind(lambda v, a: machine.host(a)),
    "ranks": Kind(lambda v, a: distributed.place(a)),
    "gpu index": Kind(lambda v, a: torch.cuda.current_device()),
    "weights": Kind(lambda v, a: f"#{tensor_digest(v)}"),
    "storage": Kind(tensors.shared_storage),
    "tensorless": Kind(lambda v, a: not has_tensors(v)),
}
