"""Code that a program has patched into torch's namespaces and operators, where Dynamo does not look."""

import types
from typing import Any

import torch

from magicache.keys.behaviour import behaviour
from magicache.keys.names import home, is_library

NAMESPACES = {
    "torch": torch,
    "torch.nn.functional": torch.nn.functional,
    "torch._C._nn": torch._C._nn,
    "torch.fft": torch.fft,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.Tensor": torch.Tensor,
    "torch.nn.Parameter": torch.nn.Parameter,
}
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def patches(names: list[str]) -> dict[str, str]:
    """Fingerprint whatever stands under these names that is not torch's own function of that name."""
    found = {}
    for title, namespace in NAMESPACES.items():
        attributes, prefix = vars(namespace), f"{title.rpartition('.')[2]}_"  # as in linalg_norm
        for name in names:
            value = attributes.get(name)
            value = value.fget if isinstance(value, property) else value
            if not callable(value) or isinstance(value, type):
                continue
            if not is_library(home(value)) or home(value) == "functools":
                found[f"{title}.{name}"] = f"patched #{behaviour(value)}"
            elif isinstance(value, (*_NATIVE, types.FunctionType)) and value.__name__.removeprefix(prefix) != name:
                found[f"{title}.{name}"] = value.__name__
    return found


def python_kernels(names: list[str] | None = None) -> dict[str, str]:
    """Fingerprint what the program registered with `py_impl` for these ops of aten, or for any. Tracing runs that.

    Looking at all of them would take a tenth of a hit's time, so a premise names those of `dispatched_operators`.
    """
    return {
        f"{op} for {getattr(key, '__name__', key)}": f"#{behaviour(kernel, pure=False)}"
        for op in _overloads(names)
        for key, kernel in (op.py_kernels | op.python_key_table).items()
        if not is_library(home(getattr(kernel, "func", kernel)))
    }


def dispatched_operators() -> list[str]:
    """The ops of aten for which any trace of this process has looked for a Python kernel."""
    return sorted({op.overloadpacket.__name__ for op in _overloads(None) if op._dispatch_cache})


def _overloads(names: list[str] | None) -> list[Any]:
    """torch makes an op's object when it is first named, so one that is not there yet has no such kernel."""
    made = vars(torch.ops.aten)
    packets = [made.get(name) for name in (made if names is None else names)]
    return [vars(p)[overload] for p in packets if type(p) is torch._ops.OpOverloadPacket for overload in p._dir]
