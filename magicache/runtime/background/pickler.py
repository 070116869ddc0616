"""Pickle any object of a running program for a child that will only trace it.

Note [Copying the program's modules]
Importing one of the user's modules may load a model or open a port, and would lose what was changed in it since. So the
child gets an empty module of that name, and then only those of its globals that the copied code names:

    def forward(self, x):
        return helpers.norm(x) * GAIN    # copies GAIN, the module `helpers`, and `norm` in it

Installed packages are imported, so their classes and functions are pickled by name. `modules.py` tells which is which.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import io
import marshal
import pickle
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable
from typing import IO, Any

import cloudpickle
import torch

from magicache.cpython.names import codes_in, is_immutable, load_module, reference, resolve
from magicache.cpython.wrappers import is_cached_function
from magicache.errors import log, raise_if_fatal
from magicache.runtime.calls.pickled import Reduced, SignaturePickler
from magicache.runtime.calls.signature import has_layout
from magicache.state import operator_copies, operators
from magicache.torch_compat import private, tensors

Global = tuple[types.ModuleType, str, object]
SCALARS = (bool, int, float, str, type(None))
_SMALL_TENSOR = 256  # bytes. A trace may read the values of such a tensor, as it does of a scalar
_LARGE_ARRAY = 1 << 16  # bytes
_PICKLING_METHODS = frozenset(("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"))
_TRITON_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


class ProgramPickler(SignaturePickler):
    """Copies the modules in `copied` by value, and leaves a blank in place of what cannot be pickled.

    With `needs_weights`, it notes the storage of every tensor, and else only of the small ones.
    """

    def __init__(self, file: IO[bytes], copied: set[str], needs_weights: bool) -> None:
        super().__init__(file)
        self._copied, self._needs_weights = copied, needs_weights
        modules = {name: module for name, module in sys.modules.copy().items() if _is_module(module)}
        self._scopes = {id(scope_of(module)): name for name, module in modules.items()}
        self._scopes[id(vars(sys.modules["__main__"]))] = "__main__"  # multiprocessing gives it a second name
        self._sent: set[tuple[str, str]] = set()
        self._words: set[str] = set()  # the strings in all that was pickled, and the names in its code
        self._opened: set[str] = set()  # copied modules whose attributes some code may read
        self.imported: set[str] = set()  # modules that the child has to import
        self.definitions: list[Any] = []  # the functions and classes that were met
        self.storages: dict[int, torch.UntypedStorage] = {}  # those whose values the child needs

    def is_copied(self, definition: Any) -> bool:
        """Say whether a function or a class belongs to one of the copied modules."""
        if type(definition) is types.FunctionType:  # functools.wraps rewrites __module__
            return self._scopes.get(id(definition.__globals__)) in self._copied
        return _module_of(definition) in self._copied

    def missing_globals(self) -> list[Global]:
        """Return the globals of copied modules that the child may look up, and that were not asked for before."""
        wanted = {(_module_of(each), each.__qualname__.partition(".")[0]) for each in self.definitions}
        for name in self._copied & sys.modules.keys():
            scope = scope_of(sys.modules[name]).copy()
            if name in self._opened or "__path__" in scope or name.rpartition(".")[2] in self._words:
                wanted.update((name, word) for word in scope.keys() & self._words if word[:2] != "__")
        missing = sorted((module, name) for module, name in wanted - self._sent if module in self._copied)
        self._sent.update(missing)
        places = [(sys.modules[module], name) for module, name in missing]
        return [(module, name, scope_of(module)[name]) for module, name in places if name in scope_of(module)]

    def persistent_id(self, value: object) -> str | None:
        """Name the globals of a module, so that a copied function has the same ones as the others of its module."""
        if type(value) is str:
            self._words.add(value)
        return self._scopes.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is types.FunctionType:
            return self._reduce_function(value)
        if issubclass(cls, type):
            return self._reduce_class(value)
        if issubclass(cls, types.ModuleType) and (name := self._scopes.get(id(scope_of(value)))):
            (self._opened if name in self._copied else self.imported).add(name)
            return load_module, (name,)
        if has_layout(value):
            self._note_storage(value)
            return self.reduce_tensor(value)
        try:
            return self._reduce_object(value)
        except Exception as error:
            raise_if_fatal(error)
            return _reduce_to_blank(value)

    def _note_storage(self, tensor: torch.Tensor) -> None:
        with private.DisableTorchFunction():
            storage = tensor.untyped_storage()
            is_small = tensor.is_cpu and storage.nbytes() <= _SMALL_TENSOR
            if is_small or (self._needs_weights and not tensor.is_meta):
                self.storages[tensors.storage_id(tensor)] = storage

    def _reduce_function(self, function: types.FunctionType) -> Any:
        self.definitions.append(function)
        is_named_by_copy = _module_of(function) in self._copied  # such as a library's wrapper around a copied function
        if self.is_copied(function) or is_named_by_copy:
            reduced = self._dynamic_function_reduce(function)
        else:
            reduced = super().reducer_override(function)
        if reduced is NotImplemented:
            self.imported.add(function.__module__)
            return reduced
        names = {name for code in codes_in(function.__code__) for name in code.co_names}
        self._words |= names | {name.rpartition(".")[2] for name in names}
        if id(function.__globals__) not in self._scopes:
            return reduced
        make, (code, _, *rest), (attributes, slots), *setting = reduced
        if not self.is_copied(function):  # importing its module brings all globals but those of compiled code
            slots["__globals__"] = {name: each for name, each in slots["__globals__"].items() if name[:2] == "__"}
        return make, (code, function.__globals__, *rest), (attributes, slots), *setting

    def _reduce_class(self, cls: type) -> Any:
        self.definitions.append(cls)
        if not self.is_copied(cls):
            self.imported.add(_module_of(cls))
            return super().reducer_override(cls)
        make, arguments, *rest = cloudpickle.cloudpickle._dynamic_class_reduce(cls)
        if vars(cls).get("__slots__") and not issubclass(cls, enum.Enum):  # they count only when the class is made
            arguments[3]["__slots__"] = vars(cls)["__slots__"]
        return make, arguments, *rest

    def _reduce_object(self, value: Any) -> Any:
        cls = type(value)
        if hasattr(cls, "reduce_for_child_process"):  # see Note [Saving a wrapper]
            return value.reduce_for_child_process()
        if issubclass(cls, operators.OPERATORS):
            return operator_copies.reduce_to_name(value)
        if reduce := _REDUCERS.get(cls):
            return reduce(value)
        if is_cached_function(value) and self.is_copied(value):
            return _cached_function, (value.__wrapped__, value.cache_parameters())
        if cls is typing.TypeVar and self.is_copied(value):
            return typing.TypeVar, (value.__name__,)
        if cls.__module__ == "triton.runtime.jit" and hasattr(value, "fn"):
            return self._reduce_triton_kernel(value)
        if cls is getattr(sys.modules.get("numpy"), "ndarray", None) and value.nbytes > _LARGE_ARRAY:
            return sys.modules["numpy"].zeros, (value.shape, value.dtype, "F" if value.flags.fnc else "C")
        if issubclass(cls, io.IOBase):  # cloudpickle would read the file, and so move the server's place in it
            return _reduce_to_blank(value)
        if cls in self.dispatch_table:
            return NotImplemented
        if self._is_plain(cls):
            state = object.__getstate__(value)
            name = None if state or self.is_copied(cls) else _name_of_sentinel(value)
            return (resolve, name) if name else (object.__new__, (cls,), state, None, None, _set_attributes)
        reduced = value.__reduce_ex__(self.proto)
        is_named_by_copy = isinstance(reduced, str) and _module_of(value) in self._copied
        return _reduce_to_blank(value) if is_named_by_copy else reduced

    def _reduce_triton_kernel(self, kernel: Any) -> Reduced:
        """Return the recipe that makes a kernel anew from its function, without what Triton has built for it."""
        if not self.is_copied(kernel.fn) and (name := reference(kernel)):
            return resolve, name
        options = {name: getattr(kernel, name) for name in _TRITON_OPTIONS if hasattr(kernel, name)}
        cls: Any = type(kernel)
        return functools.partial(cls, **options), (kernel.fn,)

    def _is_plain(self, cls: type) -> bool:
        """Say whether instances are copied attribute by attribute.

        A model or a user's class pickles itself in order to be saved, and may leave out what a trace reads.
        """
        if issubclass(cls, torch.nn.Module):
            return self.is_copied(cls) or not any("__reduce__" in vars(base) for base in cls.__mro__[:-1])
        bases = cls.__mro__[:-1]
        if not bases or issubclass(cls, enum.Enum) or not all(map(_is_written_in_python, bases)):
            return False
        return self.is_copied(cls) or all(_PICKLING_METHODS.isdisjoint(vars(base)) for base in bases)


def _forgiving(load: Callable[[Any], None]) -> Callable[[ProgramUnpickler], None]:
    """Wrap the method for an instruction of pickle's that takes two operands and leaves one object."""

    def load_or_blank(unpickler: ProgramUnpickler) -> None:
        depth = len(unpickler.stack) - 2
        try:
            load(unpickler)
        except Exception:
            if not unpickler.is_forgiving:
                raise
            log.debug("the child in the background lacks an object", exc_info=True)
            unpickler.stack[depth:] = [types.SimpleNamespace()]

    return load_or_blank


