"""Code that a program has patched into torch's namespaces and operators, where Dynamo does not look."""

from __future__ import annotations

import types
from operator import attrgetter

import torch

from magicache.keys.behaviour import behaviour
from magicache.keys.names import home, is_library
from magicache.torch_compat import operators, private

_PATCHABLE = ("nn.functional", "fft", "linalg", "special", "Tensor", "nn.Parameter")
NAMESPACES = {"torch": torch, **private.NATIVE_NAMESPACES} | {f"torch.{n}": attrgetter(n)(torch) for n in _PATCHABLE}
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

    Looking at all of them would take a tenth of a hit's time, so a premise names only the ops that were traced.
    """
    return {
        f"{op} for {getattr(key, '__name__', key)}": f"#{behaviour(kernel, pure=False)}"
        for op in operators.aten_overloads(names)
        for key, kernel in (op.py_kernels | op.python_key_table).items()
        if not is_library(home(getattr(kernel, "func", kernel)))
    }
