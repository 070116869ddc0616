"""Read the operators that a program has defined in Python, and define them again in another process.

That takes two steps there. A schema needs no code, so it comes before anything that names the op is unpickled. The
kernels and rules are functions, which may name the op themselves, so they come afterwards.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import field
from operator import attrgetter
from typing import Any

import torch
from torch._library import custom_ops, simple_registry

from magicache.errors import Unportable
from magicache.record import Record
from magicache.state import dispatcher, operators

_FIELDS_OF_CUSTOM_OP = ("_init_fn", "_abstract_fn", "_backward_fn", "_setup_context_fn", "_disabled_kernel")
_libraries: list[torch.library.Library] = []  # what a library has registered lasts only as long as it does


class Schema(Record):
    """What defines one overload."""

    name: str  # as in `namespace::name.overload`
    arguments: str = ""  # as in `(Tensor x) -> Tensor`
    tags: list[str] = field(default_factory=list)
    is_custom_op: bool = False  # `torch.library.custom_op` made it

    def define(self) -> None:
        """Define the overload, unless importing its package has done that."""
        if torch._C._dispatch_has_kernel(self.name):
            return
        namespace, _, name = self.name.partition("::")
        tags = [getattr(torch.Tag, tag) for tag in self.tags]
        if self.is_custom_op:
            tags.remove(torch.Tag.pt2_compliant_tag)  # which the next call adds
            _libraries.append(custom_ops.CustomOpDef(namespace, name, self.arguments, _no_kernel, tags))
        else:
            _library(namespace).define(name + self.arguments, tags=tags)


class OperatorCopy(Record):
    """One overload, with all that Python code has registered for it."""

    schema: Schema
    kernels: dict[str, tuple[Any, bool]]  # by dispatch key, and whether each takes the set of keys
    python_kernels: dict[str, Any] = field(default_factory=dict)  # by dispatch key
    fields: dict[str, Any] = field(default_factory=dict)  # of its `CustomOpDef`
    device_kernels: dict[str | None, Any] = field(default_factory=dict)  # of its `CustomOpDef`, by device type
    fake: Any = None
    backward: list[Any] = field(default_factory=list)  # with its `setup_context`
    vmap: Any = None
    dispatch_rules: dict[type, Any] = field(default_factory=dict)
    effect: Any = None

    def register(self) -> None:
        """Register those of the kernels and rules that this process lacks."""
        name = self.schema.name
        op, library = _overload(name), _library(name.partition("::")[0])
        entry = simple_registry.singleton.find(name)
        if definition := custom_ops.OPDEFS.get(name):
            vars(definition).update(self.fields)
            for device_type, kernel in self.device_kernels.items():
                definition.register_kernel(device_type, kernel)
        if self.fake and not entry.fake_impl.kernel:
            entry.fake_impl.register(self.fake, "the copy of a program", lib=library)
        if self.backward and not dispatcher.is_python(name, "Autograd"):
            torch.library.register_autograd(name, self.backward[0], setup_context=self.backward[1], lib=library)
        if self.vmap:
            torch.library.register_vmap(name, self.vmap, lib=library)
        if self.effect and not entry.effect.effect:
            library._register_effectful_op(name, self.effect)
        for cls, rule in self.dispatch_rules.items():
            if not entry.torch_dispatch_rules.find(cls):
                torch.library.register_torch_dispatch(name, cls, rule, lib=library)
        for key, kernel in self.python_kernels.items():
            op.py_kernels.setdefault(torch._C._parse_dispatch_key(key), kernel)
        for key, (kernel, takes_keys) in self.kernels.items():
            if not dispatcher.is_python(name, key):
                library.impl(op, kernel, key, with_keyset=takes_keys)


def of_the_program(has_programs_code: Callable[[object], bool]) -> list[OperatorCopy]:
    """Return the operators for which the program or one of its packages has registered Python code."""
    defined = {*torch.library._defs, *simple_registry.singleton._data}
    names = {name for name in defined if operators.is_custom_namespace(name.partition("::")[0])}
    found = []
    for name in sorted(filter(torch._C._dispatch_has_kernel, names)):
        with contextlib.suppress(Unportable):  # no graph with this op can be stored
            copy = _copy_of(name)
            kernels = [kernel for kernel, _ in copy.kernels.values()]
            if has_programs_code([*copy.fields.values(), *kernels, copy.fake, *copy.backward]):
                found.append(copy)
    for name, key in dispatcher.python_overrides(lambda name: name.startswith("aten::")):
        with contextlib.suppress(Unportable):
            kernels_by_key = {key: _kernel(dispatcher.python_kernel(_overload(name), key))}
            found.append(OperatorCopy(Schema(name), kernels_by_key))
    return found


def defining_packages() -> set[str]:
    """Return the imported packages after which a namespace of ops is named. Importing one defines its C++ ops."""
    namespaces = {name.lstrip("_") for name in [*torch.ops] if operators.is_custom_namespace(name)}
    return namespaces & sys.modules.keys()


def reduce_to_name(op: Any) -> tuple[Any, ...]:
    """Return the recipe by which pickle finds an overload, a packet or the result of `custom_op` again."""
    if isinstance(op, custom_ops.CustomOpDef):
        return _custom_op, (op._qualname,)
    if isinstance(op, torch._ops.OpOverload):
        return _overload, (op.name(),)
    return operators.load, (operators.name_of(op).replace("::", "."),)


def _copy_of(name: str) -> OperatorCopy:
    op, entry = _overload(name), simple_registry.singleton.find(name)
    definition = custom_ops.OPDEFS.get(name)
    text = str(op._schema)
    schema = Schema(name, text[text.index("(") :], [tag.name for tag in op.tags], definition is not None)
    common = {"python_kernels": _python_kernels(op), "effect": entry.effect.effect}
    if definition:
        fields = {each: getattr(definition, each) for each in _FIELDS_OF_CUSTOM_OP}
        by_device = {device: _kernel_behind(wrapper) for device, wrapper in definition._backend_fns.items()}
        autocasts = {key: kernel for key, kernel in _kernels(op, []).items() if key.startswith("Autocast")}
        rules = {"vmap": definition._vmap_fn, "dispatch_rules": dict(definition._torch_dispatch_fns)}
        return OperatorCopy(schema, autocasts, fields=fields, device_kernels=by_device, **rules, **common)
    fake = entry.fake_impl.kernel.func if entry.fake_impl.kernel else None
    backward = operators.registered_backward(op)
    known = [key for key, is_known in (("Meta", fake), ("Autograd", backward)) if is_known]
    rules = {"dispatch_rules": dict(entry.torch_dispatch_rules._data)}
    return OperatorCopy(schema, _kernels(op, known), fake=fake, backward=backward, **rules, **common)


def _kernels(op: Any, known: list[str]) -> dict[str, tuple[Any, bool]]:
    """Return an overload's Python kernels but those for the `known` keys. See Note [Reading a kernel back]."""
    found: dict[str, Any] = dispatcher.registered(op, True, tuple(known)) | dispatcher.registered(op, False)
    return {key: _kernel(kernel) for key, kernel in found.items()}


def _kernel(read_back: Any) -> tuple[Any, bool]:
    """Return the function of a kernel that was read back, and whether it takes the set of dispatch keys."""
    if isinstance(read_back, str):
        return torch.library.fallthrough_kernel, False
    function, bound = read_back
    return function, any(isinstance(value, torch.DispatchKeySet) for value in bound)


def _python_kernels(op: Any) -> dict[str, Any]:
    return {key.name: kernel for key, kernel in op.py_kernels.items()}


def _kernel_behind(wrapper: Any) -> Any:
    """Return the function that `register_kernel` was given."""
    return inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]


def _overload(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return attrgetter(overload or "default")(operators.load(packet.replace("::", ".")))


def _custom_op(name: str) -> Any:
    return custom_ops.OPDEFS[name]


def _library(namespace: str) -> torch.library.Library:
    _libraries.append(library := torch.library.Library(namespace, "FRAGMENT"))
    return library


def _no_kernel() -> None:
    """Stand in for the function of a custom op until the real one is registered."""
