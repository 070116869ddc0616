"""Write the signature of a call as JSON, with no value of a tensor and none of the user's text.

None, flags, numbers and words that source code spells out stand for themselves. Any other value is a dict, whose
first key says what it is. `rebuilding.py` reads it:

    {"tensor": "int64", "size": [2, 128], "stride": [128, 1], "device": "cuda"}
    {"list": [...]}, {"tuple": [...]}, {"set": [...]}, {"dict": [[key, value], ...]}    # of a subclass, with "class"
    {"object": null, "class": ["transformers.cache_utils", "StaticCache"], "fields": [[name, value], ...]}
    {"module": "Decoder", "training": false}    # the process that builds has it
    {"same": 3}                                 # the fourth tensor, container or object, once more
    {"unknown": "text"}                         # it is not recorded
"""

from __future__ import annotations

import collections
import enum
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from magicache.cpython.names import home, is_immutable, reference
from magicache.fingerprint.public import PublicText
from magicache.fingerprint.values import digest
from magicache.runtime.calls.signature import CallSignature, dtype_name, has_layout
from magicache.runtime.weightless import Layout
from magicache.state import devices
from magicache.torch_compat import private, tensors

MAX_VALUES = 4096  # in one signature
MAX_NUMBERS = 8  # in one container. More may be the ids of a text's tokens
CONTAINERS: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_DEEPEST = 12
_NUMBERS = (int, float)
_PLAIN_BASES = {object, collections.OrderedDict, types.SimpleNamespace, *CONTAINERS.values()}
_ENUMS_OF_TORCH = (torch.dtype, torch.layout, torch.memory_format)
_NUMBER_ABOVE_ONE = re.compile(r"(?<=[\[,:])-?(?![01][,\]}])\d[\d.e+-]*")


def family_of(signature: str) -> str:
    """Return what a signature has in common with those that one variant with dynamic sizes could serve too."""
    return digest(_NUMBER_ABOVE_ONE.sub("2", signature))[:16]