class ProgramUnpickler(pickle._Unpickler):
    """Loads what a `ProgramPickler` wrote. While it `is_forgiving`, an object that fails to load becomes a blank.

    Only the unpickler that is written in Python can go on after such a failure.
    """

    stack: list[Any]
    is_forgiving = False
    dispatch = pickle._Unpickler.dispatch | {  # type: ignore[assignment]
        code[0]: _forgiving(pickle._Unpickler.dispatch[code[0]])
        for code in (pickle.REDUCE, pickle.NEWOBJ, pickle.BUILD, pickle.STACK_GLOBAL)
    }

    def persistent_load(self, module: str) -> dict[str, Any]:
        return scope_of(load_module(module))


def scope_of(module: object) -> dict[str, Any]:
    """Return a module's globals without running its code, which a lazy module would do."""
    return object.__getattribute__(module, "__dict__")


def _is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


def _module_of(value: object) -> str:
    name = getattr(value, "__module__", None)
    return "__main__" if name == "__mp_main__" else name if type(name) is str else ""


def _is_written_in_python(cls: type) -> bool:
    return not is_immutable(cls) and type(vars(cls).get("__new__")) is not types.BuiltinFunctionType


def _name_of_sentinel(value: object) -> tuple[str, str] | None:
    """Return the module and the name of an object such as `dataclasses.MISSING`, which is told by its identity."""
    module = _module_of(type(value))
    scope = scope_of(sys.modules[module]).copy() if module in sys.modules else {}
    return next(((module, name) for name, each in scope.items() if each is value), None)


