"""Put a copy of a recorded block into the graph, in place of the trace of a like block."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import get_fake_value
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import VariableBuilder, handle_traced_output
from torch._dynamo.variables.nn_module import record_nn_module_stack

from magicache.capture.graph import nodes
from magicache.capture.trace.reads import real_object, realized
from magicache.capture.trace.stamping import values
from magicache.capture.trace.stamping.matching import SEQUENCES, Match
from magicache.capture.trace.stamping.recording import Call, mode_of
from magicache.capture.trace.stamping.template import Template
from magicache.capture.trace.stamping.values import UNKNOWN
from magicache.capture.trace.stamping.writes import reaches_far
from magicache.torch_compat import private
from magicache.torch_compat.compiler.dynamo import variables
from magicache.torch_compat.compiler.protocols import Source, Translator, Variable


class MismatchError(Exception):
    """A block proved to differ from the recorded one after a part of it had been put into the graph."""


class Stamp:
    """Stamps out one block."""

    def __init__(self, tx: Translator, match: Match, template: Template) -> None:
        self.tx, self.match, self.template = tx, match, template
        self.recording, self.writes = match.recording, match.recording.writes
        self.traced: Call | None = None  # the call that is being traced again
        self._stacks: dict[tuple[str, ...], dict[str, Any]] = {}

    def may_begin(self) -> bool:
        """Say whether all that the copied calls have read outside the block is still so, and is no part of this one."""
        if self._has_changes_since(self.recording.block.ended) or self._has_far_changes_in_recording():
            return False
        return self._add_inputs() and self._is_apart_from_outer_objects() and self._are_shared_tensors_alike()

    def _is_apart_from_outer_objects(self) -> bool:
        outer, pairing = self.template.outer_objects, self.match.pairing
        return outer.isdisjoint(pairing.counterparts) and outer.isdisjoint(pairing.own)

    def _has_changes_since(self, time: int) -> bool:
        """Say whether something that the copied calls have read may have changed since this time."""
        return any(id(each) in self.template.read or reaches_far(each) for each in self.writes.changed(time))

    def _has_far_changes_in_recording(self) -> bool:
        return any(map(reaches_far, self.writes.changed(self.recording.block.began, self.recording.block.ended)))

    def _add_inputs(self) -> bool:
        """Have Dynamo build the block's tensors, and say whether it made of each what it made of the recorded one."""
        for move in self.match.moves:
            for source in self.template.under(move.first).inputs:
                value, recorded = self.match.reads.values[source]
                built = VariableBuilder(self.tx, move(source))(self.match.pairing.counterpart(value)).realize()
                if not self.match.add_input(realized(recorded), built):
                    return False
        return True

    def _are_shared_tensors_alike(self) -> bool:
        """Say whether each tensor that both blocks use has kept its traits, and is none of those that differ."""
        differing = [node for pair in self.match.nodes.items() if pair[0] is not pair[1] for node in pair]
        found = [*self.template.outer_tensors, *self.match.shared]
        if not all(map(self.recording.is_as_first_used, found)):
            return False
        same = [*map(values.node_of, found)]
        tensors = {id(value) for value in map(nodes.example, same) if isinstance(value, torch.Tensor)}
        return tensors.isdisjoint(map(id, map(nodes.example, differing))) and {*same}.isdisjoint(differing)

    def run(self, block: Variable) -> Variable:
        """Add the block's nodes, and return its result. Raise if it differs after all."""
        module = real_object(block)
        in_module = record_nn_module_stack(str(id(module)), block.get_nn_module_stack_source(), self.tx, module)
        with in_module, torch.set_grad_enabled(torch.is_grad_enabled()):  # which a copied node may change
            for step in self.template.steps:
                if isinstance(step, Call):
                    self._trace(step)
                else:
                    self._copy(step)
        for owner, name, _, value in self.writes.net(self.recording.block.began, self.recording.block.ended):
            if id(owner) in self.template.borrowed:
                self.tx.output.side_effects.store_attr(owner, name, value)
        assert self.recording.block.result is not None
        return self.counterpart(self.recording.block.result)

    def _copy(self, node: fx.Node) -> None:
        """Copy a node, and compute its fake value as Dynamo would."""
        copies, inner = self.match.nodes, self.template.inner_nodes
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: copies[each] if each in inner else each)
        name = node.name.rstrip("0123456789").rstrip("_")
        copy = copies[node] = self.tx.output.create_node(node.op, node.target, args, kwargs, name or None)
        copy.meta = node.meta | copy.meta
        if "nn_module_stack" in node.meta:
            copy.meta["nn_module_stack"] = self._module_stack(node.meta["nn_module_stack"])
        if node.op == "get_attr":
            return
        if node in self.template.fresh_nodes:
            copy.meta["example_value"] = _empty_like(nodes.example(node))
            return
        has_example = copy.meta.pop("example_value", None) is not None
        example = get_fake_value(copy, self.tx, allow_non_graph_fake=True)
        if has_example:
            copy.meta["example_value"] = example

    def _module_stack(self, recorded: dict[str, Any]) -> dict[str, Any]:
        """Return the modules around a copied node: those around this block, and those in it that the original had."""
        if (key := tuple(recorded)) not in self._stacks:
            (recorded_path, _), *inner = list(recorded.values())[self.recording.module_depth :]
            stack = self._stacks[key] = dict(self.tx.nn_module_stack)
            path, _ = list(stack.values())[-1]
            for inner_path, cls in inner:
                moved = inner_path.replace(recorded_path, path, 1)
                stack[moved] = (moved, cls)
        return dict(self._stacks[key])

    def _trace(self, call: Call) -> None:
        """Have Dynamo trace a call for this block. It must leave all as the recorded one did for the copied calls."""
        self.traced, began, asks = call, self.writes.now, len(self.writes.asked)
        callee, *args = map(self.counterpart, (call.callee, *call.args))
        kwargs = {name: self.counterpart(each) for name, each in call.kwargs.items()}
        tensors = [variable for variable in self.match.variables.values() if values.node_of(realized(variable))]
        states = [*map(values.state_of, tensors)]
        self.tx.call_function(callee, args, kwargs)
        if states != [*map(values.state_of, tensors)]:
            raise MismatchError("a call changed a tensor's traits in place")
        assert call.result is not None
        is_alike = self.match.add(call.result, self.tx.pop())
        if not (is_alike and self._is_apart_from_outer_objects() and self._are_shared_tensors_alike()):
            raise MismatchError("a call gave another result")
        written = {id(write.owner) for write in self.writes.log[began:]}
        is_own_written = not written.isdisjoint(id(realized(each)) for each in self.match.variables.values())
        if is_own_written or any(self.match.is_written(address) for address in self.match.pairing.counterparts):
            raise MismatchError("a call wrote to the block")
        if self._has_changes_since(began) or mode_of(self.tx) != call.mode:
            raise MismatchError("a call changed what the block reads")
        if not self.template.borrowed.isdisjoint([*written, *map(id, map(realized, self.writes.asked[asks:]))]):
            raise MismatchError("a call used an object that the block changes for a while")
        self.traced = None

    def counterpart(self, variable: Variable) -> Variable:
        """Return what stands in this block for a variable of the recorded one."""
        variable = realized(variable)
        if id(variable) not in self.match.variables:
            made = self._make(variable)
            if made is variable:
                return variable
            self.match.variables[id(variable)] = made
        return self.match.variables[id(variable)]

    def _make(self, variable: Variable) -> Variable:
        value = values.built_from(variable, self.match.reads)
        if value is not UNKNOWN and (source := variable.source):
            moved = values.moved(source, self.match.moves)
            if moved is not source:
                return variables.VariableTracker.build(self.tx, self._value_at(source, value), moved)
        if type(variable) is variables.UserMethodVariable:
            return self._method(variable)
        if id(variable) not in self.recording.made or variable.source:
            return variable
        if node := values.node_of(variable):
            copy = self.match.nodes[node]
            proxy = fx.Proxy(copy, self.tx.output.current_tracer)
            return handle_traced_output(nodes.example(copy), self.tx, proxy, {}, None, variables.TensorVariable)
        if type(variable) in SEQUENCES:
            items = [*map(self.counterpart, vars(variable)["items"])]
            return variable.clone(items=items, mutation_type=ValueMutationNew())
        if type(variable) is variables.ConstDictVariable:
            pairs = {self.counterpart(key.vt): self.counterpart(item) for key, item in vars(variable)["items"].items()}
            return variable.clone(items=pairs, mutation_type=ValueMutationNew())
        return variable

    def _method(self, method: Variable) -> Variable:
        """Return a bound method that is bound to this block's object if the recorded one was."""
        field, recorded = values.owner_of(method)
        owner = self.counterpart(recorded)
        if owner is recorded:
            return method
        return method.clone(**{field: owner}, source=method.source and values.moved(method.source, self.match.moves))

    def _value_at(self, source: Source, recorded: object) -> object:
        """Return what this block has where the recorded one has `recorded`."""
        pairing, name = self.match.pairing, values.last_name(source)
        if name in pairing.differing:
            known = self.match.reads.values
            owner = next(known[base][0] for base in values.bases_of(source.base) if base in known)
            attributes = pairing.counterpart(owner if type(owner) is dict else vars(owner))
            return attributes.get(name, recorded)
        return pairing.counterpart(recorded)


def _empty_like(fake: Any) -> Any:
    """Return a fake tensor with a new storage and the traits of this one, in a tenth of the time that an op takes."""
    with private.DisableTorchFunction():
        empty = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")
        return private.FakeTensor(fake.fake_mode, empty, fake.device)
