"""Read what `pickling` wrote. Its pickles call the functions here by name."""

from __future__ import annotations

import io
import marshal
import pickle
import types
from collections.abc import Sequence
from typing import Any

from torch import fx

from magicache.cpython.names import load_module, script_as_module
from magicache.fingerprint import hidden

HASHED = "#"  # before the hash of a string. See Note [Hidden text]
KEPT = "="  # before the name of an object that a premise has found


def loads(data: bytes, own_globals: dict[Any, Any] | None = None, values: Sequence[object] = ()) -> Any:
    """Unpickle `data`, with `own_globals` in place of the globals that were stored as a placeholder.

    `values` has what each source of the variant's premises has led to.
    """
    return _Unpickler(io.BytesIO(data), own_globals, values).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, own_globals: dict[Any, Any] | None, values: Sequence[object]) -> None:
        super().__init__(file)
        self.own_globals, self.values = own_globals, values

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class("__main__" if module == script_as_module() else module, name)

    def persistent_load(self, name: str | int | list[str]) -> Any:
        if isinstance(name, int):
            return self.values[name]
        if isinstance(name, list):  # a secret, and the pieces of source code between its quotations
            return repr(name[0]).join(name[1:])
        if name.startswith(HASHED):
            return hidden.recall(name[1:])
        if name.startswith(KEPT):
            return hidden.recall_object(name[1:])
        return vars(load_module(name)) if name else self.own_globals


def last(*values: Any) -> Any:
    """Return the last argument. A pickle passes the others only so that they are loaded first."""
    return values[-1]


def new_function(*parts: Any) -> types.FunctionType:
    return types.FunctionType(*parts)


def new_cell() -> types.CellType:
    return types.CellType()


class NodeName(str):
    pass


def rebuild_graph(nodes: list[Any], attributes: dict[str, Any], codegen: type, meta: dict[str, Any]) -> Any:
    """Make a GraphModule from the parts that `pickling` took from one."""
    graph = fx.Graph()
    graph.set_codegen(codegen())
    made: dict[str, fx.Node] = {}
    for name, op, target, *arguments in nodes:
        args, kwargs = fx.node.map_aggregate(arguments, lambda a: made[a] if isinstance(a, NodeName) else a)
        made[name] = graph.create_node(op, target, tuple(args), dict(kwargs), name=name)
    module = fx.GraphModule(attributes, graph)
    module.meta.update(meta)
    return module


def rebuild_code(bare: bytes, constants: tuple[object, ...]) -> types.CodeType:
    return marshal.loads(bare).replace(co_consts=constants)
