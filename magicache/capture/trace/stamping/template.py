"""Decide which calls of a recorded block can be copied for a like block, and which have to be traced for it again."""

from __future__ import annotations

import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx

from magicache.capture.graph import nodes
from magicache.capture.trace.reads import is_a, real_object, realized
from magicache.capture.trace.stamping import values
from magicache.capture.trace.stamping.matching import SEQUENCES, Match
from magicache.capture.trace.stamping.recording import Call, Site
from magicache.capture.trace.stamping.roles import Roles
from magicache.capture.trace.stamping.writes import is_put_back
from magicache.errors import log
from magicache.torch_compat import private
from magicache.torch_compat.compiler.dynamo import source_of, variables
from magicache.torch_compat.compiler.protocols import Guard, Source, Variable

# Nothing can change a variable of these classes, so one that the block made can be given to a call in another block.
_IMMUTABLE = re.compile(r"(\w*Constant|Tuple|Size|User(Function|Method)|GetAttr|\w*Builtin|TorchInGraph\w*)Variable")


class Under(NamedTuple):
    """What the recorded block has under one of its roots, which is the source of the block or of an argument."""

    inputs: list[Source]  # that Dynamo has to build for each block: its tensors, and the objects that it shares
    guards: list[Guard]
    ordered: list[Source]  # the dicts whose order is guarded


@dataclass
class Template:
    """All that stamping out a block takes."""

    under: Callable[[Source], Under]
    steps: list[fx.Node | Call] = field(default_factory=list)  # nodes to copy, and calls to trace again
    inner_nodes: set[fx.Node] = field(default_factory=set)  # for which each block has its own
    fresh_nodes: set[fx.Node] = field(default_factory=set)  # whose fake value can be made without running the op
    # These are about the copied calls.
    read: set[int] = field(default_factory=set)  # the ids of the variables whose change would make the copies wrong
    borrowed: set[int] = field(default_factory=set)  # the ids of the outer variables that they write to and put back
    outer_objects: set[int] = field(default_factory=set)  # the ids of the real objects that they found outside
    outer_tensors: list[Variable] = field(default_factory=list)  # the tensors and symbols that they found there


class _NotCopiedError(Exception):
    """Says that a call which was taken for one to copy has to be traced."""

    def __init__(self, call: Call, why: str) -> None:
        self.call, self.why = call, why


def template_for(match: Match, never_alone: set[Site]) -> Template | None:
    """Return the template for blocks that match like this, or None if they have to be traced whole.

    A call at one of the sites `never_alone` is traced only as a part of its caller.
    """
    under = functools.cache(functools.partial(_built_and_guarded_under, match=match))
    roles, traced = Roles(match), set[Call]()
    nodes_of_arguments = set(match.nodes)
    while True:
        roles.returned = {id(each) for call in traced for each in _results_of(call) if values.node_of(each)}
        template = Template(under, inner_nodes=set(nodes_of_arguments))
        try:
            _Planner(match, roles, traced, never_alone, template).plan()
        except _NotCopiedError as error:
            log.debug("not copied: a call in %s, as %s", error.call.site[0].co_qualname, error.why)
            if error.call is match.recording.block:
                return None
            traced.add(error.call)
        else:
            return template


