"""Find the sets whose order a trace used. Equal sets may have another order in another process.

Dynamo guards the order for a loop, but not for `list(names)` or `[*names]`. So each look at a set's members counts as a
use of their order, unless it is known here not to be one. A set of strings with a premise on its order seldom hits.
"""

import functools
import operator
import typing
from collections.abc import Hashable
from types import CodeType, MethodDescriptorType
from typing import Any

import torch

from magicache.capture.trace.reads import (
    RunningCall,
    SetRead,
    TracedCall,
    TraceReads,
    is_a,
    is_set,
    native_method,
    real_object,
    realized,
    sets_in,
)
from magicache.torch_compat.compiler.dynamo import variables
from magicache.torch_compat.compiler.protocols import Source, Variable

# Dynamo's functions, and the methods of a set, that search, count, compare, combine or rebuild it.
_UNORDERED_READERS = frozenset(
    """__init__ __contains__ __len__ __eq__ __ne__ len sq_length sq_length_impl richcompare_impl tp_richcompare_impl
    set_copy nb_or_impl nb_and_impl nb_xor_impl nb_subtract_impl nb_bool_impl bool_impl add is_python_constant
    has_new_items reconstruct""".split()
)
# They make a real set of the members, which then has the order of this process's hashes.
_MAKING_A_REAL_SET = ("as_python_constant", "debug_repr", "repr_impl", "tp_repr_impl")
# They test, compare or move a set. Dynamo may make a real one on the way, to see whether it is a constant.
_UNORDERED_INSTRUCTIONS = tuple(
    """POP_JUMP JUMP_IF TO_BOOL UNARY_NOT IS_OP COMPARE_OP CONTAINS_OP SET_ADD SET_UPDATE BINARY_SUBSCR LOAD_ STORE_FAST
    STORE_ATTR STORE_DEREF RETURN_""".split()
)
# What they make of a set does not depend on its order, unless a `key=` ranks two members alike.
_UNORDERED_FUNCTIONS = (
    *(len, bool, type, isinstance, id, hash, set, frozenset, sorted, min, max, any, all),
    *(callable, object.__new__, functools.partial, typing.cast, torch.is_tensor),
    *(getattr, hasattr, setattr, delattr, operator.getitem, operator.delitem),
    *(getattr(operator, name) for name in "contains not_ is_ is_not eq ne le lt ge gt and_ or_ xor sub".split()),
    *(operator.ior, operator.iand, operator.ixor, operator.isub),
)
# `functional_call` goes through sets of names that it has made, and its result is the same in any order.
_WITH_OWN_SETS = ("torch.nn.utils.stateless",)
_ORDERED_METHODS = ("pop", "__iter__", "__repr__")  # of a set
_PASSING_ON = ("get", "pop", "setdefault", "append", "insert", "__getitem__", "__contains__")  # of a dict or a list


def ordered_sets(reads: TraceReads) -> list[Source]:
    """Return the source of each set from outside whose order the trace used."""
    sources = (read.variable.source for read in _reads_in_order(reads))
    return [*dict.fromkeys(filter(None, sources))]


def uses_order_of_own_set(reads: TraceReads, codes: list[CodeType]) -> bool:
    """Say whether the trace went through a set that it made, in an order that follows from this process's hashes.

    Dynamo keeps such a set in the order in which it was filled. So that is only where a real set came in between.
    """
    own = [read for read in _reads_in_order(reads) if not read.variable.source]
    of_real_sets = _members_of_real_sets(reads, codes) if own else set()
    for read in own:
        members = _members(read.variable)
        if read.reader not in _MAKING_A_REAL_SET:
            members = [member for member in members if member in of_real_sets]
        if len(members) > 1:
            return True
    return False


def _reads_in_order(reads: TraceReads) -> list[SetRead]:
    traced = {id(call.args) for call in reads.calls if call.is_traced} if reads.sets else set()
    return [read for read in reads.sets if _uses_order(read) and not _is_before_tracing(read, traced)]


def _is_before_tracing(read: SetRead, traced: set[int]) -> bool:
    """Say whether Dynamo only tried an argument as a constant, and then traced the call, as it does for a dataclass."""
    is_of_a_call = read.reader == "as_python_constant" and read.instruction.startswith("CALL")
    return is_of_a_call and bool(read.calls) and id(read.calls[-1].args) in traced


def _uses_order(read: SetRead) -> bool:
    if read.module in _WITH_OWN_SETS:
        return False
    if read.reader in _UNORDERED_READERS or read.instruction.startswith(_UNORDERED_INSTRUCTIONS):
        return False
    return not any(_ignores_order(call) and _is_given(read.variable, call) for call in read.calls)


def _ignores_order(call: RunningCall) -> bool:
    function = real_object(call.callee)
    owner, name = native_method(call) or (None, "")
    holder = real_object(owner) if owner is not None else None
    if type(function) is MethodDescriptorType:
        holder, name = function.__objclass__, function.__name__
    if holder is set or holder is frozenset or (owner is not None and is_set(owner)):
        return name not in _ORDERED_METHODS
    if owner is not None and is_a(owner, (variables.ConstDictVariable, variables.BaseListVariable)):
        return name in _PASSING_ON
    return not call.kwargs and any(function is each for each in _UNORDERED_FUNCTIONS)


def _is_given(variable: Variable, call: RunningCall) -> bool:
    return any(variable is given for given in sets_in([*call.args, *_owner(call)]))


def _members_of_real_sets(reads: TraceReads, codes: list[CodeType]) -> set[object]:
    """Return the members of the sets that the trace read, and of those that Dynamo computed from other sets."""
    real: list[Any] = [value for value, _ in reads.values.values() if type(value) in (set, frozenset)]
    real += [value for code in codes for value in code.co_consts if type(value) is frozenset]
    for call in reads.calls:
        if call.is_traced or call.result is None or not is_set(call.result):
            continue
        if [*sets_in([*call.args, *_owner(call)])]:
            real.append(_members(call.result))
    return {member for members in real for member in members}


def _members(variable: Variable) -> list[object]:
    """Return the members whose hash may differ between processes."""
    members = (real_object(key.vt, default=0) for key in vars(realized(variable))["items"])
    return [member for member in members if type(member) not in (bool, int, float) and isinstance(member, Hashable)]


def _owner(call: TracedCall | RunningCall) -> list[Variable]:
    return [*(native_method(call) or ())[:1]]
