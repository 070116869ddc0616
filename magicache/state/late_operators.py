"""Operators that torch defines only when a compile imports their module, which a process that hits has not done."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._library import custom_ops, simple_registry

_CALLED = re.compile(r"\btorch\.ops\.(\w+)\.(\w+)")
_COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)


def called_in(code: str) -> list[Any]:
    """Return the operators that Python code names, such as one of Inductor's wrappers."""
    names = sorted(set(_CALLED.findall(_COMMENT.sub("", code))))
    found = (getattr(getattr(torch.ops, namespace), name, None) for namespace, name in names)
    return [op for op in found if isinstance(op, torch._ops.OpOverloadPacket)]


def defining_modules(ops: list[Any]) -> list[str]:
    """Return the modules of torch that define these operators in Python."""
    modules = {getattr(function, "__module__", None) or "" for op in ops for function in _functions_of(op)}
    return sorted(module for module in modules if module.startswith("torch."))


def _functions_of(op: Any) -> Iterator[object]:
    """Yield the function under `custom_op`, or else the operator's fake."""
    name = op._qualified_op_name
    if definition := custom_ops.OPDEFS.get(name):
        yield definition._init_fn
    elif (entry := simple_registry.singleton._data.get(name)) and entry.fake_impl.kernel:
        fake = entry.fake_impl.kernel.func
        is_wrapped = inspect.isfunction(fake) and fake.__module__ == "torch.library"  # as `register_fake` wraps it
        yield inspect.getclosurevars(fake).nonlocals.get("func") if is_wrapped else fake
