"""The sets whose order a trace used. Equal sets may have another order in another process.

Dynamo guards it for a loop, but not for `list(names)` or `[*names]`. A set of strings with a premise on its
order seldom hits, so one that is only searched gets none.
"""

import operator
from collections.abc import Iterator
from typing import Any

from magicache.torch_compat.compiler.reads import Call, Reads, is_set, native_method, real_object, realized, sets_in

# What they make of a set does not depend on its order, unless a `key=` ranks two members alike.
_BLIND_TO_ORDER = (
    *(len, bool, type, isinstance, id, hash, set, frozenset, sorted, min, max, any, all),
    *(getattr, hasattr, setattr, delattr),
    *(getattr(operator, name) for name in "contains not_ is_ is_not eq ne le lt ge gt and_ or_ xor sub".split()),  # noqa: SIM905
)


def ordered_sets(reads: Reads) -> list[Any]:
    """Their sources, each once."""
    given = (variable for call in reads.calls if not call.is_traced for variable in _read_in_order(call))
    sets = (*sets_in(given), *filter(is_set, map(realized, reads.unpacked)))
    return [*dict.fromkeys(variable.source for variable in sets if variable.source)]


def _read_in_order(call: Call) -> Iterator[Any]:
    function, (owner, name) = real_object(call.callee), native_method(call) or (None, "")
    if owner is not None and is_set(owner):
        yield from [owner] * (name == "pop")
    elif call.kwargs or not any(function is blind for blind in _BLIND_TO_ORDER):
        yield from (*call.args, *call.kwargs.values())
