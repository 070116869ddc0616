"""Handle the calls that untraced code makes.

A callee that is not observed is pure, is repeated at load, or is refused.
"""

import abc
import builtins
import collections
import dataclasses
import functools
import importlib
import inspect
import io
import logging
import os
import pathlib
import types
import typing
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from magicache.capture.untraced.reads import has_library_state
from magicache.capture.untraced.uses import DICTS, Uses
from magicache.cpython.names import is_immutable
from magicache.cpython.wrappers import is_cached_function, unbound_call
from magicache.errors import Unportable
from magicache.keys.patches import function_behind
from magicache.premises import kinds, purity
from magicache.premises.purity import NATIVE, Verdict, module_and_name
from magicache.state import distributed, operators, source_layout
from magicache.state.arguments import leaves
from magicache.state.owners import Owner, is_library, is_programs, owner_of_module
from magicache.torch_compat import private


class Call(NamedTuple):
    """A call that untraced code is about to make."""

    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    is_result_unused: bool
    caller: str

    @property
    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]


Rule = Callable[[Uses, Call], bool | None]
_CONTAINERS = (*DICTS, list, tuple, set, frozenset, collections.deque)
_ADDING = ("append", "appendleft", "add", "extend", "update")
_TAKING_APART = ("vars", "dir", "__dir__", "format", "format_map", "__getstate__", "__reduce__", "__reduce_ex__")
_SHOWING = ("debug", "info", "warning", "warn", "error", "exception", "critical", "log", "write", "writelines", "flush")


def call(uses: Uses, made: Call) -> bool:
    """Add the premises for a call, and say whether the code that runs under it does not count.

    That is so if the call is repeated at load, or only shows something.
    """
    function, args, kwargs = unbound_call(made.function, made.args, made.kwargs)
    made = made._replace(function=function, args=args, kwargs=kwargs)
    if isinstance(function, types.BuiltinFunctionType | types.MethodWrapperType) and (method := _unbound(function)):
        return call(uses, made._replace(function=method, args=[function.__self__, *made.args]))
    if is_cached_function(function):
        return _cached(uses, made)
    if isinstance(function, operators.OPERATORS):
        return _operator(uses, made)
    if isinstance(function, types.FunctionType) and is_programs(function_behind(function)):
        return False  # it is observed. A library's decorator around it only passes the arguments on
    if is_programs(function) and not isinstance(function, NATIVE):
        return _object_or_class(uses, made)
    return bool(_RULES.get(id(function), _library)(uses, made))


def _unbound(method: Any) -> Any:
    """Return the method of a built-in class that this is bound from, or None.

    Its `__self__` may also be a module or a class.
    """
    holder = method.__self__
    if isinstance(holder, type):
        found = inspect.getattr_static(holder, method.__name__, None)
        return found if isinstance(found, types.ClassMethodDescriptorType) else None
    found = getattr(type(holder), method.__name__, None)
    return found if isinstance(found, _METHODS) and not isinstance(holder, types.ModuleType) else None


def _object_or_class(uses: Uses, made: Call) -> bool:
    """Handle the call of a class or an object of the program's.

    Its methods are observed, but for those that it inherits from a library.
    """
    function = made.function
    cls = function if isinstance(function, type) else type(function)
    uses.reads.path_to(cls)
    method = getattr(cls, "__init__" if cls is function else "__call__", None)
    if is_immutable(cls):
        raise Unportable(f"it calls a {cls.__name__}, which is native code")
    if has_library_state(cls) and not is_programs(method):
        uses.note_escape_to_library([function, *made.values], opens_instances=False)
    return False


def _cached(uses: Uses, made: Call) -> bool:
    """Have a load repeat the call of an `lru_cache`, as that may answer with what an earlier call read."""
    inner = made._replace(function=made.function.__wrapped__)
    if not (uses.reads.has_path(made.function) and is_programs(inner.function)):
        return call(uses, inner)
    if any(type(value).__hash__ is None or isinstance(value, torch.SymInt) for value in leaves(made.values)):
        return False  # the call raises, as its arguments cannot be hashed
    return _repeat(uses, made)


def _operator(uses: Uses, made: Call) -> bool:
    uses.note_escape_to_library([made.function, *made.values], opens_instances=True)
    if operators.is_custom(made.function) and private.computes_for_real(leaves(made.values)):
        uses.reads.add_device_kernels(made.function)
    if "c10d" in operators.name_of(made.function):
        _refuse_real_collective(made)
    return False


def _refuse_real_collective(made: Call) -> None:
    values = leaves(made.values)
    if any(map(torch.is_tensor, values)) and private.computes_for_real(values):
        raise Unportable("it gives real tensors to torch.distributed, so its result may depend on other ranks")


