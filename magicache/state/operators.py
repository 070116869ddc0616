"""Find torch's operators by name, and read what a program has registered for them."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch._library import custom_ops, simple_registry
from torch._subclasses import fake_impls

from magicache.cpython.wrappers import cell_values
from magicache.state import dispatcher, tables
from magicache.state.compiler_marks import has_side_effect
from magicache.torch_compat.private import TORCH_FOLDER

OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, custom_ops.CustomOpDef)
_TORCH_NAMESPACES = frozenset(
    """aten prim prims higher_order inductor inductor_prims mkl mkldnn onednn quantized _quantized quantized_decomposed
    c10d c10d_functional _c10d_functional _c10d_functional_autograd _dtensor device_mesh fsdp symm_mem profiler
    streams debugprims rngprims export ao sparse _native flex_lib bucketing""".split()
)
# Modules that define operators in Python, in the order of what they cost to import.
_OPERATOR_MODULES = (
    "torch.distributed._functional_collectives",
    "torch.distributed.tensor",
    "torch._inductor.inductor_prims",
    "torch._inductor.lowering",
    "torch.distributed.fsdp",
)
OF_THE_COMPILER = ("prims.inductor_", "streams.")  # importing Inductor or Dynamo defines these
_DEFINED_BY_CALL = ("debugprims::", "device_mesh::")  # of `torch.library.define`, which does not record its caller
_KEYS_OF_CUSTOM_OP = ("Autograd", "Meta", "ADInplaceOrView")  # `custom_op` fills these from its own fields


def name_of(op: Any) -> str:
    """Return an op's name as `namespace::name`, without the overload."""
    if isinstance(op, custom_ops.CustomOpDef):
        return op._qualname.partition(".")[0]
    return getattr(op, "overloadpacket", op)._qualified_op_name


def is_custom(op: object) -> bool:
    """Say whether another library or the program has defined an op, which they may also do in torch's namespaces."""
    name = name_of(op)
    return is_custom_namespace(name.partition("::")[0]) or _is_defined_elsewhere(name)


@functools.cache
def _is_defined_elsewhere(name: str) -> bool:
    for overload in (f"{name}.{each}".removesuffix(".default") for each in find(name).overloads()):
        opdef = custom_ops.OPDEFS.get(overload)
        if opdef and not getattr(opdef._init_fn, "__globals__", {}).get("__file__", "").startswith(TORCH_FOLDER):
            return True
        if not (name.startswith(_DEFINED_BY_CALL) or dispatcher.is_defined_by_torch(overload)):
            return True
    return False


def is_custom_namespace(name: str) -> bool:
    return name not in _TORCH_NAMESPACES


def load(name: str) -> Any:
    """Return `torch.ops.<name>`, after importing the part of torch that defines it if need be."""
    for module in (*_OPERATOR_MODULES, None):
        try:
            return attrgetter(name)(torch.ops)
        except AttributeError:
            if module is None:
                raise
            importlib.import_module(module)


def find(name: str) -> Any:
    """Return the op that is named `namespace::name`."""
    namespace, _, short = name.partition("::")
    return getattr(getattr(torch.ops, namespace), short)


def higher_order(module: str, name: str) -> Any:
    """Return a higher-order op by its name, after importing the module that defines it."""
    importlib.import_module(module)
    return torch._ops._higher_order_ops[name]


def is_collective(op: object) -> bool:
    namespace = getattr(op, "namespace", "")
    return ("c10d" in namespace or namespace == "_dtensor") and "group_name" in argument_names(op)


def group_position(op: object) -> int | None:
    """Return the position of the argument that names a process group, if the op has one."""
    if isinstance(op, torch._ops.OpOverloadPacket) and op.overloads() == ["default"]:
        op = op.default
    names = argument_names(op) if isinstance(op, torch._ops.OpOverload) else []
    return names.index("group_name") if "group_name" in names else None


