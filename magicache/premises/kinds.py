"""The kinds of premise. Each says how to observe a value portably, and how to recheck it on later calls."""

import contextlib
import contextvars
import copy
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from magicache.errors import Unportable
from magicache.keys import distributed, machine
from magicache.keys.behaviour import behaviour, operator_behaviour
from magicache.keys.names import class_name, functions_in, home, is_library
from magicache.keys.patches import patches
from magicache.keys.values import describe, describe_class, describe_function, digest, outline
from magicache.premises import registries
from magicache.premises.optimizers import prepare_state

# Dynamo acts on these without tracing or guarding the class's definition of them.
_PROTOCOL = frozenset(
    """__call__ _call_impl _wrapped_call_impl __getattr__ __getattribute__ __setattr__ __delattr__ __getitem__
    __setitem__ __missing__ __iter__ __next__ __len__ __bool__ __contains__ __eq__ __ne__ __hash__ __new__ __get__
    __set__ __enter__ __exit__ __torch_function__ __torch_dispatch__ __instancecheck__ __slots__
    apply setup_context vmap jvp""".split()  # noqa: SIM905
)
_NOT_PROTOCOL = {"__annotate__", "__annotate_func__", "__repr__", "__init_subclass__"}
_DIM_MARKS = ("dynamic", "weak_dynamic", "unbacked", "strict_unbacked", "static")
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


def fingerprint(value: Any) -> str:
    """Fingerprint an object that Dynamo guards by identity or equality, and may then read freely."""
    if isinstance(value, torch.Tensor):
        return f"tensor {tensor_traits(value, None)}"
    try:
        return describe(value)
    except Unportable:
        return f"a {class_name(type(value))} #{behaviour(value)}"


def _secret(value: Any, _: None) -> str:
    return "unset" if value is None else f"#{digest(fingerprint(value))}"


def tensor_traits(tensor: torch.Tensor, static: list[list[int | None]] | None) -> dict[str, Any]:
    """`static` has the sizes and strides that were traced, with None for the dynamic ones."""
    sizes, strides = list(tensor.shape), list(tensor.stride())
    if static is not None and len(sizes) == len(static[0]):
        sizes = [None if fixed is None else size for size, fixed in zip(sizes, static[0], strict=True)]
        strides = [None if fixed is None else stride for stride, fixed in zip(strides, static[1], strict=True)]
    return {
        "type": _tensor_type(tensor),
        "dtype": str(tensor.dtype),
        "device": str(tensor.device),
        "requires_grad": tensor.requires_grad,
        "placements": distributed.layout(tensor),
        "size": sizes,
        "stride": strides,
        "dispatch keys": torch._C._dispatch_keys(tensor).raw_repr(),
    }


def _tensor_type(tensor: torch.Tensor) -> str:
    cls = type(tensor)
    name = cls.__name__ if cls in (torch.Tensor, torch.nn.Parameter) else describe_class(cls)
    hiding = [own for own in vars(tensor) if hasattr(torch.Tensor, own)]
    return f"{name} with its own {', '.join(sorted(hiding))}" if hiding else name


def dim_marks(tensor: torch.Tensor) -> dict[str, list[int]]:
    marks = {mark: getattr(tensor, f"_dynamo_{mark}_indices", None) for mark in _DIM_MARKS}
    return {mark: sorted(dims) for mark, dims in marks.items() if dims}


def _marks_within(tensor: torch.Tensor, traced: dict[str, list[int]]) -> bool:
    return all(set(dims) <= set(traced.get(mark, ())) for mark, dims in dim_marks(tensor).items())


@contextlib.contextmanager
def one_check() -> Iterator[None]:
    """Within one check, what many classes inherit from one base is read once."""
    token = _inherited.set({})
    try:
        yield
    finally:
        _inherited.reset(token)


_inherited: contextvars.ContextVar[dict[tuple[int, str], str]] = contextvars.ContextVar("inherited")


def _method(cls: type, name: str) -> str:
    """Every definition along the MRO, since `super()` reaches them and a new override hides them."""
    known = _inherited.get({})
    slots = {(id(base), name): base for base in cls.__mro__ if name in vars(base)}
    for slot in slots.keys() - known.keys():
        known[slot] = digest(class_name(slots[slot]), _code_of(vars(slots[slot])[name]))
    return f"code #{digest([known[slot] for slot in slots])}"


