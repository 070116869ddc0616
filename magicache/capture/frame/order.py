"""The sets whose order a trace used. Equal sets may have another order in another process.

Dynamo guards it for a loop, but not for `list(names)` or `[*names]`. A set of strings with a premise on its
order seldom hits, so one that is only searched gets none.
"""

import functools
import operator
import typing
from collections.abc import Hashable, Iterable
from types import CodeType, MethodDescriptorType
from typing import Any

import torch

from magicache.torch_compat import private
from magicache.torch_compat.compiler.dynamo import variables
from magicache.torch_compat.compiler.protocols import Source, Variable
from magicache.torch_compat.compiler.reads import (
    TracedCall,
    TraceReads,
    is_a,
    is_set,
    native_method,
    real_object,
    realized,
    sets_in,
)

# What they make of a set does not depend on its order, unless a `key=` ranks two members alike.
_BLIND = (
    *(len, bool, type, isinstance, id, hash, set, frozenset, sorted, min, max, any, all),
    *(callable, object.__new__, functools.partial, typing.cast, torch.is_tensor),
    *(getattr, hasattr, setattr, delattr, operator.getitem, operator.delitem),
    *(getattr(operator, name) for name in "contains not_ is_ is_not eq ne le lt ge gt and_ or_ xor sub".split()),
)
_BLIND_TO_ORDER = frozenset(map(id, _BLIND))
# They go through a set, but leave one within a list as it is.
_ONE_LEVEL_DEEP = frozenset(map(id, (list, tuple, iter, next, reversed, enumerate, zip, operator.add)))
_IN_ORDER = ("pop", "__iter__", "__repr__")  # the methods of a set that show its order
_PASSING_ON = ("get", "pop", "setdefault", "append", "insert", "__getitem__", "__contains__")  # of a dict or a list


def ordered_sets(reads: TraceReads) -> list[Source]:
    """Their sources, each once."""
    given = (variable for call in reads.calls if not call.is_traced for variable in _read_in_order(call))
    sets = filter(is_set, map(realized, (*given, *reads.unpacked)))
    return [*dict.fromkeys(variable.source for variable in sets if variable.source)]


def uses_order_of_own_set(reads: TraceReads, codes: list[CodeType]) -> bool:
    """Whether the trace went through a set that it made, in an order that follows from this process's hashes.

    Dynamo keeps such a set in the order in which it was filled. So that is only where it was filled from a real set.
    """
    real: list[Any] = [value for value, _ in reads.values.values() if type(value) in (set, frozenset)]
    real += [value for code in codes for value in code.co_consts if type(value) is frozenset]
    natives = [call for call in reads.calls if not call.is_traced]
    made = [(call, call.result) for call in natives if call.result is not None and is_set(call.result)]
    real += [_members(result) for call, result in made if [*sets_in([*call.args, *_owner(call)])]]
    unordered = {member for members in real for member in members}
    given = [(variable, True) for variable in reads.unpacked]
    for call in (call for call in reads.calls if not private.is_dynamo(call.caller)):  # not within its polyfills
        if not (call.is_traced and is_a(call.callee, variables.functions.BaseUserFunctionVariable)):
            keeps_order = call.is_traced or id(real_object(call.callee)) in _ONE_LEVEL_DEEP
            given += [(variable, keeps_order) for variable in _read_in_order(call)]
    for variable, keeps_order in given:
        members = _members(variable) if is_set(variable) and not realized(variable).source else []
        if sum(member in unordered or not keeps_order for member in members) > 1:
            return True
    return False


def _members(variable: Variable) -> list[object]:
    """Those whose hash may differ between processes."""
    members = (real_object(key.vt, default=0) for key in vars(realized(variable))["items"])
    return [member for member in members if type(member) not in (bool, int, float) and isinstance(member, Hashable)]


def _owner(call: TracedCall) -> list[Variable]:
    return [*(native_method(call) or ())[:1]]


def _read_in_order(call: TracedCall) -> Iterable[Variable]:
    """A call that is not known here may go through any set in its arguments, as `dict([pair])` does."""
    function, (owner, name) = real_object(call.callee), native_method(call) or (None, "")
    arguments = (*call.args, *call.kwargs.values())
    holder = real_object(owner) if owner is not None else None
    if type(function) is MethodDescriptorType:
        holder, name = function.__objclass__, function.__name__
    if holder is set or holder is frozenset:
        return call.args[:1] if name in _IN_ORDER else ()
    if owner is not None and is_set(owner):
        return [owner] if name in _IN_ORDER else ()
    if name in _PASSING_ON and owner is not None and _is_builtin_container(owner):
        return ()
    if not call.kwargs and id(function) in _BLIND_TO_ORDER:
        return ()
    return arguments if id(function) in _ONE_LEVEL_DEEP else sets_in(arguments)


def _is_builtin_container(variable: Variable) -> bool:
    return is_a(variable, variables.ConstDictVariable) or is_a(variable, variables.BaseListVariable)