def may_draw_unobserved(made: Call) -> bool:
    """Say whether random numbers that are drawn during this call may get into the graph.

    Those that the compiler draws while it compiles a graph, as for tuning, do not. See Note [Real random numbers].
    """
    function = function_behind(made.function)
    if type(function) is types.FunctionType and is_programs(function):
        return False
    is_compiler = module_and_name(function)[0].startswith(purity.TAKE_EXAMPLES)
    has_graph = any(isinstance(value, torch.fx.GraphModule) for value in made.values)
    return not ((is_compiler and has_graph) or private.has_fake_mode())


def _library(uses: Uses, made: Call) -> bool | None:
    """Handle the call of a library's function that has no rule of its own."""
    function, first = made.function, made.args[0] if made.args else None
    module, name = module_and_name(function)
    if id(function) in _READ_NOTHING:
        return None
    if purity.is_question(function):
        return _repeat(uses, made)
    if isinstance(function, _METHODS) and type(first) in _CONTAINERS:
        _of_container(uses, made, name)
        return None
    if first is os.environ and name in ("get", "__getitem__", "__contains__"):
        return _variable(uses, made._replace(args=made.args[1:]))
    if isinstance(first, logging.Logger | logging.LoggerAdapter | io.IOBase) and hasattr(type(first), name):
        return _of_output(uses, made, name)
    if owner_of_module(module) in (Owner.TORCH, Owner.DEPENDENCY):
        return _of_torch(uses, made, module, name)
    if module == "logging" and name in _SHOWING:
        return True
    if function is hash and made.caller == "__hash__":  # which only places a key in a dict or a set
        uses.note_escape_to_library(made.values, opens_instances=False)
        return None
    if purity.judge(function, made.values) is Verdict.REFUSE:
        raise purity.refusal(function)
    uses.note_iteration(made.values, in_order=id(function) not in _UNORDERED)
    calls_first = function in (map, filter) or (function is iter and len(made.args) == 2)
    if not (is_programs(first) if calls_first else id(function) in _SHALLOW):
        # A builtin looks inside an object only if it is given a function that does, as in `key=attrgetter("size")`.
        has_helper = any(callable(each) and is_library(each) and not isinstance(each, type) for each in made.values)
        takes_apart = module != "builtins" or name in _TAKING_APART or has_helper
        uses.note_escape_to_library([function, *made.values], opens_instances=takes_apart)
    return None


def _of_container(uses: Uses, made: Call, name: str) -> None:
    container, *rest = made.args
    if name in ("get", "__contains__") and rest and type(container) in (*DICTS, set):
        uses.membership(container, rest[0])
        if name == "get" and uses.reads.has_path(container) and rest[0] in container:
            uses.item(container, rest[0])
    elif name in _ADDING and made.is_result_unused:
        uses.add_to(container)
        uses.note_iteration(rest if name in ("extend", "update") else (), in_order=name == "extend")
    else:
        uses.note_iteration([container], in_order=name == "pop")
        uses.note_iteration(rest if name in ("extend", "update", "union", "intersection", "difference") else ())


def _of_output(uses: Uses, made: Call, name: str) -> bool:
    """Handle a method of a logger or of a file.

    What is read from a file that was opened in the compile has a premise already.
    """
    if name in ("isEnabledFor", "getEffectiveLevel", "hasHandlers"):
        if (logger := uses.reads.path_to(made.args[0])) is not None:
            uses.reads.read(f"{{0}}.{name}({', '.join(map(uses.reads.spell, made.args[1:]))})", logger)
    elif name not in _SHOWING and uses.reads.has_path(made.args[0]):
        class_name = type(made.args[0]).__name__
        raise Unportable(f"it uses `{name}` of a {class_name}, whose result may differ in another process")
    return True


def _of_torch(uses: Uses, made: Call, module: str, name: str) -> bool | None:
    """Handle a function of torch's, or of a library that torch needs, such as numpy."""
    function, values = made.function, leaves(made.values)
    if f"{module}.{name}".startswith(purity.SHOWING):
        return True
    if distributed.knows_ranks(module):
        uses.reads.require_here(kinds.ALL_GROUPS)
        _refuse_real_collective(made)
    if purity.may_name_a_gpu(name, made.args, made.kwargs):
        uses.use_gpu_index()
    if name in purity.ABOUT_THE_GPU:
        uses.reads.require_here(kinds.MACHINE, str(torch.accelerator.current_accelerator()))
    if owner_of_module(module) is Owner.DEPENDENCY:
        uses.reads.libraries.add(module.partition(".")[0])
    elif part := source_layout.other_part_of_torch(module):
        uses.reads.libraries.add(part)
    verdict = purity.judge(function, made.values)
    if verdict is Verdict.REPEAT:
        return _repeat(uses, made)
    if verdict is Verdict.REFUSE:
        raise purity.refusal(function)
    takes_examples = module.startswith(purity.TAKE_EXAMPLES) or name in purity.TRAITS_OF_TENSOR
    uses.note_escape_to_library([function, *made.values], opens_instances=False, takes_examples=takes_examples)
    data = [value for value in values if not callable(value)]
    uses.note_escape_to_library(data, opens_instances=True, takes_examples=True)
    return None


