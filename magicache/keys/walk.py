"""The walk behind a deep fingerprint.

It follows closures, defaults, globals, module attributes, classes and instance state, and stops at libraries.
"""

from __future__ import annotations

import collections
import contextvars
import dis
import functools
import inspect
import io
import itertools
import os
import pathlib
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from magicache.errors import Unportable
from magicache.keys import devices, hidden, pass_state
from magicache.keys.names import (
    cell_values,
    class_name,
    codes_in,
    home,
    is_immutable,
    is_library,
    is_stdlib,
    load_module,
)
from magicache.keys.values import describe, describe_class, describe_function, digest, outline, tensor_digest
from magicache.torch_compat import distributed, operators
from magicache.torch_compat.purity import IMPURE_BUILTINS, NOT_FOLLOWED, answer_of, is_pure

_MOST_OBJECTS = 50_000
_BOOKKEEPING = frozenset(
    """__module__ __qualname__ __doc__ __dict__ __weakref__ __annotations__ __annotate_func__ __annotations_cache__
    __firstlineno__ __static_attributes__ __slotnames__ __orig_bases__ __parameters__ __abstractmethods__ _abc_impl
    __dataclass_fields__ __dataclass_params__ _backward_cls __wrapped__ __signature__""".split()  # noqa: SIM905
)
_OF_A_MODULES_FILE = ("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__")
_BY_NAME = frozenset({"getattr", "hasattr", "vars", "dir"})  # given a module, they can reach all that is in it
_OF_A_GPUS_INDEX = frozenset({"index", "get_device", "current_device", "current_device_index", "cuda"})
_INERT = (io.IOBase, type(threading.Lock()), type(threading.RLock()))
_SEQUENCES = (list, tuple, collections.deque)


