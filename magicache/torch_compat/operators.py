"""Find torch's operators by name, and read what a program has registered for them."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch._library import custom_ops, simple_registry

from magicache.torch_compat import kernels, settings

OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, custom_ops.CustomOpDef)
_TORCH_NAMESPACES = frozenset(
    """aten prim prims higher_order inductor inductor_prims mkl mkldnn onednn quantized _quantized quantized_decomposed
    c10d c10d_functional _c10d_functional _c10d_functional_autograd _dtensor device_mesh fsdp symm_mem profiler
    streams debugprims rngprims export ao sparse _native flex_lib""".split()  # noqa: SIM905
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
_KEYS_OF_CUSTOM_OP = ("Autograd", "Meta", "ADInplaceOrView")  # `custom_op` fills these from its own fields


def name_of(op: Any) -> str:
    """`namespace::name`, without the overload."""
    if isinstance(op, custom_ops.CustomOpDef):
        return op._qualname.partition(".")[0]
    return getattr(op, "overloadpacket", op)._qualified_op_name


def is_custom(op: object) -> bool:
    return is_custom_namespace(name_of(op).partition("::")[0])


def is_custom_namespace(name: str) -> bool:
    return name not in _TORCH_NAMESPACES


def load(name: str) -> Any:
    """`torch.ops.<name>`, after importing the part of torch that defines it if need be."""
    for module in (*_OPERATOR_MODULES, None):
        try:
            return attrgetter(name)(torch.ops)
        except AttributeError:
            if module is None:
                raise
            importlib.import_module(module)


def find(name: str) -> Any:
    namespace, _, short = name.partition("::")
    return getattr(getattr(torch.ops, namespace), short)


def higher_order(module: str, name: str) -> Any:
    importlib.import_module(module)
    return torch._ops._higher_order_ops[name]


def is_collective(op: object) -> bool:
    namespace = getattr(op, "namespace", "")
    return ("c10d" in namespace or namespace == "_dtensor") and "group_name" in argument_names(op)


def group_position(op: object) -> int | None:
    """Of the argument that names a process group, if the op has one."""
    names = argument_names(op) if isinstance(op, torch._ops.OpOverload) else []
    return names.index("group_name") if "group_name" in names else None


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def definition(op: object) -> list[object]:
    """The parts of an op that tracing runs: its schema, fake, backward and dispatch rules.

    Its kernels are left out. A graph calls them by name, so an edit takes effect with no recompile.
    """
    name = name_of(op)
    parts: list[object] = [str(op) if isinstance(op, torch._ops.OpOverload) else name]
    return parts + [_overload_definition(overload) for overload in (_overloads(name) if is_custom(op) else ())]


def device_kernels(name: str) -> list[object]:
    """Of a custom op. The compiler runs these only where it works out a constant."""
    opdefs = (custom_ops.OPDEFS.get(op.name()) for op in _overloads(name))
    own = [(opdef._init_fn, opdef._backend_fns, opdef._disabled_kernel) for opdef in opdefs if opdef]
    return [own, *(kernels.registered(op, traced=False) for op in _overloads(name))]


def _overloads(name: str) -> list[Any]:
    return [getattr(find(name), overload) for overload in sorted(find(name).overloads())]


def _overload_definition(op: Any) -> list[object]:
    entry = simple_registry.singleton.find(op.name())
    parts: list[object] = [str(op._schema), sorted(map(str, op.tags))]
    parts.append(str(getattr(getattr(entry, "effect", None), "effect", None)))
    parts.append([torch._decomp.decomposition_table.get(op), {str(k): v for k, v in op.py_kernels.items()}])
    parts += [list(op.python_key_table.items()), _lowerings_of(op), list(entry.torch_dispatch_rules._data.items())]
    if opdef := custom_ops.OPDEFS.get(op.name()):
        rules = {mode.__qualname__: rule for mode, rule in opdef._torch_dispatch_fns.items()}
        parts += [opdef._abstract_fn, opdef._backward_fn, opdef._setup_context_fn, opdef._vmap_fn, rules]
        fakes = [kernel.func for kernel in entry.fake_impl.kernels[1:]]  # registered over its own
        return [*parts, [*map(_fake_behind, fakes)], kernels.registered(op, traced=True, known=_KEYS_OF_CUSTOM_OP)]
    fake, backward = fake_of(op.name()), _registered_backward(op)
    known = tuple(key for key, is_known in (("Meta", fake), ("Autograd", backward)) if is_known)
    return [*parts, fake, backward, kernels.registered(op, traced=True, known=known)]


def has_lowerings(name: str) -> bool:
    return any(map(_lowerings_of, _overloads(name)))


def _is_bound_only_to(code: object, op: object) -> bool:
    return type(code) is functools.partial and not code.args and code.keywords == {"kernel": op}


def _lowerings_of(op: object) -> list[object]:
    """What the program has told Inductor to do with an op."""
    added: Iterator[Any] = (table.get(op) for _, table in settings.inductor_tables())
    # Importing Inductor adds a partial for each composite op that exists by then, which only calls the op's kernel.
    unwrapped = (code.func if _is_bound_only_to(code, op) else code for code in added)
    return [code for code in unwrapped if not getattr(code, "__module__", "torch.").startswith("torch.")]


def fake_of(name: str) -> object:
    entry = simple_registry.singleton._data.get(name)
    return _fake_behind(entry.fake_impl.kernel.func) if entry and entry.fake_impl.kernel else None


def _fake_behind(fake: object) -> object:
    if getattr(fake, "__globals__", None) is vars(torch.library):  # a wrapper, which remembers whether it was called
        return [value for value in _closure(fake) if not isinstance(value, bool)]
    return fake


def _registered_backward(op: Any) -> list[object]:
    """What `register_autograd` was given. Only the Function class that it generated still refers to it."""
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


def dispatched_operators() -> list[str]:
    """The overloads of aten that any trace of this process has gone through, as in `add.Tensor`."""
    return sorted(op.name().removeprefix("aten::") for op in aten_overloads(None) if op._dispatch_cache)


def aten_overloads(names: list[str] | None) -> list[Any]:
    """torch makes an op's object when it is first named, so one that is not there yet has nothing registered on it."""
    made = vars(torch.ops.aten)
    packets = [made.get(name) for name in (made if names is None else {name.partition(".")[0] for name in names})]
    return [vars(p)[overload] for p in packets if type(p) is torch._ops.OpOverloadPacket for overload in p._dir]