def _protocol(cls: type, _: None) -> dict[str, str]:
    """Any other special method counts by being there: if it was called, it was traced."""
    own = [vars(base) for base in cls.__mro__ if not is_library(home(base))]
    special = [name for space in own for name in space if name.startswith("__") and callable(space[name])]
    defined = {name for base in cls.__mro__ for name in _PROTOCOL & vars(base).keys()}
    return {
        name: _method(cls, name) if name in defined else "defined"
        for name in sorted({*defined, *special} - _NOT_PROTOCOL)
    }


def _attributes(value: Any, names: set[str]) -> list[str]:
    if isinstance(value, type):
        return sorted({name for base in value.__mro__ for name in names & vars(base).keys()})
    if isinstance(value, types.ModuleType):
        if type(value) is not types.ModuleType or "__getattr__" in vars(value):
            return []  # a lazy module has whatever has been asked of it so far
        # A package gains a submodule whenever anyone imports it.
        return sorted(
            name for name in names & vars(value).keys() if not isinstance(vars(value)[name], types.ModuleType)
        )
    cls = type(value)
    found = names & vars(value).keys() if cls.__dictoffset__ else set()
    for space in (vars(base) for base in cls.__mro__ if vars(base).get("__slots__")):
        slots = (name for name in names & space.keys() if isinstance(space[name], types.MemberDescriptorType))
        found.update(name for name in slots if hasattr(value, name))
    return sorted(found)


def _namespace(value: Any, _: None) -> list[str]:
    """All of an object's attributes, but for those that Python and Dynamo give it."""
    owners = [base for base in value.__mro__ if not is_library(home(base))] if isinstance(value, type) else [value]
    names = (name for owner in owners for name in vars(owner))
    return _attributes(value, {name for name in names if isinstance(name, str) and not name.startswith("__")})


def _definitions(cls: type, names: set[str]) -> dict[str, str]:
    """A method or a property of the class wins over a submodule, and over what an assignment would store.

    One that is looked at but never run, as in `self.hook is None`, leaves no other premise.
    """
    own = [base for base in reversed(cls.__mro__) if not is_library(home(base))]
    found = {name: base for base in own for name in names & vars(base).keys()}
    return {name: f"{_sort_of(vars(found[name])[name])} of {found[name].__name__}" for name in sorted(found)}


def _sort_of(attribute: object) -> str:
    if isinstance(attribute, property):
        return "a property" if attribute.fset else "a read-only property"
    return "a method" if isinstance(attribute, types.FunctionType | staticmethod | classmethod) else "a value"


def _code_of(attribute: object) -> list[object]:
    functions = [
        (describe_function(f), [outline(d) for d in (*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values())])
        for f in functions_in(attribute)
    ]
    return [*functions] or [outline(attribute)]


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


def _library_call(function: types.FunctionType, arguments: list[Any]) -> str:
    if not is_library(home(function)):
        raise Unportable("it is no longer torch's own")
    return describe(function(*arguments))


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
    "fact": Kind(lambda v, a: describe(v), "value"),
    "attributes": Kind(_attributes, "structure"),
    "namespace": Kind(_namespace, "structure"),
    "offers": Kind(hasattr, "structure"),
    "definitions": Kind(_definitions, "structure"),
    "method": Kind(_method, "code"),
    "protocol": Kind(_protocol, "code"),
    "code": Kind(lambda v, a: f"code #{digest(_code_of(v))}", "code"),
    "behaviour": Kind(lambda v, a: f"code #{behaviour(v)}", "code"),
    "operator": Kind(lambda v, a: f"code #{operator_behaviour(a)}", "code"),
    "patches": Kind(lambda v, a: patches(a), "code"),
    "result": Kind(_library_call, "value"),
    "device": Kind(lambda v, a: machine.device(a), "machine"),
    "storage": Kind(shared_storage, "aliasing"),
    "tensorless": Kind(lambda v, a: not has_tensors(v), "value"),
}
