"""Copy a frame into a new process, with placeholders for its tensors.

The copy need not be perfect: where it differs in a way that counts, the server's check turns its variant down.
"""

from __future__ import annotations

import functools
import inspect
import io
import pickle
import sys
import types
from typing import Any

import cloudpickle
import torch

from magicache.cpython.names import load_module
from magicache.keys import process_state
from magicache.runtime.weightless import Layout, Placeholders
from magicache.state.owners import Owner, owner_of_module
from magicache.torch_compat import frame_hook, tensors
from magicache.torch_compat.protocols import Frame

_SCALARS = (bool, int, float, str, type(None))
_placeholders = Placeholders()


def dumps(frame: Frame, order: object) -> bytes:
    """Pickle the frame and the state of this process.

    `order` goes with them, so it may refer to the frame's tensors.
    """
    users = {name: getattr(module, "__dict__", {}) for name, module in [*sys.modules.items()] if _is_users(name)}
    # Importing one of these would build the model or start the server, so what is needed of them is copied.
    scripts = {name for name, scope in users.items() if name == "__main__" or any(map(_is_model, [*scope.values()]))}
    scalars = {
        module: {name: value for name, value in [*scope.items()] if type(value) in _SCALARS}
        for module, scope in users.items()
    }
    file = io.BytesIO()
    pickler = _Pickler(file, scripts)
    pickler.dump((scripts, process_state.setters()))
    pickler.dump((_call_of(frame), order, id(frame.f_code) in frame_hook.entry_codes))
    pickler.dump((scalars, [*pickler.definitions]))
    return file.getvalue()


def loads(data: bytes) -> tuple[functools.partial[Any], Any]:
    """Make this process like the server. Return the call that starts the frame, and the order."""
    unpickler = _Unpickler(io.BytesIO(data))
    scripts, setters = unpickler.load()
    for name in scripts:
        sys.modules.setdefault(name, types.ModuleType(name))
    for setter in setters:
        setter()
    call, order, is_entry = unpickler.load()
    scalars, definitions = unpickler.load()
    for name in scalars.keys() & sys.modules.keys():
        vars(sys.modules[name]).update(scalars[name])
    for module, name, value in definitions:
        setattr(sys.modules[module], name, value)
    if is_entry:
        frame_hook.entry_codes[id(call.func.__code__)] = call.func.__code__
    return call, order


def _is_users(module: str) -> bool:
    return owner_of_module(module) is Owner.USER and "__file__" in getattr(sys.modules.get(module), "__dict__", ())


def _is_model(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module)


def _call_of(frame: Frame) -> functools.partial[Any]:
    code, values = frame.f_code, frame.f_locals
    names = inspect.getargs(code)
    positional, keyword_only = names.args[: code.co_argcount], names.args[code.co_argcount :]
    args = [values[name] for name in positional] + [*values.get(names.varargs or "", ())]
    kwargs = {name: values[name] for name in keyword_only} | values.get(names.varkw or "", {})
    function = types.FunctionType(code, frame.f_globals, None, None, frame.closure)
    return functools.partial(function, *args, **kwargs)


def _placeholder(layout: Layout) -> torch.Tensor:
    return _placeholders.make(layout)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, scripts: set[str]) -> None:
        super().__init__(file)
        self._scripts = scripts
        self._scopes = {id(vars(module)): name for name, module in [*sys.modules.items()] if inspect.ismodule(module)}
        self._scopes[id(vars(sys.modules["__main__"]))] = "__main__"
        self.definitions: list[tuple[str, str, object]] = []  # what was copied of the scripts, by its name there

    def persistent_id(self, value: object) -> str | None:
        return self._scopes.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            state = tensors.own_attributes(value) or None
            return _placeholder, (Layout.of(value, value.device),), state, None, None, _set_attributes
        if hasattr(cls, "reduce_for_child_process"):  # see Note [Saving a wrapper]
            return value.reduce_for_child_process()
        if cls is types.FunctionType or issubclass(cls, type):
            return self._definition(value)
        if cls.__module__ in ("_thread", "socket", "_asyncio"):  # no trace looks into these, and they cannot be copied
            return object, ()
        return super().reducer_override(value)

    def _definition(self, value: Any) -> Any:
        is_function = type(value) is types.FunctionType
        if value.__module__ in self._scripts:
            if getattr(sys.modules[value.__module__], name := value.__name__, None) is value:
                self.definitions.append((value.__module__, name, value))
            by_value = self._dynamic_function_reduce if is_function else cloudpickle.cloudpickle._dynamic_class_reduce
            reduced = by_value(value)
        else:
            reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return reduced
        module = is_function and self._scopes.get(id(value.__globals__))
        if not module:
            return reduced
        # cloudpickle would give the function globals of its own. It needs its module's, as in the server.
        make, (code, _, *rest), (attributes, slots), *setting = reduced
        if module not in self._scripts:  # importing it brings all globals but those installed for compiled code
            slots["__globals__"] = {name: each for name, each in slots["__globals__"].items() if name[:2] == "__"}
        return make, (code, value.__globals__, *rest), (attributes, slots), *setting


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, module: str) -> dict[str, Any]:
        return vars(load_module(module))