class Walk:
    def __init__(self, pure: bool, user_parts: list[object] | None = None) -> None:
        """With `user_parts`, the walk stops at the user's objects and adds them to that."""
        self.pure, self.user_parts = pure, user_parts
        self.parts: list[object] = []
        self.seen: dict[int, tuple[int, object]] = {}
        self.names: set[str] = set()  # every name and string that the code met so far mentions
        self.modules: list[types.ModuleType] = []
        self.tensors: dict[str, torch.Tensor] = {}
        self.knows_ranks = self.knows_gpu = False

    def run(self, value: object) -> None:
        if isinstance(value, type) and issubclass(value, torch.Tensor) and operators.is_released(home(value)):
            self.pure = False  # it reaches most of its package, which logs and reads files, though not for an op
        try:
            self.visit(value)
            self.visit_mentioned()
        except RecursionError:
            raise Unportable(f"a {class_name(type(value))} refers to too much to fingerprint") from None
        # The code may ask where it runs.
        if self.knows_ranks or "distributed" in self.names:
            self.parts.append([distributed.rank(), distributed.labels()])
        if self.knows_gpu or any(name.startswith("cuda:") for name in self.names):
            self.parts.append(devices.current_gpu() or 0)

    def visit_mentioned(self) -> None:
        """Follow the attributes of modules, and the custom ops, that the code names, until there are no more."""
        done: set[tuple[int, str]] = set()
        while True:
            mentioned = {(id(m), n): vars(m)[n] for m in self.modules for n in sorted(self.names & vars(m).keys())}
            if "ops" in self.names:
                mentioned |= {(0, name): operators.find(name) for name in operators.named_in(self.names)}
            fresh = {place: value for place, value in mentioned.items() if place not in done}
            if not fresh:
                return
            done |= fresh.keys()
            for (_, name), value in fresh.items():
                if name not in _OF_A_MODULES_FILE:
                    self.parts.append(name)
                    self.visit(value)

    def visit(self, value: Any) -> None:
        if value is None or type(value) in (bool, int, float, str, bytes):
            self.parts.append(value)
            if type(value) is str:  # it may be given to `getattr`
                self.names.add(value)
            return
        if type(value) not in (tuple, frozenset):  # whether equal constants are shared is up to the compiler
            if id(value) in self.seen:
                self.parts.append(("again", self.seen[id(value)][0]))
                return
            if len(self.seen) > _MOST_OBJECTS:
                raise RecursionError
            self.seen[id(value)] = (len(self.seen), value)
        if self.user_parts is not None and self.is_users(value):
            self.user_parts.append(value)
        else:
            self.visit_new(value)

    def is_users(self, value: object) -> bool:
        if isinstance(value, operators.OPERATORS):
            return operators.is_custom(value)
        return not is_library(home(value)) or _is_triton_kernel(value)

    def visit_new(self, value: Any) -> None:
        if inspect.isroutine(value) or inspect.ismodule(value) or distributed.is_group(value):
            self.knows_ranks |= distributed.knows_ranks(getattr(value, "__module__", None) or home(value))
        if isinstance(value, types.FunctionType):
            self.visit_function(value)
        elif isinstance(value, type):
            self.visit_class(value)
        elif isinstance(value, types.ModuleType):
            self.visit_module(value)
        elif isinstance(value, operators.OPERATORS):
            self.visit_all(operators.definition(value))
        elif isinstance(value, torch.Tensor):
            self.visit_tensor(value)
        elif isinstance(value, types.MethodType):
            self.visit_all([value.__func__, value.__self__])
        elif isinstance(value, types.BuiltinFunctionType):
            self.check_pure(getattr(value, "__module__", None) or home(value.__self__), value.__name__)
            self.parts.append(describe(value))
            if isinstance(value.__self__, dict | list | set):
                self.visit(value.__self__)
        elif isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
            self.visit(value.__wrapped__)
        elif isinstance(value, property):
            self.visit_all([value.fget, value.fset, value.fdel])
        elif isinstance(value, functools.partial):
            self.visit_all([value.func, value.args, value.keywords])
        elif isinstance(value, contextvars.ContextVar):
            self.visit_all([value.name, value.get(None)])
        elif isinstance(value, weakref.ref):
            self.visit(value())
        elif value is os.environ or isinstance(value, _INERT):
            self.parts.append("inert")  # `visit_code` notes the variables that are read
        elif isinstance(value, pathlib.PurePath):
            self.check_pure("pathlib", "Path")
            self.parts.append(str(value))
        elif _is_triton_kernel(value):
            self.visit_triton_kernel(value)
        else:
            self.visit_instance(value)

    def visit_all(self, values: Any) -> None:
        values = list(values)
        self.parts.append(len(values))
        for value in values:
            self.visit(value)

    def visit_state(self, owner: object, fetch: Callable[[], Iterable[object]], name: str = "") -> None:
        self.visit_all(fetch() if self.pure else pass_state.read(owner, name, lambda: list(fetch())))

    def visit_attributes(self, owner: object) -> None:
        def attributes() -> Iterator[object]:
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if name not in _BOOKKEEPING and "dynamo" not in name:
                    yield from (name, value)

        self.visit_state(owner, attributes, "__dict__")

    def visit_function(self, function: types.FunctionType) -> None:
        if home(function).startswith("magicache.") and hasattr(function, "_magicache_original"):
            self.visit(function._magicache_original)
            return
        self.parts.append(describe_function(function))
        if is_library(home(function)):
            if function is not os.getenv:
                self.check_pure(home(function), function.__name__)
            # A library's decorator holds the user's function next to its own machinery.
            for value in cell_values(function.__closure__):
                if callable(value) or isinstance(value, (*_SEQUENCES, dict, int, float, str)) or self.is_users(value):
                    self.visit(value)
            return
        self.visit_all([function.__defaults__, function.__kwdefaults__])
        self.visit_attributes(function)
        for cell in function.__closure__ or ():
            self.visit_state(cell, functools.partial(cell_values, [cell]))
        for code in codes_in(function.__code__):
            self.visit_code(code, function.__globals__)

    def visit_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        self.names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        self.knows_gpu |= _may_know_the_gpu(code)
        steps = [step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
        for index, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                if step.argval in scope:
                    self.visit_global(scope, step.argval)
                    if self.pure:
                        self.visit_use(scope[step.argval], steps[index + 1 : index + 8], code)
                elif step.argval in IMPURE_BUILTINS and (step.argval, code.co_name) != ("hash", "__hash__"):
                    self.check_pure("io", f"{step.argval} in {code.co_qualname}")
            elif step.opname == "IMPORT_NAME":
                self.visit_import(step.argval, steps[index - 2].argval, scope)
            if step.opname != "LOAD_CONST" and step.argval in ("environ", "getenv"):
                name = _variable_read(steps, index)
                if name is None:
                    raise Unportable(f"{code.co_qualname} reads environment variables that it does not name")
                self.parts.append(os.environ.get(name))

    def visit_global(self, scope: dict[str, Any], name: str) -> None:
        self.visit_state(scope, lambda: [scope.get(name)], name)

    def visit_use(self, value: Any, following: list[dis.Instruction], code: types.CodeType) -> None:
        """Follow what code does with a global, as in `torch.backends.mkl.is_available` or `getattr(helper, name)`."""
        attributes = itertools.takewhile(lambda step: step.opname in ("LOAD_ATTR", "LOAD_METHOD"), following)
        path = [step.argval for step in attributes]
        is_module = isinstance(value, types.ModuleType)
        module = getattr(value, "__module__", None) or home(value)
        if is_module and not is_library(module):
            if not path and not _BY_NAME.isdisjoint(code.co_names):
                self.visit_all(item for item in vars(value).items() if not item[0].startswith("__"))
        elif (is_module or inspect.isroutine(value)) and is_library(home(value)) and is_library(module):
            if is_stdlib(module) or not NOT_FOLLOWED.isdisjoint(path):
                return
            name = ".".join([module, *path] if is_module else [module, value.__name__])
            for attribute in path if is_module else ():
                value = getattr(value, attribute, None)
            if not is_library(home(value)):  # patched into the library
                self.visit(value)
            elif not isinstance(value, types.ModuleType):
                self.parts += [outline(value), outline(answer_of(value, name)) if callable(value) else ""]

    def visit_import(self, name: str, level: int, scope: dict[str, Any]) -> None:
        if level:
            package = (scope.get("__package__") or "").rsplit(".", level - 1)[0]
            name = f"{package}.{name}".rstrip(".")
        if is_library(name) and not is_stdlib(name):
            self.knows_ranks |= distributed.knows_ranks(name)
            return
        try:
            self.visit(load_module(name))
        except ImportError:
            self.parts.append("not installed")

    def visit_module(self, module: types.ModuleType) -> None:
        name = module.__name__
        self.parts.append(home(module))
        if not is_library(name) or (is_stdlib(name) and not is_pure(name)):
            self.modules.append(module)

    def visit_class(self, cls: type) -> None:
        self.parts.append(describe_class(cls))
        self.check_pure(home(cls), cls.__name__)
        for base in cls.__mro__:
            if not is_library(home(base)):
                self.visit_attributes(base)

    def visit_tensor(self, tensor: torch.Tensor) -> None:
        self.parts.append((str(tensor.dtype), list(tensor.shape), tensor.stride(), devices.spelt(tensor.device)))
        if self.pure or type(tensor) in (torch.Tensor, torch.nn.Parameter):
            self.parts.append(tensor_digest(tensor))  # the compiler may have put its values into the code
        if self.pure:
            self.tensors[name := digest("tensor", self.parts)] = tensor
            hidden.remember_object(name, tensor)

    def visit_triton_kernel(self, kernel: Any) -> None:
        # The rest of its state is what it has compiled and tuned so far.
        configs = [(config.all_kwargs(), config.pre_hook) for config in getattr(kernel, "configs", ())]
        named = ("src", "keys", "values", "reset_to_zero", "restore_value", "do_not_specialize")
        self.visit_all([type(kernel), kernel.fn, configs, *(getattr(kernel, name, None) for name in named)])

    def visit_instance(self, value: Any) -> None:
        cls = type(value)
        if isinstance(value, dict | types.MappingProxyType):
            self.visit_state(value, lambda: (part for item in value.items() for part in item))
        elif isinstance(value, _SEQUENCES):
            self.visit_state(value, lambda: value)
        elif isinstance(value, set | frozenset):
            self.visit_state(value, lambda: sorted(value, key=outline))
        elif isinstance(value, int | float | str):
            self.parts.append(format(value))
        else:
            try:
                self.parts.append(describe(value))
            except Unportable:
                if not _is_all_python(cls):
                    raise
            else:
                if is_library(home(cls)):
                    return
        self.visit(cls)
        slots = [d for base in cls.__mro__ for d in vars(base).values() if isinstance(d, types.MemberDescriptorType)]
        self.visit_all(getattr(value, slot.__name__, None) for slot in slots if slot.__name__ not in _BOOKKEEPING)
        self.visit_attributes(value)

    def check_pure(self, module: str, name: str) -> None:
        if self.pure and is_stdlib(module) and not is_pure(module):
            raise Unportable(f"it uses {module}.{name}, whose result may differ in another process")


def _may_know_the_gpu(code: types.CodeType) -> bool:
    """Whether code may read the index of a device, or spell one, as in `x.to(0)`. See Note [The current GPU]."""
    takes_device = "to" in code.co_names or any(type(names) is tuple and "device" in names for names in code.co_consts)
    has_number = any(type(constant) is int for constant in code.co_consts)
    return (takes_device and has_number) or not _OF_A_GPUS_INDEX.isdisjoint(code.co_names)


def _is_triton_kernel(value: object) -> bool:
    return home(value).startswith("triton.") and hasattr(value, "fn")


def _is_all_python(cls: type) -> bool:
    """Whether the whole state of an instance is in its attributes."""
    native = [base for base in cls.__mro__[:-1] if is_immutable(base) or "pybind11" in type(base).__name__]
    return cls is types.SimpleNamespace or (cls.__module__ in sys.modules and set(native) <= {typing.Generic})


def _variable_read(steps: list[dis.Instruction], index: int) -> str | None:
    """The literal name in `environ[...]`, `environ.get(...)`, `getenv(...)` or `... in environ`."""
    after = [step for step in steps[index + 1 : index + 4] if step.argval != "get"]
    if after and after[0].opname == "CONTAINS_OP":
        operands = [step for step in steps[max(index - 2, 0) : index] if step.argval != "os"][-1:]
    else:
        is_whole = len(after) > 1 and (after[1].opname != "BINARY_OP" or after[1].argrepr == "[]")
        operands = after[:1] if is_whole and "FAST" not in after[1].opname else []
    return next((step.argval for step in operands if step.opname == "LOAD_CONST" and type(step.argval) is str), None)
