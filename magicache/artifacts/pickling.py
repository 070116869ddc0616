"""Pickle what compiled code refers to: operators, modules, FX graphs and code objects."""

from __future__ import annotations

import functools
import io
import marshal
import os
import pickle
import sys
import types
from collections.abc import Collection
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from magicache.artifacts.unpickling import HASHED, NodeName, last, new_cell, new_function, rebuild_code, rebuild_graph
from magicache.cpython.names import class_name, home, load_module, reference
from magicache.cpython.wrappers import cell_values
from magicache.errors import Unportable, is_fatal
from magicache.fingerprint import hidden
from magicache.fingerprint.hidden import Text
from magicache.state import devices, distributed, dtensor, meshes, operators
from magicache.state.owners import Owner, owner_of
from magicache.torch_compat import private


def dumps(value: object) -> bytes:
    return Pickler(None).dumps(value)


def module_of(value: object) -> str | None:
    """Return the name of the module whose globals are `value`, or None if there is no such module."""
    name = value.get("__name__") if type(value) is dict else None
    return name if isinstance(name, str) and getattr(sys.modules.get(name), "__dict__", None) is value else None


class Pickler(pickle.Pickler):
    def __init__(self, own_globals: dict[Any, Any] | None, secrets: Collection[str] = (), **known: Any) -> None:
        """Make a pickler that stores `secrets` as hashes, and `own_globals` as a placeholder that `loads` fills.

        `live` tensors are stored by their names, and `packed` ones as the calls that make them. `class_source` gives
        the number of the source that leads to a class, by which one that has no name is stored.
        """
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5)
        self.live, self.packed = known.get("live", {}), known.get("packed", {})
        self.class_source = known.get("class_source", lambda cls: None)
        self.own_globals, self.secrets = own_globals, secrets
        self.hashed: set[Text] = set()  # the secrets that it has met, which a load has to recall

    def dumps(self, value: object) -> bytes:
        try:
            self.dump(value)
        except Exception as error:
            if is_fatal(error) or isinstance(error, Unportable):
                raise
            raise Unportable(f"it refers to something that cannot be stored ({error})") from error
        return self.file.getvalue()

    def persistent_id(self, value: Any) -> Any:
        if self.secrets and type(value) in (str, bytes):
            return self._hidden(value)
        if isinstance(value, type) and (source := self.class_source(value)) is not None and not reference(value):
            return source
        return "" if value is self.own_globals and value is not None else module_of(value)

    def _hidden(self, text: Text) -> Any:
        """Return the hash of a secret, or the pieces of source code that quotes one. See Note [Hidden text]."""
        if os.fsdecode(text) in self.secrets:
            self.hashed.add(text)
            return HASHED + hidden.hash_of(text)
        for secret in sorted(self.secrets) if isinstance(text, str) else ():
            if repr(secret) in text:
                return [secret, *text.split(repr(secret))]  # type: ignore[arg-type]
        return None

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
        if (real := meshes.real_mesh_or_group(value)) is not None and real is not value:
            return last, (real,)
        if distributed.is_group(value):
            return distributed.group_of, (distributed.labels()[value.group_name],)
        if meshes.is_mesh(value):
            return meshes.find, (meshes.describe(value), meshes.recipe_for(value))
        if dtensor.is_tensor_meta(value):
            return type(value), dtensor.with_example_sizes(value)
        if type(value) is torch.device and devices.is_current_gpu(value):
            return devices.current_or, (value.index,)
        return self._tensor(value) if isinstance(value, torch.Tensor) else NotImplemented

    def _nameless(self, function: types.FunctionType) -> Any:
        """Reduce a function that cannot be imported by name.

        One of the program's own is found again at load. A closure that torch has made around it is rebuilt.
        """
        if name := next((name for name, live in self.live.items() if live is function), None):
            return hidden.recall_object, (name,)
        if private.is_dynamo(home(function)) and _does_nothing(function.__code__):
            return type, (None,)  # Dynamo's bytecode calls such a function to take a NULL off the stack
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


def _does_nothing(code: types.CodeType) -> bool:
    nothing = (lambda: None).__code__
    return (code.co_code, code.co_consts, code.co_argcount) == (nothing.co_code, nothing.co_consts, 0)


class LoadedAfter:
    """Pickles as `value`. Reading it first imports the modules and finds the operators that are `needed`."""

    def __init__(self, needed: list[object], value: object) -> None:
        self.needed, self.value = needed, value

    def __reduce__(self) -> tuple[Any, ...]:
        return last, (*self.needed, self.value)


class _GroupName:
    """Pickles as the name that a process group has in the process that loads it. See Note [Group labels]."""

    def __init__(self, label: str) -> None:
        self.label = label

    def __reduce__(self) -> tuple[Any, ...]:
        return distributed.name_of, (self.label,)


def _labelled(name: object) -> object:
    return _GroupName(distributed.labels()[name]) if type(name) is str and name in distributed.labels() else name


class FunctionByValue:
    """Pickles as a copy of `function` with `scope` for its globals, so that its module need not be imported."""

    def __init__(self, function: types.FunctionType, scope: dict[str, Any]) -> None:
        self.reduced = copy_of_function(function, scope)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


def copy_of_function(function: types.FunctionType, scope: object, attributes: object = None) -> tuple[Any, ...]:
    """Return the value of `__reduce__` that copies a function.

    The copy keeps its module and its name, since an FX graph calls a function by those.
    """
    parts = (function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    slots = {"__kwdefaults__": function.__kwdefaults__, "__module__": function.__module__}
    return new_function, parts, (attributes or None, slots)


def node_names(graph: fx.Graph) -> dict[fx.Node, str]:
    """Return the name to store for each node. Dynamo names an input after its source, whose keys may be secrets."""
    names = {node: node.name for node in graph.nodes}
    for number, node in enumerate(graph.find_nodes(op="placeholder")):
        if "val" not in node.meta:  # a node with "val" was named by AOTAutograd
            names[node] = f"graph_input_{number}"
    return names


def _graph_parts(module: fx.GraphModule) -> tuple[Any, ...]:
    names = node_names(module.graph)
    nodes = []
    for node, name in names.items():
        args, kwargs = fx.map_arg(operators.with_group_replaced(node, _labelled), lambda used: NodeName(names[used]))
        nodes.append((name, node.op, name if node.op == "placeholder" else node.target, args, kwargs))
    attributes = {path: attrgetter(path)(module) for _, op, path, _, _ in nodes if op in ("get_attr", "call_module")}
    meta = {name: value for name, value in module.meta.items() if name == private.CHECKPOINT_CONTEXT}
    return nodes, attributes, type(private.codegen_of(module)), meta