class _Planner:
    """Fills a template in which the calls in `traced` are traced, or raises if one more has to be."""

    def __init__(self, match: Match, roles: Roles, traced: set[Call], never_alone: set[Site], template: Template):
        self.match, self.recording, self.roles = match, match.recording, roles
        self.traced, self.never_alone, self.template = traced, never_alone, template
        self._read_by: dict[Call, set[int]] = {}  # of each copied call
        self._made_by_traced: set[fx.Node] = set()

    def plan(self) -> None:
        template, block = self.template, self.recording.block
        sources = (source for root in self.roles.roots for source in template.under(root).inputs)
        inputs = (realized(self.match.reads.values[source][1]) for source in sources)
        template.inner_nodes.update(filter(None, map(values.node_of, inputs)))
        self._add_copied(block)
        if block.result is None or not self._can_be_made_again(block.result, block.ended, is_argument=False):
            raise _NotCopiedError(block, "its result cannot be made again")
        self._check_traced_writes()
        template.read = template.read.union(*self._read_by.values())
        template.fresh_nodes = {step for step in template.steps if isinstance(step, fx.Node) and _is_fresh(step)}

    def _add_copied(self, call: Call) -> None:
        self._check_effects(call)
        self._add_reads(call)
        for step in call.steps:
            if isinstance(step, fx.Node):
                self._check_node(call, step)
                self.template.inner_nodes.add(step)
                self.template.steps.append(step)
            elif step in self.traced:
                self._add_traced(step, call)
            else:
                self._add_copied(step)

    def _add_traced(self, call: Call, caller: Call) -> None:
        if call.site in self.never_alone or call.result is None or call.mode != self.recording.block.mode:
            raise _NotCopiedError(caller, "a call in it cannot be traced alone")
        if not all(self._can_be_made_again(variable, call.began, is_argument=True) for variable in call.given):
            raise _NotCopiedError(caller, "the arguments of a call in it cannot be made again")
        results = _results_of(call)
        others = (each for each in results if type(each) is not variables.TupleVariable)
        if not all(is_a(each, variables.ConstantVariable) or values.is_plain_value_of_a_node(each) for each in others):
            raise _NotCopiedError(caller, "the result of a call in it cannot be compared")
        self.template.inner_nodes.update(filter(None, map(values.node_of, results)))
        self._made_by_traced.update(_nodes_in(call))
        self.template.steps.append(call)

    def _check_effects(self, call: Call) -> None:
        """Require that a call leaves nothing behind but nodes. It may set an outer attribute that is put back later."""
        if call.unknown_changes:
            raise _NotCopiedError(call, f"it changes Dynamo's {', '.join(sorted(call.unknown_changes))}")
        for owner in itertools.filterfalse(self.roles.is_made_by_block, (write.owner for write in call.written)):
            if not (self.roles.is_outer(owner) and self._is_left_as_found(owner)):
                raise _NotCopiedError(call, "it changes an object that the block did not make")
            self.template.borrowed.add(id(owner))

    def _is_left_as_found(self, owner: Variable) -> bool:
        """Say whether the block put back each attribute of an object, to a value that any other block would use too."""
        block = self.recording.block
        writes = [write for write in self.recording.writes.net(block.began, block.ended) if write.owner is owner]
        return all(
            is_put_back(write) and write.after and self._serves_any_block(realized(write.after)) for write in writes
        )

    def _add_reads(self, call: Call) -> None:
        """Note what a call has read, and require that in another block it would read the same or the counterpart."""
        roles = self.roles
        for answered in itertools.filterfalse(roles.is_blind_to_identity, call.answered):
            name = getattr(real_object(answered.callee), "__name__", "a method")
            raise _NotCopiedError(call, f"Dynamo ran {name} on one of the block's objects")

        used = [*values.reached_from(call.used, lambda variable: not roles.is_own(variable))]
        fetched = (realized(variable) for origin, variable in call.fetched if roles.is_outer_origin(origin))
        from_outside = [*filter(roles.is_outer, used), *itertools.filterfalse(roles.is_made_by_block, fetched)]
        outer = [*values.reached_from(from_outside, lambda variable: True)]
        if any(roles.is_own(variable) and not roles.is_under_a_root(variable.source) for variable in used):
            raise _NotCopiedError(call, "Dynamo knows one of its objects by a source outside the block")
        if any(map(roles.differs, (*used, *outer))):
            raise _NotCopiedError(call, "it uses a value in which the blocks differ")
        if any(roles.is_own(variable) or roles.is_given(variable) for variable in outer):
            raise _NotCopiedError(call, "it reaches an object or an argument of the block from outside")
        if any("Generator" in type(variable).__name__ for variable in outer):
            raise _NotCopiedError(call, "it uses a generator from outside")

        self._read_by[call] = {*map(id, (*used, *outer))}
        self.template.outer_objects |= {id(values.object_of(variable, self.match.reads)) for variable in outer}
        self.template.outer_tensors += filter(values.node_of, outer)

    def _check_node(self, call: Call, node: fx.Node) -> None:
        subgraph = self.recording.output.nn_modules.get(node.target) if node.op == "get_attr" else None
        inner = []
        if isinstance(subgraph, fx.GraphModule):
            inner = [each for part in subgraph.modules() for each in part.graph.nodes]
        elif node.op in ("get_attr", "call_module") or "unbacked_bindings" in node.meta or nodes.changes_examples(node):
            raise _NotCopiedError(call, f"its node {node.name} is of a kind that is not copied")
        elif nodes.example(node) is None and node.target not in (operator.setitem, nodes.SET_GRAD_MODE):
            raise _NotCopiedError(call, f"its node {node.name} is there for its effect")
        constants: list[object] = []
        for each in (node, *inner):
            fx.node.map_aggregate((each.target, each.args, each.kwargs), constants.append)
        if any(id(value) in self.match.pairing.own for value in constants):
            raise _NotCopiedError(call, f"its node {node.name} holds one of the block's objects")
        if not all(map(self._has_counterpart, node.all_input_nodes)):
            raise _NotCopiedError(call, f"its node {node.name} takes a value that another block would not have")

    def _has_counterpart(self, node: fx.Node) -> bool:
        """Say whether a stamp knows what stands for a node: a copy, an argument, an input, or else the node itself."""
        if node in self.template.inner_nodes:
            return True
        return node not in self._made_by_traced and not self.roles.is_under_a_root(source_of(node))

    def _check_traced_writes(self) -> None:
        """Require that no traced call changed the block, or anything that a copied call has read."""
        for call in (step for step in self.template.steps if isinstance(step, Call)):
            changed = self.recording.writes.changed(call.began, call.ended)
            if any(map(self.roles.is_own, changed)):
                raise _NotCopiedError(self.recording.block, "it writes to its own objects")
            for reader, read in self._read_by.items():
                if not read.isdisjoint(map(id, changed)):
                    raise _NotCopiedError(reader, "it reads what a traced call writes")

    def _can_be_made_again(self, variable: Variable, since: int, is_argument: bool) -> bool:
        """Say whether `Stamp.counterpart` can give what stands for a variable, as that was at the time `since`.

        The variable is an argument of a traced call, or else the block's result, which may hold no list or dict.
        """
        variable, roles, writes = realized(variable), self.roles, self.recording.writes
        if roles.is_given(variable) or roles.is_built_under_a_root(variable) or roles.is_outer(variable):
            return True
        if node := values.node_of(variable):
            is_plain = values.is_plain_value_of_a_node(variable) and not writes.is_written(variable)
            is_unchanged = not is_argument or self.recording.is_as_first_used(variable)
            return is_plain and is_unchanged and node in self.template.inner_nodes
        if type(variable) is variables.UserMethodVariable and roles.is_own(owner := values.owner_of(variable)[1]):
            return roles.is_built_under_a_root(owner) or roles.is_given(owner)
        containers = (*SEQUENCES, variables.ConstDictVariable) if is_argument else (variables.TupleVariable,)
        if type(variable) in containers and not variable.source and not writes.is_written(variable, since):
            return all(self._can_be_made_again(item, since, is_argument) for item in values.held_by(variable))
        return all(map(self._serves_any_block, values.reached_from([variable], roles.is_made_by_block)))

    def _serves_any_block(self, variable: Variable) -> bool:
        roles = self.roles
        if roles.is_own(variable) or roles.is_given(variable) or roles.differs(variable):
            return False
        return roles.is_outer(variable) or bool(_IMMUTABLE.fullmatch(type(variable).__name__))


