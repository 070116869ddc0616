"""Decide whether a call of one block is like the recorded call of another, and what stands for what in the two."""

from __future__ import annotations

from torch import fx

from magicache.capture.graph import nodes
from magicache.capture.trace.reads import is_a, real_object, realized
from magicache.capture.trace.stamping import values
from magicache.capture.trace.stamping.pairing import Pairing
from magicache.capture.trace.stamping.recording import Call, Recording
from magicache.capture.trace.stamping.values import UNKNOWN, Move
from magicache.torch_compat.compiler.dynamo import variables
from magicache.torch_compat.compiler.protocols import Variable

SEQUENCES = (variables.TupleVariable, variables.ListVariable)


class Match:
    """What stands in a second block for the objects, sources, variables and nodes of the recorded one."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.reads = recording, recording.trace.reads
        self.pairing = Pairing()
        self.moves: list[Move] = []  # of the block itself, and of each argument such as `caches[i]`
        self.variables: dict[int, Variable] = {}  # by the id of a recorded one, if another stands for it
        self.nodes: dict[fx.Node, fx.Node] = {}
        self.shared: list[Variable] = []  # the tensors and symbols that both blocks were given

    def add_call(self, call: Call) -> bool:
        """Match the second block and its arguments. Say whether they are like the recorded ones."""
        block = self.recording.block
        if call.mode != block.mode or len(call.args) != len(block.args) or [*call.kwargs] != [*block.kwargs]:
            return False
        pairs = zip(block.given, call.given, strict=True)
        return all(self.add(first, second) for first, second in pairs) and not self._has_written_parts()

    def add(self, first: Variable, second: Variable) -> bool:
        """Match two variables, and say whether they are alike."""
        first = realized(first)
        second = second.realize() if first.is_realized() else realized(second)  # as a trace of the block would
        if id(first) in self.variables:
            return realized(self.variables[id(first)]) is second
        if first is second:
            return self._add_shared(first)
        if any(second is realized(other) for other in self.variables.values()):
            return _is_constant(first) and self._add_constants(first, second)
        self.variables[id(first)] = second
        writes = self.recording.writes
        if values.node_of(first) and values.node_of(second):
            is_unwritten = not (writes.is_written(first) or writes.is_written(second))
            return is_unwritten and self._add_nodes(first, second) and self._add_tensors(first, second)
        if first.source and second.source:
            return self._add_real_values(first, second)
        if first.source or second.source or type(first) is not type(second):
            return False
        if _is_constant(first):
            return self._add_constants(first, second)
        return not writes.is_written(first, self.recording.block.began) and self._add_items(first, second)

    def add_input(self, first: Variable, second: Variable) -> bool:
        """Match what Dynamo has built from two real objects that are paired already."""
        if first is second:
            return values.node_of(first) is None or self._add_shared(first)
        is_known = self.variables.setdefault(id(first), second).realize() is second
        return is_known and values.node_of(first) is not None and self._add_nodes(first, second)

    def _add_shared(self, variable: Variable) -> bool:
        """Note the tensors and symbols in a variable that both blocks have."""
        for each in values.reached_from([variable], lambda each: real_object(each) is None):
            if node := values.node_of(each):
                self.shared.append(each)
                if self.nodes.setdefault(node, node) is not node:
                    return False
        return True

    def _add_nodes(self, first: Variable, second: Variable) -> bool:
        if not (values.is_plain_value_of_a_node(first) and type(second) is type(first)):
            return False
        node, other = values.node_of(first), values.node_of(second)
        assert node and other
        # A trace can ask whether two tensors are one.
        examples = [(nodes.example(old), nodes.example(new)) for old, new in self.nodes.items()]
        pair = (nodes.example(node), nodes.example(other))
        is_one_to_one = all((old is pair[0]) == (new is pair[1]) for old, new in examples)
        is_tensor = type(first) is variables.TensorVariable
        if is_tensor and not is_one_to_one:
            return False
        if not (values.is_told_by_traits(node) and values.is_told_by_traits(other)):
            return False
        is_alike = self.recording.is_as_first_used(first) and values.traits_of(node) == values.traits_of(other)
        return is_alike and self.nodes.setdefault(node, other) is other

    def _add_tensors(self, first: Variable, second: Variable) -> bool:
        """Match what a trace can ask of two inputs of the graph besides their traits."""
        if type(first) is not variables.TensorVariable or not (first.source or second.source):
            return True
        return self._add_real_values(first, second)

    def _add_real_values(self, first: Variable, second: Variable) -> bool:
        value, other = (values.built_from(each, self.reads) for each in (first, second))
        if value is UNKNOWN or other is UNKNOWN or not self.pairing.add(value, other):
            return False
        if variables.SymNodeVariable in (type(first), type(second)):
            return False
        assert first.source and second.source
        self.moves.append(Move(first.source, second.source))
        return True

    def _add_constants(self, first: Variable, second: Variable) -> bool:
        return _is_constant(second) and self.pairing.add(real_object(first), real_object(second))

    def _add_items(self, first: Variable, second: Variable) -> bool:
        items, others = (vars(each).get("items", []) for each in (first, second))
        if type(first) is variables.ConstDictVariable and first.python_type() is second.python_type():
            items, others = ([*(key.vt for key in each), *each.values()] for each in (items, others))
        elif type(first) not in SEQUENCES:
            return False
        return len(items) == len(others) and all(self.add(*pair) for pair in zip(items, others, strict=True))

    def _has_written_parts(self) -> bool:
        """Say whether the trace has written to an object of either block, which the real object does not show."""
        return any(map(self.is_written, (*self.pairing.own, *self.pairing.counterparts)))

    def is_written(self, address: int, since: int = 0) -> bool:
        """Say whether the trace has written to the real object with this id."""
        tracked = self.recording.output.side_effects.id_to_variable.get(address)
        return self.recording.writes.is_written(tracked, since)

    def likeness(self) -> object:
        """Return what a template for this match depends on, besides the recording."""
        roots = tuple(move.first for move in self.moves)
        return frozenset(self.pairing.own), frozenset(self.pairing.differing), roots, frozenset(self.variables)


def _is_constant(variable: Variable) -> bool:
    return is_a(variable, variables.ConstantVariable) and variable.source is None
