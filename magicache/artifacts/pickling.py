"""Pickle for what compiled code refers to: operators, modules, FX graphs and code objects."""

from __future__ import annotations

import functools
import io
import marshal
import os
import pickle
import sys
import types
from collections.abc import Container
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from magicache.artifacts.unpickling import NodeName, new_cell, new_function, rebuild_code, rebuild_graph
from magicache.errors import Unportable, is_fatal
from magicache.keys import devices, hidden
from magicache.keys.names import cell_values, class_name, load_module, reference
from magicache.keys.owners import Owner, owner_of
from magicache.keys.values import digest
from magicache.torch_compat import distributed, operators, private


def dumps(
    value: object, own_globals: dict[str, Any] | None = None, secrets: Container[str] = (), **known: object
) -> bytes:
    """`own_globals` is stored as a placeholder, for the dict that is given to `loads`, and `secrets` as hashes.

    `live` tensors are stored by their names, and `packed` ones as the calls that make them.
    """
    return Pickler(own_globals, secrets, **known).dumps(value)


def module_of(value: object) -> str | None:
    """The name of the module whose globals `value` is."""
    name = value.get("__name__") if type(value) is dict else None
    return name if isinstance(name, str) and getattr(sys.modules.get(name), "__dict__", None) is value else None


class Pickler(pickle.Pickler):
    def __init__(self, own_globals: dict[Any, Any] | None, secrets: Container[str] = (), **known: Any) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5)
        self.live, self.packed = known.get("live", {}), known.get("packed", {})
        self.own_globals, self.secrets = own_globals, secrets

    def dumps(self, value: object) -> bytes:
        try:
            self.dump(value)
        except Exception as error:
            if is_fatal(error) or isinstance(error, Unportable):
                raise
            raise Unportable(f"it refers to something that cannot be stored ({error})") from error
        return self.file.getvalue()

    def persistent_id(self, value: Any) -> str | None:
        if self.secrets and type(value) in (str, bytes) and os.fsdecode(value) in self.secrets:
            return f"#{digest(value)}"
        return "" if value is self.own_globals and value is not None else module_of(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return load_module, (value.__name__,)
        if isinstance(value, types.CodeType):
            bare = value.replace(co_consts=(None,) * len(value.co_consts))
            return rebuild_code, (marshal.dumps(bare), value.co_consts)
        if isinstance(value, types.CellType):
            return new_cell, (), (None, {"cell_contents": next(cell_values([value]))})
        if isinstance(value, private.OpOverload | private.OpOverloadPacket):
            return operators.load, (str(value),)
        if isinstance(value, private.HigherOrderOperator):
            return operators.higher_order, (type(value).__module__, value.name())
        if isinstance(value, fx.GraphModule):
            return rebuild_graph, _graph_parts(value)
        if isinstance(value, fx.Node):
            return NodeName, (value.name,)
        if isinstance(value, private.FakeTensor | torch.SymInt | torch.SymFloat) or type(value) is object:
            raise Unportable(f"it holds a {class_name(type(value))}, which has no meaning in another process")
        if isinstance(value, types.FunctionType) and not reference(value):
            return self._nameless(value)
        if distributed.is_group(value):
            return distributed.group_of, (distributed.labels()[value.group_name],)
        if distributed.is_mesh(value):
            make, arguments, state = value.__reduce_ex__(5)[:3]
            return make, arguments, distributed.with_group_names(state, _labelled)
        if type(value) is torch.device and devices.is_current_gpu(value):
            return devices.current_or, (value.index,)
        return self._tensor(value) if isinstance(value, torch.Tensor) else NotImplemented

    def _nameless(self, function: types.FunctionType) -> Any:
        """The program's own is found again, and one that torch has made around it is made again."""
        if name := next((name for name, live in self.live.items() if live is function), None):
            return hidden.recall_object, (name,)
        if not (function.__closure__ and owner_of(function) is Owner.TORCH):
            return NotImplemented
        return copy_of_function(function, function.__globals__)

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_mkldnn:
            _, op, args, kwargs = self.packed[torch.ops.mkldnn.data_ptr(tensor)]
            return functools.partial(op, **kwargs), tuple(args)
        for name, live in self.live.items():
            if (
                torch.is_tensor(live)
                and tensor.numel()
                and tensor.untyped_storage().data_ptr() == live.untyped_storage().data_ptr()
            ):
                if not (tensor.is_set_to(live) and tensor.dtype == live.dtype):
                    raise Unportable("it holds a view of a tensor that the program may write to")
                return hidden.recall_object, (name,)
        return NotImplemented


class _GroupName:
    """See Note [Group labels]."""

    def __init__(self, label: str) -> None:
        self.label = label

    def __reduce__(self) -> tuple[Any, ...]:
        return distributed.name_of, (self.label,)


def _labelled(name: object) -> object:
    return _GroupName(distributed.labels()[name]) if type(name) is str and name in distributed.labels() else name


def _arguments(node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if (position := operators.group_position(node.target)) is None:
        return node.args, dict(node.kwargs)
    args = tuple(_labelled(value) if index == position else value for index, value in enumerate(node.args))
    return args, {name: _labelled(value) if name == "group_name" else value for name, value in node.kwargs.items()}


class FunctionByValue:
    """Pickles as a copy of `function` with `scope` for its globals, so that its module need not be imported."""

    def __init__(self, function: types.FunctionType, scope: dict[str, Any]) -> None:
        self.reduced = copy_of_function(function, scope)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


def copy_of_function(function: types.FunctionType, scope: object, attributes: object = None) -> tuple[Any, ...]:
    """For pickle. An FX graph calls a function by its module and its name."""
    parts = (function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    slots = {"__kwdefaults__": function.__kwdefaults__, "__module__": function.__module__}
    return new_function, parts, (attributes or None, slots)


def _graph_parts(module: fx.GraphModule) -> tuple[Any, ...]:
    nodes = [(node.name, node.op, node.target, *_arguments(node)) for node in module.graph.nodes]
    attributes = {path: attrgetter(path)(module) for _, op, path, _, _ in nodes if op in ("get_attr", "call_module")}
    meta = {name: value for name, value in module.meta.items() if name == private.CHECKPOINT_CONTEXT}
    return nodes, attributes, type(private.codegen_of(module)), meta
