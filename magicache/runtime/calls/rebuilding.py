"""Make a call's arguments again from the JSON that `describing.py` wrote. Each tensor holds zeros."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from magicache.cpython.names import home, is_immutable, resolve
from magicache.errors import MagicacheError
from magicache.runtime.calls.describing import CONTAINERS
from magicache.runtime.calls.signature import CallSignature, Modes, placeholder
from magicache.runtime.weightless import Layout, Placeholders


class CannotRebuild(MagicacheError):
    """A recorded call cannot be made in this process."""


class Rebuilt:
    """The arguments of one recorded call."""

    def __init__(self, described: dict[str, Any], modules: Mapping[str, torch.nn.Module], stand_in: int = 0) -> None:
        """`modules` are by the name of their class. Each number `stand_in` puts other values for the unknown ones."""
        self._modules, self._stand_in = modules, stand_in
        self._made: list[Any] = []  # in the order in which `same` counts them
        self._placeholders, self._shared_bytes = Placeholders(), _shared_bytes(described)
        self._storages: set[int] = set()
        self.tensors: list[torch.Tensor] = []  # in the order of `parts(described, "tensor")`
        args = tuple(map(self._value, described["args"]))
        self.signature = CallSignature(args, dict(self._pairs(described["kwargs"])), Modes(**described["modes"]))

    def _value(self, described: Any) -> Any:
        if not isinstance(described, dict):
            return described
        kind, content = next(iter(described.items()))
        match kind:
            case "tensor":
                return self._tensor(described)
            case "module":
                return self._modules[content]
            case "same":
                return self._made[content]
            case "named":
                return resolve(*content)
            case "device":
                return torch.device(content)
            case "shape":
                return torch.Size(content)
            case "slice":
                return slice(*map(self._value, content))
            case "member":
                return _class_named(*described["class"])[content]
            case "array":
                return importlib.import_module("numpy").zeros(described["size"], content)
            case "unknown":
                return {"text": ("", "?"), "numbers": (0, 1)}.get(content, (None, object()))[self._stand_in]
        return self._compound(kind, described)

    def _tensor(self, described: dict[str, Any]) -> torch.Tensor:
        dtype, device = getattr(torch, described["tensor"]), torch.device(described["device"])
        number = described.get("storage", -1 - len(self._made))
        size = self._shared_bytes.get(number) or _bytes_needed(described)
        if number not in self._storages:  # a call may write to it, so it does not lie over the buffer of all others
            self._storages.add(number)
            self._placeholders.supply(number, torch.zeros(size, dtype=torch.uint8, device=device).untyped_storage())
        geometry = (described.get("offset", 0), described["size"], described["stride"])
        flags = {flag: flag in described for flag in ("is_parameter", "is_inference", "requires_grad")}
        layout = Layout(number, size, dtype, device, geometry, **flags, is_leaf=described.get("is_leaf", True))
        cls = torch.nn.Parameter if layout.is_parameter else torch.Tensor
        cls = _class_named(*described["class"]) if "class" in described else cls
        tensor = placeholder(self._placeholders, layout, cls)
        self._made.append(tensor)
        self.tensors.append(tensor)
        vars(tensor).update(self._pairs(described.get("fields", ())))
        return tensor

    def _compound(self, kind: str, described: dict[str, Any]) -> Any:
        base = CONTAINERS.get(kind, object)
        cls = _class_named(*described["class"]) if "class" in described else base
        if base in (tuple, frozenset):
            made = base.__new__(cls, map(self._value, described[kind]))
        else:
            # The first built-in class among its bases makes it, so that none of the program's code runs.
            builtin: Any = next(filter(is_immutable, cls.__mro__))
            self._made.append(made := builtin.__new__(cls))
            if base is dict:
                for key, value in self._pairs(described[kind]):
                    builtin.__setitem__(made, key, value)
            elif base is not object:
                base.__init__(made, map(self._value, described[kind]))
        for name, value in self._pairs(described.get("fields", ())):
            object.__setattr__(made, name, value)
        return made

    def _pairs(self, pairs: list[list[Any]]) -> Iterator[tuple[Any, Any]]:
        for key, value in pairs:
            if isinstance(key, dict) and "unknown" in key:
                raise CannotRebuild("a key in its arguments is not recorded, as no source file spells it out")
            yield self._value(key), self._value(value)


def parts(described: Any, kind: str) -> Iterator[dict[str, Any]]:
    """Yield the descriptions of one kind, such as "tensor", that a signature holds."""
    if isinstance(described, dict) and next(iter(described), None) == kind:
        yield described
    if isinstance(described, dict | list):
        for part in described.values() if isinstance(described, dict) else described:
            yield from parts(part, kind)


def _bytes_needed(tensor: dict[str, Any]) -> int:
    if not math.prod(tensor["size"]):
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor["size"], tensor["stride"], strict=True))
    return (tensor.get("offset", 0) + last + 1) * getattr(torch, tensor["tensor"]).itemsize


def _shared_bytes(described: dict[str, Any]) -> dict[int, int]:
    """Return the size of each storage that several tensors share."""
    sizes: dict[int, int] = {}
    for tensor in parts(described, "tensor"):
        if "storage" in tensor:
            sizes[tensor["storage"]] = max(sizes.get(tensor["storage"], 0), _bytes_needed(tensor))
    return sizes


def _class_named(module: str, name: str) -> Any:
    """Find a class, also one that a function defines, that has moved, or whose file is now run as the script."""
    with contextlib.suppress(ImportError, AttributeError):
        return resolve(module, name)
    pending, named = [object], {}
    while pending:
        pending += type.__subclasses__(cls := pending.pop())
        if cls.__qualname__ == name:
            named[home(cls)] = cls
    if module in named or len(named) == 1:
        return named.get(module) or named.popitem()[1]
    raise CannotRebuild(f"this process has no class {module}.{name}")