def _reduce_to_blank(value: object) -> Reduced:
    """Return the recipe for an empty object of the same class, in place of a socket, a file or the like."""
    cls = type(value)
    attributes = object.__getattribute__(value, "__dict__") if cls.__dictoffset__ else {}
    scalars = {name: each for name, each in attributes.copy().items() if type(each) in SCALARS}
    return _blank, (_module_of(cls), cls.__qualname__), scalars or None, None, None, _set_attributes


def _blank(module: str, name: str) -> object:
    with contextlib.suppress(Exception):
        cls = resolve(module, name)
        return cls.__new__(cls)
    return types.SimpleNamespace()


def _set_attributes(value: object, state: Any) -> None:
    attributes, slots = state if type(state) is tuple else (state, {})
    if attributes:
        object.__getattribute__(value, "__dict__").update(attributes)
    for name, each in slots.items():
        object.__setattr__(value, name, each)


def _cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reduce_weak_reference(weak: weakref.ref[Any]) -> Reduced:
    target = weak()
    return weakref.ref, (set() if target is None else target,)


def _reduce_context_variable(variable: contextvars.ContextVar[Any]) -> Reduced:
    return _context_variable, (variable.name, variable.get(None))


def _context_variable(name: str, value: object) -> contextvars.ContextVar[Any]:
    return contextvars.ContextVar(name, default=value)


def _reduce_thread_local(local: threading.local) -> Reduced:
    return threading.local, (), vars(local) or None


def _new_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


# Objects that a trace may look into, and that cloudpickle refuses or changes.
_REDUCERS: dict[type, Callable[[Any], Reduced]] = {
    type(threading.Lock()): lambda lock: (_new_lock, (False,)),
    type(threading.RLock()): lambda lock: (_new_lock, (True,)),
    types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),  # with the name of its file
    threading.local: _reduce_thread_local,
    contextvars.ContextVar: _reduce_context_variable,
    weakref.ref: _reduce_weak_reference,
}
