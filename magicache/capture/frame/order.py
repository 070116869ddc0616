"""The sets whose order a trace used. Equal sets may have another order in another process.

Dynamo guards it for a loop, but not for `list(names)` or `[*names]`. A set of strings with a premise on its
order seldom hits, so one that is only searched gets none.
"""

import functools
import operator
import typing
from collections.abc import Iterable
from typing import Any

import torch

from magicache.torch_compat.compiler.dynamo import variables
from magicache.torch_compat.compiler.reads import (
    Call,
    Reads,
    is_a,
    is_set,
    native_method,
    real_object,
    realized,
    sets_in,
)

# What they make of a set does not depend on its order, unless a `key=` ranks two members alike.
_BLIND_TO_ORDER = (
    *(len, bool, type, isinstance, id, hash, set, frozenset, sorted, min, max, any, all),
    *(callable, object.__new__, functools.partial, typing.cast, torch.is_tensor),
    *(getattr, hasattr, setattr, delattr, operator.getitem, operator.delitem),
    *(getattr(operator, name) for name in "contains not_ is_ is_not eq ne le lt ge gt and_ or_ xor sub".split()),  # noqa: SIM905
)
# They go through a set, but leave one within a list as it is.
_ONE_LEVEL_DEEP = (list, tuple, iter, next, reversed, enumerate, zip, operator.add)
_PASSING_ON = ("get", "pop", "setdefault", "append", "insert", "__getitem__", "__contains__")  # of a dict or a list


def ordered_sets(reads: Reads) -> list[Any]:
    """Their sources, each once."""
    given = (variable for call in reads.calls if not call.is_traced for variable in _read_in_order(call))
    sets = filter(is_set, map(realized, (*given, *reads.unpacked)))
    return [*dict.fromkeys(variable.source for variable in sets if variable.source)]


def _read_in_order(call: Call) -> Iterable[Any]:
    """A call that is not known here may go through any set in its arguments, as `dict([pair])` does."""
    function, (owner, name) = real_object(call.callee), native_method(call) or (None, "")
    arguments = (*call.args, *call.kwargs.values())
    if owner is not None and is_set(owner):
        return [owner] * (name == "pop")
    if name in _PASSING_ON and _is_builtin_container(owner):
        return ()
    if not call.kwargs and any(function is blind for blind in _BLIND_TO_ORDER):
        return ()
    return arguments if any(function is shallow for shallow in _ONE_LEVEL_DEEP) else sets_in(arguments)


def _is_builtin_container(variable: Any) -> bool:
    return is_a(variable, variables.ConstDictVariable) or is_a(variable, variables.BaseListVariable)