def with_group_replaced(node: Any, replace: Callable[[object], object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of an FX node, with `replace` applied to the one that names a process group."""
    if (position := group_position(node.target)) is None:
        return node.args, dict(node.kwargs)
    args = tuple(replace(value) if index == position else value for index, value in enumerate(node.args))
    return args, {name: replace(value) if name == "group_name" else value for name, value in node.kwargs.items()}


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def definition(op: object, is_added: Callable[[object], bool]) -> list[object]:
    """Return the parts of an op that tracing runs: its schema, fake, backward and dispatch rules.

    Its kernels are left out. A graph calls them by name, so an edit takes effect with no recompile.
    `is_added` tells the program's lowerings from those that Inductor adds by itself, as it is imported or compiles.
    """
    name = name_of(op)
    parts: list[object] = [str(op) if isinstance(op, torch._ops.OpOverload) else name]
    if is_custom(op):
        parts += [*map(_overload_definition, _overloads(name)), list(filter(is_added, lowerings_of(name)))]
    return parts


def device_kernels(name: str) -> list[object]:
    """Return the device kernels of a custom op. The compiler runs these only where it works out a constant."""
    opdefs = (custom_ops.OPDEFS.get(op.name()) for op in _overloads(name))
    own = [(opdef._init_fn, opdef._backend_fns, opdef._disabled_kernel) for opdef in opdefs if opdef]
    return [own, *(dispatcher.registered(op, traced=False) for op in _overloads(name))]


def _overloads(name: str) -> list[Any]:
    return [getattr(find(name), overload) for overload in sorted(find(name).overloads())]


def _overload_definition(op: Any) -> list[object]:
    entry = simple_registry.singleton.find(op.name())
    parts: list[object] = [str(op._schema), sorted(map(str, op.tags))]
    parts.append(str(entry.effect.effect or has_side_effect(op)))  # a trace marks an op that has an effect
    parts.append([torch._decomp.decomposition_table.get(op), {str(k): v for k, v in op.py_kernels.items()}])
    parts.append(fake_impls.op_implementations_dict.get(op))
    parts += [list(op.python_key_table.items()), list(entry.torch_dispatch_rules._data.items())]
    if opdef := custom_ops.OPDEFS.get(op.name()):
        rules = {mode.__qualname__: rule for mode, rule in opdef._torch_dispatch_fns.items()}
        parts += [opdef._abstract_fn, opdef._backward_fn, opdef._setup_context_fn, opdef._vmap_fn, rules]
        fakes = [kernel.func for kernel in entry.fake_impl.kernels[1:]]  # registered over its own
        return [*parts, [*map(_fake_behind, fakes)], dispatcher.registered(op, traced=True, known=_KEYS_OF_CUSTOM_OP)]
    fake, backward = fake_of(op.name()), registered_backward(op)
    known = tuple(key for key, is_known in (("Meta", fake), ("Autograd", backward)) if is_known)
    return [*parts, fake, backward, dispatcher.registered(op, traced=True, known=known)]


def lowerings_of(name: str) -> list[object]:
    """Return what Inductor's tables have for the overloads of an op."""
    return [table[op] for op in _overloads(name) for table in tables.inductor_tables().values() if op in table]


def fake_of(name: str) -> object:
    """Return the fake kernel that is registered for an overload, or None."""
    entry = simple_registry.singleton._data.get(name)
    return _fake_behind(entry.fake_impl.kernel.func) if entry and entry.fake_impl.kernel else None


def _fake_behind(fake: Any) -> object:
    if getattr(fake, "__globals__", None) is vars(torch.library):  # a wrapper, which remembers whether it was called
        return [value for value in cell_values(fake.__closure__) if not isinstance(value, bool)]
    return fake


def registered_backward(op: Any) -> list[object]:
    """Return what `register_autograd` was given. Only the Function class that it generated still refers to it."""
    found: list[object] = []
    for cls in torch.autograd.Function.__subclasses__():
        if cls.__name__ == f"GeneratedBackwardFor_{op._namespace}_{op._opname}_{op._overloadname}":
            pending = [cls.backward]
            while pending:
                for value in _closure(pending.pop()):
                    if hasattr(value, "_backward_fn"):
                        found = [value._backward_fn, value._setup_context_fn]
                    elif getattr(value, "__name__", "") == "backward":
                        pending.append(value)
    return found


def _closure(function: Any) -> list[Any]:
    return list(inspect.getclosurevars(function).nonlocals.values())


def qualified(name: str) -> str:
    """Put `aten::` before a name without a namespace. A premise lists hundreds of overloads, so it leaves that out."""
    return name if "::" in name else f"aten::{name}"


def dispatched_operators() -> list[str]:
    """Return the overloads in torch's namespaces that any trace of this process has used, as in `add.Tensor`."""
    names = [op.name().removeprefix("aten::") for op in _made_overloads(None) if op._dispatch_cache]
    return sorted([*names, *(name for name, op in _higher_order_ops().items() if op._dispatch_cache)])


def _higher_order_ops() -> dict[str, Any]:
    return {f"higher_order::{name}": op for name, op in list(torch._ops._higher_order_ops.items())}


def _made_overloads(names: set[str] | None) -> list[Any]:
    """Return the overloads of these ops of torch's, or of all, whose objects exist.

    torch makes an op's object when it is first named, so one that is not there yet has nothing registered on it.
    """
    made = {space: vars(vars(torch.ops)[space]) for space in _TORCH_NAMESPACES & vars(torch.ops).keys()}
    if names is None:
        packets = [packet for space in sorted(made) for packet in list(made[space].values())]
    else:
        wanted = (name.split("::") for name in {name.partition(".")[0] for name in names})
        packets = [made.get(space, {}).get(name) for space, name in wanted]
    return [vars(p)[overload] for p in packets if type(p) is torch._ops.OpOverloadPacket for overload in p._dir]


def added_rules(names: list[str] | None, is_added: Callable[[object], bool]) -> dict[str, object]:
    """Return the Python code that the program has registered for these overloads of torch's own ops, or for any."""
    wanted = None if names is None else set(map(qualified, names))

    def is_wanted(name: str) -> bool:
        return not is_custom_namespace(name.partition("::")[0]) if wanted is None else name in wanted

    rules: list[tuple[Any, object, object]] = []
    ops = _made_overloads(wanted)
    for op in ops:
        if op.py_kernels or op.python_key_table:
            rules += [(op, key, rule) for key, rule in (op.py_kernels | op.python_key_table).items()]
    by_op = {"decomposition": torch._decomp.decomposition_table, "fake tensors": fake_impls.op_implementations_dict}
    for key, table in by_op.items():
        entries = list(table.items()) if wanted is None else [(op, table.get(op)) for op in ops]  # hashing is slow
        rules += [(op, key, rule) for op, rule in entries if isinstance(op, torch._ops.OpOverload)]
    for name in filter(is_wanted, list(simple_registry.singleton._data)):
        rule = [fake_of(name), list(simple_registry.singleton.find(name).torch_dispatch_rules._data.items())]
        rules += [(_overload(name), "fake tensors and subclasses", rule)] if is_added(rule) else []
    for name, key in dispatcher.python_overrides(is_wanted):
        if not is_custom(op := _overload(name)):
            backward = registered_backward(op) if key == "Autograd" else []
            rules.append((op, key, backward or dispatcher.python_kernel(op, key)))
    added = [(op, key, rule) for op, key, rule in rules if rule is not None and is_added(rule) and not is_custom(op)]
    for name, op in _higher_order_ops().items():
        if is_wanted(name) and not is_added(type(op)):
            own = op.py_kernels | op.python_key_table
            added += [(name, key, rule) for key, rule in own.items() if is_added(rule)]
    return {f"{op} for {getattr(key, '__name__', key)}": rule for op, key, rule in added}


def _overload(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(find(packet), overload or "default")