def _built_and_guarded_under(root: Source, match: Match) -> Under:
    """List what Dynamo has built and guarded under a root.

    For a shared object that Dynamo knows already, it adds one guard that says so, and none on the parts of that object.
    """
    output, own = match.recording.output, match.pairing.own
    built = {source: value for source, (value, _) in match.reads.values.items() if values.is_under(source, root)}
    known = output.side_effects.id_to_variable
    shared = {source for source, value in built.items() if id(value) in known and id(value) not in own}

    def is_copied(source: Source) -> bool:
        return values.is_under(source, root) and shared.isdisjoint(values.bases_of(source))

    tensors = [source for source, value in built.items() if isinstance(value, torch.Tensor) and is_copied(source)]
    outermost = [source for source in built if source in shared and is_copied(source.base)]
    guards = [guard for guard in output.guards if is_copied(guard.originating_source)]
    guards = [guard for guard in guards if guard.create_fn_name() != "TENSOR_MATCH"]  # Dynamo adds those as it builds
    return Under([*tensors, *outermost], guards, [*filter(is_copied, output.guard_on_key_order)])


def _is_fresh(node: fx.Node) -> bool:
    """Say whether a node gives a new tensor of static sizes, which its sizes, strides, dtype and device describe."""
    value, arguments = nodes.example(node), node.all_input_nodes
    if not (isinstance(value, torch.Tensor) and values.is_told_by_traits(node)):
        return False
    if not all(type(size) is int for size in (*value.shape, *value.stride(), value.storage_offset())):
        return False
    has_flags = value.requires_grad or value.is_conj() or value.is_neg()
    is_of_this_mode = value.is_inference() == torch.is_inference_mode_enabled()
    takes_a_tuple = any(isinstance(nodes.example(argument), tuple | list) for argument in arguments)
    shares_storage = private.is_view(value) or takes_a_tuple or nodes.storage(node) in map(nodes.storage, arguments)
    return is_of_this_mode and not (has_flags or shares_storage or value.storage_offset())


def _results_of(call: Call) -> list[Variable]:
    """Return the result of a call, and all that is in it if it is a tuple."""
    results = [] if call.result is None else [call.result]
    return [*values.reached_from(results, lambda variable: type(variable) is variables.TupleVariable)]


def _nodes_in(call: Call) -> Iterator[fx.Node]:
    for step in call.steps:
        yield from [step] if isinstance(step, fx.Node) else _nodes_in(step)