def _repeat(uses: Uses, made: Call) -> bool:
    """Have a load make the call again and compare the outcome."""
    spelt = functools.partial(uses.reads.spell, may_be_long=True)
    arguments = [
        *map(spelt, [made.function, *made.args]),
        *(f"{name}={spelt(value)}" for name, value in made.kwargs.items()),
    ]
    template = f"outcome({', '.join(arguments)})"
    result = uses.reads.read(template)
    if uses.reads.has_path(result):
        # The program's own call may return another object, which has no path.
        uses.note_escape_to_library([result], opens_instances=True)
    return True


def _attribute(uses: Uses, made: Call) -> bool:
    return len(made.args) > 1 and type(made.args[1]) is str and uses.attribute(*made.args[:2])


def _variable(uses: Uses, made: Call) -> bool:
    uses.item(os.environ, made.values[0])
    return True


def _open(uses: Uses, made: Call) -> bool:
    path, mode = made.values[0], made.kwargs.get("mode", made.args[1] if len(made.args) > 1 else "r")
    if made.function in (pathlib.Path.read_text, pathlib.Path.read_bytes) or "r" in mode or "+" in mode:
        if not isinstance(path, str | pathlib.Path) or (os.path.exists(path) and not os.path.isfile(path)):
            raise Unportable("it reads from something that is not a plain file")
        uses.reads.read(f"file({uses.reads.spell(os.fspath(path), may_be_long=True)})")
    return True


def _catch_warnings(uses: Uses, made: Call) -> bool | None:
    if made.kwargs.get("record"):
        raise Unportable("it records warnings, which depend on the filters and on what was shown before")
    return _library(uses, made)


def _subclass(uses: Uses, made: Call) -> None:
    """Have a load repeat a test against an ABC.

    A class's fingerprint has its bases, but not what was registered with an ABC.
    """
    for cls in leaves(made.args[1:]):
        is_open = type(cls) is abc.ABCMeta and (is_programs(cls) or is_programs(made.args[0]))
        if is_open and uses.reads.has_path(made.args[0]):
            _repeat(uses, made._replace(args=[made.args[0], cls]))


def _introspect(uses: Uses, made: Call) -> bool | None:
    """Have a load repeat a call that reads defaults or annotations, which the fingerprint of their owner leaves out."""
    subject = getattr(made.values[0], "__func__", made.values[0])
    if made.function is dataclasses.fields and not isinstance(subject, type):
        subject = type(subject)
    if is_programs(subject) and uses.reads.path_to(subject) is not None:
        _repeat(uses, made._replace(args=[subject], kwargs={}))
    return _library(uses, made)


def _by_id(rule: Rule, *functions: object) -> dict[int, Rule]:
    return dict.fromkeys(map(id, functions), rule)


_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_READ_NOTHING = frozenset(map(id, (type, id, callable, super, object.__new__, object.__init__, functools.partial)))
_READ_NOTHING |= {id(builtins.__build_class__)}
_UNORDERED = frozenset(map(id, (len, bool, set, frozenset, any, all)))
_SHALLOW = _UNORDERED | set(map(id, (list, tuple, dict, iter, next, enumerate, zip, reversed)))
_Path = pathlib.Path
_RULES: dict[int, Rule] = {
    **_by_id(_attribute, getattr, hasattr, object.__getattribute__),
    **_by_id(lambda uses, made: uses.store(made.args[0], made.args[1], False), setattr, delattr, object.__setattr__),
    **_by_id(_subclass, isinstance, issubclass),
    **_by_id(_introspect, inspect.signature, inspect.getfullargspec, inspect.get_annotations),
    **_by_id(_introspect, typing.get_type_hints, dataclasses.fields),
    **_by_id(_variable, os.getenv),
    **_by_id(_open, open, _Path.open, _Path.read_text, _Path.read_bytes),
    **_by_id(lambda uses, made: True, print, warnings.warn),
    **_by_id(lambda uses, made: True, os.makedirs, _Path.mkdir, _Path.write_text, _Path.write_bytes),
    **_by_id(_catch_warnings, warnings.catch_warnings),
    **_by_id(lambda uses, made: uses.imported(made.args[0], ()) or True, importlib.import_module),  # type: ignore[func-returns-value]
}