def added_to_aten(names: list[str] | None) -> Iterator[tuple[object, object, object]]:
    """Each op among these overloads, or any, with a key and the Python code for it. Some of that is torch's own."""
    for op in aten_overloads(names):
        yield from ((op, key, rule) for key, rule in (op.py_kernels | op.python_key_table).items())
        if op in torch._decomp.decomposition_table:
            yield op, "decomposition", torch._decomp.decomposition_table[op]
    for name in [name for name in simple_registry.singleton._data if name.startswith("aten::")]:
        rules = simple_registry.singleton.find(name).torch_dispatch_rules._data
        if (names is None or name.removeprefix("aten::") in names) and (fake_of(name) or rules):
            yield name, "fake tensors and subclasses", [fake_of(name), list(rules.items())]
    for name, key in kernels.python_keys_of_aten():
        if names is None or name in names:
            op = load(f"aten.{name}" if "." in name else f"aten.{name}.default")
            kernel = kernels.python_kernel(op, key)
            # The first vmap of a process registers some decompositions as batching rules.
            is_vmaps = key == "FuncTorchBatched" and kernel[0] is torch._decomp.decomposition_table.get(op)
            if not (is_vmaps or getattr(kernel[0], "__module__", "").startswith("torch._native")):
                yield op, key, kernel
