"""Tell what each variable of a recorded block is to another block.

self.weight            # own: each block has another
hidden_states          # given: each call of a block has another
(q, k, v)              # made by the block
mask, self.config      # outer: any block gets this very variable
self.layer_idx         # differs
"""

from __future__ import annotations

import functools
import inspect
import operator

import torch

from magicache.capture.trace.reads import TracedCall, is_a, native_method, real_object, realized
from magicache.capture.trace.stamping import values
from magicache.capture.trace.stamping.matching import Match
from magicache.capture.trace.stamping.recording import Origin
from magicache.capture.trace.stamping.values import UNKNOWN
from magicache.torch_compat.compiler.dynamo import variables
from magicache.torch_compat.compiler.protocols import Source, Variable

# What these give for an object follows from its class and its parts, and not from which object it is.
_BLIND_TO_IDENTITY = (
    *(getattr, setattr, hasattr, isinstance, type, callable, super, bool, len, iter, next, zip, enumerate, reversed),
    *(list, tuple, dict, functools.partial, inspect.signature),
    *(operator.getitem, operator.setitem, operator.contains, operator.is_, operator.is_not, operator.not_),
)
_CONTAINERS = (variables.ConstDictVariable, variables.BaseListVariable)


class Roles:
    """Sorts the variables of a recording, for blocks that match it in one way."""

    def __init__(self, match: Match) -> None:
        self._pairing, self._reads, self._made = match.pairing, match.reads, match.recording.made
        self._arguments = set(match.variables)
        self.roots = [move.first for move in match.moves]
        self.returned: set[int] = set()  # the ids of the tensors and symbols that traced calls gave

    def is_own(self, variable: Variable) -> bool:
        return id(values.object_of(variable, self._reads)) in self._pairing.own

    def is_given(self, variable: Variable) -> bool:
        """Say whether another block gets another in its place, as an argument or as the result of a traced call."""
        return id(variable) in self._arguments or id(variable) in self.returned

    def is_made_by_block(self, variable: Variable) -> bool:
        """Say whether a variable was made during the block's trace, and is not just Dynamo's view of a real object."""
        is_tracked = variable.source is not None and variable.mutation_type is not None
        is_built = values.built_from(variable, self._reads) is not UNKNOWN
        return id(variable) in self._made and not (is_built or is_tracked)

    def is_outer(self, variable: Variable) -> bool:
        """Say whether any block would get this very variable, or an equal constant in its own place."""
        return not (self.is_made_by_block(variable) or self.is_own(variable) or self.is_given(variable))

    def differs(self, variable: Variable) -> bool:
        """Say whether this is one of the scalars in which the blocks differ."""
        if not (self._pairing.differing and variable.source and self.is_under_a_root(variable.source)):
            return False
        return values.last_name(variable.source) in self._pairing.differing

    def is_outer_origin(self, origin: Origin) -> bool:
        if values.is_variable(origin):
            return self.is_outer(realized(origin))
        return not self.is_under_a_root(origin)  # type: ignore[arg-type]

    def is_under_a_root(self, source: Source | None) -> bool:
        return any(values.is_under(source, root) for root in self.roots)

    def is_built_under_a_root(self, variable: Variable) -> bool:
        return self.is_under_a_root(variable.source) and values.built_from(variable, self._reads) is not UNKNOWN

    def is_blind_to_identity(self, call: TracedCall) -> bool:
        """Say whether a call that Dynamo answered itself would give the same for another block's objects."""
        if call.caller == "inspect":  # which takes the id of a function only to notice a circle
            return True
        function = real_object(call.callee)
        given = [*values.reached_from([call.callee, *call.args, *call.kwargs.values()], self.is_made_by_block)]
        if function is id or function is hash:
            return not any(self.is_own(each) or self.is_given(each) or values.node_of(each) for each in given)
        owns = (values.object_of(variable, self._reads) for variable in given if self.is_own(variable))
        if all(isinstance(value, torch.Tensor) or _holds_only_values(value) for value in owns):
            return True
        if method := native_method(call):
            return is_a(method[0], _CONTAINERS) and method[1] not in ("__repr__", "__str__")
        is_passed_on = is_a(call.callee, variables.FunctoolsPartialVariable)  # and that call is judged itself
        return is_passed_on or any(function is other for other in _BLIND_TO_IDENTITY)


def _holds_only_values(value: object) -> bool:
    """Say whether this is a list or a tuple of numbers, strings and tensors, such as the shape of a layer norm."""
    kinds = (bool, int, float, str, type(None), torch.Tensor)
    return isinstance(value, list | tuple) and all(isinstance(item, kinds) for item in value)
