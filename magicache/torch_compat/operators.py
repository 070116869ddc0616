"""Find torch's operators by name, and read what a program has registered for them."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch._library import custom_ops, simple_registry

from magicache.errors import Unportable
from magicache.torch_compat import settings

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
_KEYS_ABOVE_THE_GRAPH = ("Autograd", "Autocast", "CompositeImplicit", "Functionalize")
_KEYS_THAT_TRACING_RUNS = (*_KEYS_ABOVE_THE_GRAPH, "Meta", "FuncTorch")


def name_of(op: Any) -> str:
    """`namespace::name`, without the overload."""
    if isinstance(op, custom_ops.CustomOpDef):
        return op._qualname.partition(".")[0]
    return getattr(op, "overloadpacket", op)._qualified_op_name


def is_custom(op: Any) -> bool:
    return name_of(op).partition("::")[0] not in _TORCH_NAMESPACES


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


def is_collective(op: Any) -> bool:
    namespace = getattr(op, "namespace", "")
    return ("c10d" in namespace or namespace == "_dtensor") and "group_name" in argument_names(op)


def group_position(op: Any) -> int | None:
    """Of the argument that names a process group, if the op has one."""
    names = argument_names(op) if isinstance(op, torch._ops.OpOverload) else []
    return names.index("group_name") if "group_name" in names else None


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def named_in(names: set[str]) -> Iterator[str]:
    """The custom ops that code with these names could spell as `torch.ops.namespace.name`."""
    candidates = sorted(name for name in names if name.isidentifier())
    for namespace in candidates:
        if namespace not in _TORCH_NAMESPACES:
            spelt = (f"{namespace}::{name}" for name in candidates)
            yield from (name for name in spelt if torch._C._jit_get_schemas_for_operator(name))


def refuse_overrides() -> None:
    """Tracing runs such a kernel in place of the op, under any other op too, and its code cannot be read back."""
    for entry in [entry for entry in list(torch.library._impls) if not entry.endswith("/Meta")]:
        namespace, name, key = entry.split("/")
        if namespace == "aten" and (not key or key.startswith(_KEYS_ABOVE_THE_GRAPH)):
            raise Unportable(f"aten::{name} is overridden by a Python kernel for {key or 'every dispatch key'}")


def definition(op: Any) -> list[object]:
    """The parts of an op that tracing runs: its schema, fake, backward and dispatch rules.

    Its kernels are left out. A graph calls them by name, so an edit takes effect with no recompile.
    """
    name = name_of(op)
    parts: list[object] = [str(op) if isinstance(op, torch._ops.OpOverload) else name]
    if is_custom(op):
        packet = find(name)
        for overload in sorted(packet.overloads()):
            parts += _overload_definition(getattr(packet, overload))
        # All that can be seen of an op written in C++ is the release of the package that has its name.
        parts.append(str(getattr(sys.modules.get(name.partition("::")[0]), "__version__", "")))
    return parts


def _overload_definition(op: Any) -> list[object]:
    name = op.name()
    entry = simple_registry.singleton.find(name)
    fake = entry.fake_impl.kernel.func if entry.fake_impl.kernel else None
    parts: list[object] = [str(op._schema), sorted(map(str, op.tags))]
    parts.append(str(getattr(getattr(entry, "effect", None), "effect", None)))
    parts.append([torch._decomp.decomposition_table.get(op), {str(k): v for k, v in op.py_kernels.items()}])
    added = (table.get(op) for _, table in settings.inductor_tables())
    parts.append([code for code in added if not getattr(code, "__module__", "torch.").startswith("torch.")])
    if opdef := custom_ops.OPDEFS.get(name):
        autocast = {name: value for name, value in vars(opdef).items() if name.startswith("_autocast")}
        rules = {mode.__qualname__: rule for mode, rule in opdef._torch_dispatch_fns.items()}
        functions = [opdef._abstract_fn, opdef._backward_fn, opdef._setup_context_fn, opdef._vmap_fn]
        return [*parts, *functions, autocast, rules]
    backward = _registered_backward(op)
    understood = {"Autograd"} if backward else set()
    understood |= {"Meta"} if fake else set()
    # The version of a package stands for the kernels of the ops that bear its name.
    for key in () if is_released(op.namespace) else _python_kernel_keys(name):
        if (not key or key.startswith(_KEYS_THAT_TRACING_RUNS)) and key not in understood:
            raise Unportable(
                f"{name} has a Python kernel for {key or 'every dispatch key'} that cannot be read back; "
                "define the op with torch.library.custom_op, register_fake and register_autograd"
            )
    if getattr(fake, "__globals__", None) is vars(torch.library):  # a wrapper, which remembers whether it was called
        fake = [value for value in _closure(fake) if not isinstance(value, bool)]
    return [*parts, fake, backward, list(entry.torch_dispatch_rules._data.values())]


def is_released(module: str) -> bool:
    """Whether a module belongs to an installed package that has a version. A lazy one has it only when asked."""
    package = sys.modules.get(module.partition(".")[0], sys)
    folder = os.path.basename(os.path.dirname(os.path.dirname(vars(package).get("__file__") or "")))
    return folder in ("site-packages", "dist-packages") and hasattr(package, "__version__")


def _python_kernel_keys(name: str) -> list[str]:
    prefix = name.replace("::", "/") + "/"
    return sorted(entry.removeprefix(prefix) for entry in torch.library._impls if entry.startswith(prefix))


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
    """The ops of aten for which any trace of this process has looked for a Python kernel."""
    return sorted({op.overloadpacket.__name__ for op in aten_overloads(None) if op._dispatch_cache})


def aten_overloads(names: list[str] | None) -> list[Any]:
    """torch makes an op's object when it is first named, so one that is not there yet has no such kernel."""
    made = vars(torch.ops.aten)
    packets = [made.get(name) for name in (made if names is None else names)]
    return [vars(p)[overload] for p in packets if type(p) is torch._ops.OpOverloadPacket for overload in p._dir]
