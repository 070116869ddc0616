"""Walk through containers, closures, classes and attributes, for the two deepest fingerprints of `depths.py`."""

from __future__ import annotations

import collections
import contextvars
import enum
import io
import os
import pathlib
import sys
import threading
import types
import typing
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from magicache.cpython import interpreter
from magicache.cpython.names import class_name, codes_in, home, is_immutable
from magicache.cpython.wrappers import (
    BOUND_NATIVELY,
    cell_values,
    held_by,
    innermost,
    is_cached_function,
    is_plain_wrapper,
    is_wrapper,
)
from magicache.errors import Unportable
from magicache.fingerprint import hidden
from magicache.fingerprint.values import describe, describe_class, describe_function, outline, tensor_digest
from magicache.state import devices, operators
from magicache.state.owners import (
    LIBRARIES,
    Owner,
    has_programs_code,
    is_library,
    is_programs,
    owner_of,
    owner_of_module,
)
from magicache.torch_compat import private

MAX_OBJECTS = 50_000
_BOOKKEEPING = frozenset(
    """__module__ __qualname__ __doc__ __dict__ __weakref__ __annotations__ __annotate_func__ __annotations_cache__
    __firstlineno__ __static_attributes__ __slotnames__ __orig_bases__ __parameters__ __abstractmethods__ _abc_impl
    __dataclass_fields__ __dataclass_params__ _backward_cls __wrapped__ __signature__""".split()
).union(private.MARKS_OF_DYNAMO)
_INERT = (io.IOBase, type(threading.Lock()), type(threading.RLock()))
_SEQUENCES = (list, tuple, collections.deque)


