"""Look at Dynamo's variables and sources without making Dynamo trace or guard anything."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import fx

from magicache.capture.graph import nodes
from magicache.capture.trace.reads import TraceReads, real_object, realized
from magicache.torch_compat import private
from magicache.torch_compat.compiler.dynamo import ChainedSource, variables
from magicache.torch_compat.compiler.protocols import Source, Variable

UNKNOWN = object()
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LAST_NAME = re.compile(r"(\w*)\W*$")


def is_variable(value: object) -> TypeGuard[Variable]:
    return issubclass(type(value), variables.VariableTracker)


def built_from(variable: Variable, reads: TraceReads) -> Any:
    """Return the real value from which Dynamo built a variable that has a source, or else UNKNOWN."""
    if not variable.is_realized():
        return real_object(variable, UNKNOWN) if variable.source else UNKNOWN
    layers = _layers_of(variable.source) if variable.source else ()
    return next((reads.values[source][0] for source in layers if source in reads.values), UNKNOWN)


def object_of(variable: Variable, reads: TraceReads) -> Any:
    """Return the real object that a variable stands for, or None if it has none."""
    value = built_from(variable, reads)
    return real_object(variable) if value is UNKNOWN else value


def node_of(variable: Variable) -> fx.Node | None:
    """Return the node of a tensor or of a symbolic number, or None for any other variable."""
    return getattr(vars(variable).get("proxy"), "node", None)


def owner_of(method: Variable) -> tuple[str, Variable]:
    """Return the field of a bound method's variable that holds its object, and that object's variable."""
    field = "obj" if "obj" in vars(method) else "im_self"  # the second from torch 2.16
    return field, realized(vars(method)[field])


def is_plain_value_of_a_node(variable: Variable) -> bool:
    """Say whether this is a tensor or a symbolic number that Dynamo would make from its node alone."""
    return type(variable) in (variables.TensorVariable, variables.SymNodeVariable) and node_of(variable) is not None


def held_by(variable: Variable) -> list[Variable]:
    """Return the variables in the fields of a variable, such as the items of a list or the owner of a method."""
    found, pending = [], list(vars(variable).values())
    while pending:
        value = pending.pop()
        if is_variable(value):
            found.append(realized(value))
        elif isinstance(value, dict):
            pending += [*(getattr(key, "vt", None) for key in value), *value.values()]
        elif isinstance(value, list | tuple):
            pending += value
    return found


def reached_from(starts: Iterable[Variable], is_opened: Callable[[Variable], bool]) -> Iterator[Variable]:
    """Yield these variables, and all that lies in those for which `is_opened` holds."""
    pending, seen = [realized(variable) for variable in starts], set()
    while pending:
        variable = pending.pop()
        if id(variable) not in seen:
            seen.add(id(variable))
            yield variable
            pending += held_by(variable) if is_opened(variable) else ()


def is_told_by_traits(node: fx.Node) -> bool:
    """Say whether a trace can learn no more about the value of a node than `traits_of` has."""
    value = nodes.example(node)
    if isinstance(value, _SYMBOLS):
        return True
    if not private.is_plain_fake(value) or value.layout != torch.strided or value.is_nested:
        return False
    return value.constant is None and value.item_memo is None  # or the trace may have taken its value


def traits_of(node: fx.Node) -> object:
    """Return the traits of the fake value of a node. Equal sizes must also have equal symbols."""
    value = nodes.example(node)
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return _formula(value) if isinstance(value, _SYMBOLS) else None
    geometry = [_formula(size) for size in (*value.shape, *value.stride(), value.storage_offset())]
    flags = (value.requires_grad, value.is_leaf, value.is_inference(), value.is_conj(), value.is_neg())
    return value.dtype, value.device, geometry, flags, private.is_view(value), isinstance(value, torch.nn.Parameter)


def state_of(variable: Variable) -> object:
    """Return the node and the traits of a tensor or a symbol, or None for any other variable."""
    node = node_of(realized(variable))
    return node and (node, traits_of(node))


def _formula(size: Any) -> object:
    return size.node.expr if isinstance(size, _SYMBOLS) else size


def bare(source: Source) -> Source:
    """Return a source without the layers around it that only say what kind of object it leads to."""
    return [*_layers_of(source)][-1]


def _layers_of(source: Source) -> Iterator[Source]:
    return itertools.takewhile(lambda base: base.name == source.name, bases_of(source))


def bases_of(source: Source) -> Iterator[Source]:
    """Yield a source and each one that it goes on from, the nearest first."""
    yield source
    while isinstance(source, ChainedSource):
        source = source.base
        yield source


def last_name(source: Source) -> str:
    """Return the attribute or the key with which a source ends."""
    found = _LAST_NAME.search(source.name)
    return found[1] if found else ""


def is_under(source: Source | None, root: Source) -> bool:
    """Say whether a source is `root`, or goes on from it."""
    return source is not None and root.name in source.name and root in bases_of(source)


class Move:
    """Turns each source under one root into the same source under another."""

    def __init__(self, first: Source, second: Source) -> None:
        self.first, self.second = bare(first), bare(second)
        self._moved: dict[Source, Source] = {self.first: self.second}

    def __call__(self, source: Source) -> Source:
        if not isinstance(source, ChainedSource):
            return self._moved.get(source, source)
        if source not in self._moved:
            fields = {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
            inner = {name: self(value) for name, value in fields.items() if isinstance(value, ChainedSource)}
            self._moved[source] = dataclasses.replace(source, **inner | {"base": self(source.base)})
        return self._moved[source]


def moved(source: Source, moves: list[Move]) -> Source:
    """Return a source as the first move that applies to it turns it, or else the source itself."""
    return next((move(source) for move in moves if is_under(source, move.first)), source)