class Description:
    """Turns one signature into JSON data. None of the program's code is run."""

    def __init__(self, public: PublicText) -> None:
        self._public = public
        self._places: dict[int, int] = {}  # by id: the number of each tensor, container and object
        self._sharing: dict[int, list[tuple[dict[str, Any], int]]] = {}  # by storage: its tensors, with their offsets
        self._values = 0

    def of(self, signature: CallSignature) -> dict[str, Any]:
        with private.DisableTorchFunction():
            args = [self._value(value, 0) for value in signature.args]
            kwargs = self._pairs(signature.kwargs.items(), 0)
        shared = (sharing for sharing in self._sharing.values() if len(sharing) > 1)
        for number, sharing in enumerate(shared):
            for tensor, offset in sharing:
                tensor |= {"storage": number, "offset": offset}
        return {"args": args, "kwargs": kwargs, "modes": signature.modes._asdict()}

    def _value(self, value: Any, depth: int) -> Any:
        cls = type(value)
        self._values += 1
        if self._values > MAX_VALUES or depth > _DEEPEST:
            return _unknown("too much to record")
        if value is None or cls is bool or cls in _NUMBERS:
            return value
        if cls is str:
            return value if self._is_recorded(value) else _unknown("text")
        if issubclass(cls, torch.nn.Module):
            return {"module": cls.__qualname__, "training": vars(value).get("training") is True}
        if id(value) in self._places:
            return {"same": self._places[id(value)]}
        if has_layout(value):
            return self._tensor(value, depth)
        if described := self._atom(value, depth):
            return described
        is_plain = all(base in _PLAIN_BASES or not is_immutable(base) for base in cls.__mro__)
        if not is_plain or issubclass(cls, torch.optim.Optimizer | torch.Tensor) or _has_state_in_c(cls):
            return _unknown(f"a {cls.__qualname__}")
        return self._compound(value, depth + 1)

    def _is_recorded(self, text: str) -> bool:
        """Say whether a string is a name or an option. A sentence may be a user's, also if the script holds it."""
        return self._public.is_in_code(text) or ((text.isidentifier() or not text) and self._public.has(text))

    def _atom(self, value: Any, depth: int) -> dict[str, Any] | None:
        """Describe a value that has no parts which could be shared, or return None for any other."""
        cls = type(value)
        if cls in _ENUMS_OF_TORCH:
            return {"named": ["torch", dtype_name(value)]}
        if cls is torch.device:
            return {"device": str(value)}
        if cls is torch.Size:
            return {"shape": [*value]}
        if cls is slice:
            return {"slice": [self._value(part, depth + 1) for part in (value.start, value.stop, value.step)]}
        if issubclass(cls, enum.Enum):
            return {"member": value.name, "class": _named(cls)}
        if issubclass(cls, type | types.FunctionType | types.BuiltinFunctionType):
            return {"named": name} if (name := reference(value)) else _unknown("a function or a class")
        if home(value) == "numpy" and issubclass(cls, sys.modules["numpy"].ndarray):
            return {"array": value.dtype.str, "size": value.shape}
        return None

    def _tensor(self, tensor: torch.Tensor, depth: int) -> dict[str, Any]:
        self._places[id(tensor)] = len(self._places)
        layout = Layout.of(tensor, tensor.device)
        offset, size, stride = layout.geometry
        described = {"tensor": dtype_name(layout.dtype), "size": size, "stride": stride}
        described["device"] = devices.spelt(layout.device)
        for flag in ("is_parameter", "is_inference", "requires_grad"):
            if getattr(layout, flag):
                described[flag] = True
        if not layout.is_leaf:
            described["is_leaf"] = False
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            described["class"] = _named(type(tensor))
        if attributes := tensors.own_attributes(tensor):
            self._public.add_names(tensors.words_of_marks(attributes))
            described["fields"] = self._pairs(attributes.items(), depth + 1)
        if layout.storage_bytes:
            self._sharing.setdefault(layout.storage, []).append((described, offset))
        return described

    def _compound(self, value: Any, depth: int) -> dict[str, Any]:
        """Describe a container, or an object by its attributes."""
        cls = type(value)
        kind = next((kind for kind, base in CONTAINERS.items() if issubclass(cls, base)), "object")
        if kind not in ("tuple", "frozenset"):  # which are made after their items, and whose identity does not count
            self._places[id(value)] = len(self._places)
        is_builtin = cls is CONTAINERS.get(kind)
        if not is_builtin:
            self._public.add_class(cls)
        described: dict[str, Any]
        if kind == "dict":
            described = {kind: self._pairs(dict.items(value), depth)}
        else:
            described = {kind: None} if kind == "object" else self._items(kind, value, depth)
        if not is_builtin:
            described |= {"class": _named(cls), "fields": self._pairs(_attributes(value).items(), depth)}
        return described

    def _items(self, kind: str, container: Any, depth: int) -> dict[str, Any]:
        base = CONTAINERS[kind]
        if base.__len__(container) > MAX_VALUES:
            return {kind: [_unknown("too much to record")]}
        values = [*base.__iter__(container)]
        hidden = _NUMBERS if sum(type(value) in _NUMBERS for value in values) > MAX_NUMBERS else ()
        self._values += len(values) if hidden else 0
        return {kind: [_unknown("numbers") if type(each) in hidden else self._value(each, depth) for each in values]}

    def _pairs(self, pairs: Iterable[tuple[object, object]], depth: int) -> list[list[Any]]:
        described = []
        for key, value in pairs:
            described.append([self._value(key, depth), self._value(value, depth)])
            if self._values > MAX_VALUES:
                break
        return described


def _unknown(what: str) -> dict[str, str]:
    return {"unknown": what}


def _named(cls: type) -> list[str]:
    return [home(cls), cls.__qualname__]


def _has_state_in_c(cls: type) -> bool:
    """Say whether a class comes from an extension, which may keep state that no attribute shows."""
    made_by = next(vars(base)["__new__"] for base in cls.__mro__ if "__new__" in vars(base))
    return isinstance(made_by, types.BuiltinFunctionType) and made_by.__self__ not in _PLAIN_BASES


def _attributes(value: object) -> dict[str, object]:
    """Return what an object has in its `__dict__` and its slots."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: each for part in parts if isinstance(part, dict) for name, each in part.items()}