class Walk:
    """Collects in `text` all that a fingerprint covers of the objects that can be reached from one value."""

    def __init__(self, top: object, stops: bool) -> None:
        """Walk from `top`.

        If the walk `stops`, it enters no other object of the program's, and lists those in `parts`.
        """
        self.top, self.stops = top, stops
        self.text: list[object] = []
        self.parts: list[object] = []
        self.seen: dict[int, tuple[int, object]] = {}
        try:
            self.visit(top)
        except RecursionError:
            raise Unportable(f"a {class_name(type(top))} refers to too much to fingerprint") from None

    def visit(self, value: object) -> None:
        if value is None or type(value) in (bool, int, float, str, bytes):
            self.text.append(value)
            if isinstance(value, str | bytes):
                hidden.note(value)
            return
        if type(value) not in (tuple, frozenset):  # whether equal constants are shared is up to the compiler
            if id(value) in self.seen:
                self.text.append(("again", self.seen[id(value)][0]))
                return
            if len(self.seen) > MAX_OBJECTS:
                raise RecursionError
            self.seen[id(value)] = (len(self.seen), value)
        if self.stops and value is not self.top and _is_part(value):
            self.text.append(outline(value))
            self.parts.append(value)
        else:
            self.visit_new(value)

    def visit_new(self, value: object) -> None:
        if isinstance(value, types.FunctionType):
            self.visit_function(value)
        elif isinstance(value, type):
            self.visit_class(value)
        elif isinstance(value, operators.OPERATORS):
            self.visit_all(operators.definition(value, has_programs_code))
        elif isinstance(value, torch.Tensor):
            self.visit_tensor(value)
        elif is_wrapper(value):
            self.visit_wrapper(value)
        elif isinstance(value, types.ModuleType):
            self.text.append(describe(value))
        elif isinstance(value, BOUND_NATIVELY):
            self.visit_builtin(value)
        elif isinstance(value, contextvars.ContextVar):
            self.visit_all([describe(value), value.get(None), _default_of(value)])
        elif isinstance(value, weakref.ref):
            self.visit(value())
        elif value is os.environ:
            raise Unportable("it uses the whole environment")
        elif isinstance(value, (*_INERT, pathlib.PurePath)):
            self.text.append(str(value) if isinstance(value, pathlib.PurePath) else "inert")
        elif is_immutable(type(value)) and hasattr(type(value), "__set__"):  # a native field, as of a namedtuple
            self.text.append(outline(value))
        elif is_triton_kernel(value):
            self.visit_triton_kernel(value)
        else:
            self.visit_instance(value)

    def visit_all(self, values: Iterable[object]) -> None:
        values = list(values)
        self.text.append(len(values))
        for value in values:
            self.visit(value)

    def visit_attributes(self, owner: object) -> None:
        self.visit_all(item for item in getattr(owner, "__dict__", {}).items() if item[0] not in _BOOKKEEPING)

    def visit_function(self, function: types.FunctionType) -> None:
        if owner_of(function) is Owner.MAGICACHE and hasattr(function, "_magicache_original"):
            self.visit(function._magicache_original)
            return
        self.text.append(describe_function(function))
        if is_library(function):  # a library's decorator holds the program's function next to its own machinery
            settings = (*_SEQUENCES, dict, int, float, str, enum.Enum, torch.dtype, torch.device)
            held = cell_values(function.__closure__)
            self.visit_all(value for value in held if callable(value) or isinstance(value, settings) or _is_part(value))
        else:
            self.visit_all(held_by(function))
            self.visit_attributes(function)

    def visit_wrapper(self, wrapper: object) -> None:
        self.visit_all([class_name(type(wrapper)), *held_by(wrapper)])
        if not is_plain_wrapper(wrapper):
            self.visit(type(wrapper))
            self.visit_attributes(wrapper)

    def visit_builtin(self, function: Any) -> None:
        module = getattr(function, "__module__", None) or "builtins"
        if self.stops and owner_of_module(module) not in LIBRARIES:
            raise Unportable(f"{module}.{function.__name__} is native code, and what that does cannot be seen")
        self.text.append(describe(function))
        owner = function.__self__
        if isinstance(owner, (dict, set, *_SEQUENCES)) or (isinstance(owner, type) and not is_library(owner)):
            self.visit(owner)

    def visit_class(self, cls: type) -> None:
        self.text.append(describe_class(cls))
        for base in (base for base in (*cls.__mro__, *type(cls).__mro__) if not is_library(base)):
            members = [item for item in vars(base).items() if item[0] not in _BOOKKEEPING]
            if self.stops:  # torch itself reads flags, such as `generate_vmap_rule`
                members = [item for item in members if _is_method(item[1]) or type(item[1]) is bool]
            self.visit_all(members)
            self.text.append(sorted(map(outline, interpreter.virtual_subclasses(base))))

    def visit_tensor(self, tensor: torch.Tensor) -> None:
        self.text.append((str(tensor.dtype), list(tensor.shape), tensor.stride(), devices.spelt(tensor.device)))
        self.text.append(tensor.requires_grad)
        self.text.append(tensor_digest(tensor))  # the compiler may have put its values into the code

    def visit_triton_kernel(self, kernel: Any) -> None:
        """Visit a kernel's source and the globals that it names, from which Triton compiles it.

        Its other state is only what Triton has built.
        """
        configs = [(config.all_kwargs(), config.pre_hook) for config in getattr(kernel, "configs", ())]
        named = ("src", "keys", "values", "reset_to_zero", "restore_value", "do_not_specialize")
        self.visit_all([type(kernel), configs, *(getattr(kernel, name, None) for name in named)])
        if not isinstance(kernel.fn, types.FunctionType):
            self.visit(kernel.fn)
            return
        names = sorted({name for code in codes_in(kernel.fn.__code__) for name in code.co_names})
        scopes = [] if is_library(kernel.fn) else [kernel.fn.__globals__]
        self.visit_all(held_by(kernel.fn))
        for scope in scopes:
            self.visit_all(found := [scope[name] for name in names if name in scope])
            modules = (vars(value) for value in found if isinstance(value, types.ModuleType) and not is_library(value))
            scopes += [module for module in modules if not any(module is known for known in scopes)]

    def visit_instance(self, value: Any) -> None:
        cls = type(value)
        if isinstance(value, dict | types.MappingProxyType):
            items = dict.items(value) if isinstance(value, dict) else value.items()
            is_filled_by_lookups = getattr(value, "default_factory", None) is list and cls is collections.defaultdict
            self.visit_all(item for item in items if not (is_filled_by_lookups and item[1] == []))
        elif isinstance(value, _SEQUENCES):
            self.visit_all(value)
        elif isinstance(value, set | frozenset):
            self.visit_all(sorted(value, key=outline))
        elif isinstance(value, int | float | str):
            self.text.append(format(value))
        elif class_name(cls) == "numpy.ndarray" and not value.dtype.hasobject:
            self.text.append((str(value.dtype), value.shape, value.tobytes()))
        else:
            try:
                self.text.append(describe(value))
            except Unportable:
                if not _is_all_python(cls):
                    raise
            else:
                if is_library(cls):
                    return
        self.visit(cls)
        if not is_immutable(cls) or cls.__dictoffset__:
            slots = [d for base in cls.__mro__ for d in vars(base).values() if type(d) is types.MemberDescriptorType]
            self.visit_all(getattr(value, slot.__name__, None) for slot in slots if slot.__name__ not in _BOOKKEEPING)
            self.visit_attributes(value)


def _default_of(variable: contextvars.ContextVar[Any]) -> list[object]:
    try:
        return [contextvars.Context().run(variable.get)]
    except LookupError:
        return []


def _is_part(value: object) -> bool:
    """Say whether a walk that `stops` lists this value and does not enter it."""
    if isinstance(value, operators.OPERATORS):
        return operators.is_custom(value)
    inner = innermost(value) if is_cached_function(value) else value
    return is_programs(inner) or isinstance(value, torch.Tensor) or is_triton_kernel(value)


def _is_method(member: object) -> bool:
    return not isinstance(member, type) and (callable(member) or hasattr(type(member), "__get__"))


def is_triton_kernel(value: object) -> bool:
    return home(value).startswith("triton.") and hasattr(value, "fn")


def _is_all_python(cls: type) -> bool:
    """Say whether the whole state of an instance of this class is in its attributes."""
    native = [base for base in cls.__mro__[:-1] if is_immutable(base) or "pybind11" in type(base).__name__]
    return cls is types.SimpleNamespace or (cls.__module__ in sys.modules and set(native) <= {typing.Generic})
