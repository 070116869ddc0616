"""Decide which calls of a recorded block can be copied for a like block, and which have to be traced for it again."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx

from magicache.capture.graph import nodes
from magicache.capture.trace.reads import TracedCall, is_a, native_method, real_object, realized
from magicache.capture.trace.stamping import values
from magicache.capture.trace.stamping.matching import SEQUENCES, Match
from magicache.capture.trace.stamping.recording import Call, Origin, Site
from magicache.capture.trace.stamping.values import UNKNOWN
from magicache.errors import log
from magicache.torch_compat.compiler.dynamo import source_of, variables
from magicache.torch_compat.compiler.protocols import Guard, Source, Variable

# What these give for an object follows from its class and its parts, and not from which object it is.
_BLIND_TO_IDENTITY = (
    *(getattr, setattr, hasattr, isinstance, type, callable, super, bool, len, iter, next, zip, enumerate, reversed),
    *(list, tuple, dict, functools.partial, inspect.signature),
    *(operator.getitem, operator.setitem, operator.contains, operator.is_, operator.is_not, operator.not_),
)
_CONTAINERS = (variables.ConstDictVariable, variables.BaseListVariable)
# Nothing can change a variable of these classes, so one that the block made can be given to a call in another block.
_IMMUTABLE = re.compile(r"(Constant|Tuple|Size|UserFunction|UserMethod|GetAttr|\w*Builtin|TorchInGraphFunction)Variable")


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
    read: dict[int, Variable] = field(default_factory=dict)  # by id: a write to one of these makes the copies wrong
    borrowed: set[int] = field(default_factory=set)  # the ids of the outer variables that they write to and put back
    outer_objects: set[int] = field(default_factory=set)  # the ids of what the copied calls found outside the block
    outer_tensors: list[Variable] = field(default_factory=list)  # and the symbols that they found there


class _NotCopiedError(Exception):
    """Says that a call which was taken for one to copy has to be traced."""

    def __init__(self, call: Call, why: str) -> None:
        self.call, self.why = call, why


def template_for(match: Match, never_alone: set[Site]) -> Template | None:
    """Return the template for blocks that match like this, or None if they have to be traced whole.

    A call at one of the sites `never_alone` is traced only as a part of its caller.
    """
    planner = _Planner(match, never_alone)
    while True:
        try:
            return planner.plan()
        except _NotCopiedError as error:
            log.debug("not copied: the call in %s, as %s", error.call.site[0].co_qualname, error.why)
            if error.call is match.recording.block:
                return None
            planner.traced.add(error.call)


class _Planner:
    """Sorts the variables of a recording into a block's own, those that it made, and outer ones."""

    def __init__(self, match: Match, never_alone: set[Site]) -> None:
        self.match, self.recording, self.never_alone = match, match.recording, never_alone
        self.roots = [move.first for move in match.moves]
        self.traced: set[Call] = set()
        self._arguments = set(match.variables)
        self._under = functools.cache(functools.partial(_built_and_guarded_under, match=match))

    def plan(self) -> Template:
        """Return the template in which the calls in `traced` are traced. Raise if another has to be, too."""
        template, block = Template(self._under), self.recording.block
        self._returned = {id(each) for call in self.traced for each in _results_of(call) if values.node_of(each)}
        self._reads = functools.cache(self._reads_of)
        self._made_here: set[fx.Node] = {*self.match.nodes, *self._input_nodes()}
        self._made_by_traced: set[fx.Node] = set()
        self._copied: list[Call] = []
        self._add_copied(template, block)
        if block.result is None or not self._can_be_made_again(block.result, block.ended, with_lists=False):
            raise _NotCopiedError(block, "its result cannot be made again")
        self._check_writes(template)
        return template

    def _add_copied(self, template: Template, call: Call) -> None:
        read, outer = self._reads(call)
        self._copied.append(call)
        template.read |= {id(variable): variable for variable in read}
        template.outer_objects |= {id(values.object_of(variable, self.match.reads)) for variable in outer}
        template.outer_tensors += filter(values.node_of, outer)
        template.borrowed |= {id(write.owner) for write in call.written if not self._is_made_by_block(write.owner)}
        for step in call.steps:
            if isinstance(step, fx.Node):
                self._check_node(call, step)
                self._made_here.add(step)
                template.steps.append(step)
            elif step in self.traced:
                self._add_traced(template, step, call)
            else:
                self._add_copied(template, step)

    def _add_traced(self, template: Template, call: Call, caller: Call) -> None:
        if call.site in self.never_alone or call.result is None or call.mode != self.recording.block.mode:
            raise _NotCopiedError(caller, "a call in it cannot be traced alone")
        if not all(self._can_be_made_again(variable, call.began, with_lists=True) for variable in call.given):
            raise _NotCopiedError(caller, "the arguments of a call in it cannot be made again")
        results = _results_of(call)
        plain = (variables.TupleVariable, variables.ConstantVariable)
        if not all(type(each) in plain or values.is_plain_value_of_a_node(each) for each in results):
            raise _NotCopiedError(caller, "the result of a call in it cannot be compared")
        self._made_here |= {node for variable in results if (node := values.node_of(variable))}
        self._made_by_traced.update(_nodes_in(call))
        template.steps.append(call)

    def _reads_of(self, call: Call) -> tuple[list[Variable], list[Variable]]:
        """Return the variables that a call has read, and the outer ones among them. Raise if it cannot be copied."""
        if call.unknown_changes:
            raise _NotCopiedError(call, f"it changes Dynamo's {sorted(call.unknown_changes)}")
        if not all(self._is_made_by_block(write.owner) or self._is_put_back(write.owner) for write in call.written):
            raise _NotCopiedError(call, "it changes an object that the block did not make")
        for answered in itertools.filterfalse(self._is_blind_to_identity, call.answered):
            name = getattr(real_object(answered.callee), "__name__", type(answered.callee).__name__)
            raise _NotCopiedError(call, f"Dynamo ran {name} on one of the block's objects")
        read = [*values.reached_from(call.used, lambda variable: not self._is_own(variable))]
        fetched = (realized(variable) for origin, variable in call.fetched if self._is_outer_origin(origin))
        from_outside = [variable for variable in fetched if not self._is_made_by_block(variable)]
        outer = [*values.reached_from([*filter(self._is_outer, read), *from_outside], lambda variable: True)]
        if any(map(self._differs, (*read, *outer))):
            raise _NotCopiedError(call, "it uses a value in which the blocks differ")
        if any(self._is_own(variable) or self._is_given(variable) for variable in outer):
            raise _NotCopiedError(call, "it reaches an object or an argument of the block from outside")
        if any("Generator" in type(variable).__name__ for variable in outer):
            raise _NotCopiedError(call, "it uses a generator from outside")
        return [*read, *outer], outer

    def _is_put_back(self, variable: Variable) -> bool:
        """Say whether the block leaves the attributes of an outer object as it found them, as a context manager does."""
        block = self.recording.block
        changed = self.recording.writes.changed(block.began, block.ended)
        return self._is_outer(variable) and not any(variable is other for other in changed)

    def _check_node(self, call: Call, node: fx.Node) -> None:
        if node.op == "get_attr" and isinstance(module := self.recording.output.nn_modules[node.target], fx.GraphModule):
            inner = [each for part in module.modules() for each in part.graph.nodes]
        elif node.op == "call_module" or "unbacked_bindings" in node.meta or nodes.changes_examples(node):
            raise _NotCopiedError(call, f"of its node {node.name}")
        elif nodes.example(node) is None and node.target not in (operator.setitem, nodes.SET_GRAD_MODE):
            raise _NotCopiedError(call, f"its node {node.name} is there for its effect")
        else:
            inner = []
        constants: list[object] = []
        for each in (node, *inner):
            fx.node.map_aggregate((each.target, each.args, each.kwargs), constants.append)
        if any(id(value) in self.match.pairing.own for value in constants):
            raise _NotCopiedError(call, f"its node {node.name} holds one of the block's objects")
        if not all(map(self._has_counterpart, node.all_input_nodes)):
            raise _NotCopiedError(call, f"its node {node.name} takes a value that another block would not have")

    def _has_counterpart(self, node: fx.Node) -> bool:
        """Say whether a stamp knows what stands for a node: its copy, an argument, an input, or else the node itself."""
        if node in self._made_here:
            return True
        source = source_of(node)
        return node not in self._made_by_traced and not self._is_under_a_root(source)

    def _check_writes(self, template: Template) -> None:
        """Require that no traced call wrote to what a copied call has read, or to the block."""
        for call in (step for step in template.steps if isinstance(step, Call)):
            written = self.recording.writes.changed(call.began, call.ended)
            if any(map(self._is_own, written)):
                raise _NotCopiedError(self.recording.block, "it writes to its own objects")
            for reader in self._copied:
                if not {*map(id, written)}.isdisjoint(map(id, self._reads(reader)[0])):
                    raise _NotCopiedError(reader, "it reads what a traced call writes")

    def _can_be_made_again(self, variable: Variable, since: int, with_lists: bool) -> bool:
        """Say whether `Stamp.counterpart` can give what stands for a variable, as that was at the time `since`."""
        variable, writes = realized(variable), self.recording.writes
        if self._is_given(variable) or self._is_built_under_a_root(variable):
            return True
        if self._is_outer(variable):
            return True
        if node := values.node_of(variable):
            is_plain = values.is_plain_value_of_a_node(variable) and not writes.is_written(variable)
            return is_plain and node in self._made_here and (not with_lists or self.recording.is_as_first_used(variable))
        if type(variable) is variables.UserMethodVariable and self._is_own(owner := realized(vars(variable)["obj"])):
            return self._is_built_under_a_root(owner) or self._is_given(owner)
        containers = (*SEQUENCES, variables.ConstDictVariable) if with_lists else (variables.TupleVariable,)
        if type(variable) in containers and not variable.source and not writes.is_written(variable, since):
            return all(self._can_be_made_again(item, since, with_lists) for item in values.held_by(variable))
        return all(map(self._serves_any_block, values.reached_from([variable], self._is_made_by_block)))

    def _serves_any_block(self, variable: Variable) -> bool:
        if self._is_own(variable) or self._is_given(variable) or self._differs(variable):
            return False
        return self._is_outer(variable) or bool(_IMMUTABLE.fullmatch(type(variable).__name__))

    def _is_blind_to_identity(self, call: TracedCall) -> bool:
        """Say whether a call that Dynamo answered itself would give the same for another block's objects."""
        given = values.reached_from([call.callee, *call.args, *call.kwargs.values()], self._is_made_by_block)
        if call.caller == "inspect":  # which takes the id of a function only to notice a circle
            return True
        if any(real_object(call.callee) is function for function in (id, hash)):
            return not any(self._is_own(each) or self._is_given(each) or values.node_of(each) for each in given)
        owns = (values.object_of(variable, self.match.reads) for variable in given if self._is_own(variable))
        if all(isinstance(value, torch.Tensor) or _holds_only_values(value) for value in owns):
            return True
        if method := native_method(call):
            return is_a(method[0], _CONTAINERS) and method[1] not in ("__repr__", "__str__")
        is_passed_on = is_a(call.callee, variables.FunctoolsPartialVariable)  # and that call is judged itself
        return is_passed_on or any(real_object(call.callee) is function for function in _BLIND_TO_IDENTITY)

    def _is_own(self, variable: Variable) -> bool:
        return id(values.object_of(variable, self.match.reads)) in self.match.pairing.own

    def _is_given(self, variable: Variable) -> bool:
        """Say whether another block gets another in its place, as an argument or as the result of a traced call."""
        return id(variable) in self._arguments or id(variable) in self._returned

    def _is_made_by_block(self, variable: Variable) -> bool:
        """Say whether a variable was made during the block's trace, and is not just Dynamo's view of a real object."""
        is_tracked = variable.source is not None and variable.mutation_type is not None
        is_built = values.built_from(variable, self.match.reads) is not UNKNOWN
        return id(variable) in self.recording.made and not (is_built or is_tracked)

    def _is_outer(self, variable: Variable) -> bool:
        """Say whether any block would get this very variable, or an equal constant in its own place."""
        return not (self._is_made_by_block(variable) or self._is_own(variable) or self._is_given(variable))

    def _is_outer_origin(self, origin: Origin) -> bool:
        return self._is_outer(realized(origin)) if values.is_variable(origin) else not self._is_under_a_root(origin)

    def _differs(self, variable: Variable) -> bool:
        if not (self.match.pairing.differing and variable.source and self._is_under_a_root(variable.source)):
            return False
        return values.last_name(variable.source) in self.match.pairing.differing

    def _is_under_a_root(self, source: Source | None) -> bool:
        return any(values.is_under(source, root) for root in self.roots)

    def _is_built_under_a_root(self, variable: Variable) -> bool:
        return self._is_under_a_root(variable.source) and values.built_from(variable, self.match.reads) is not UNKNOWN

    def _input_nodes(self) -> Iterator[fx.Node]:
        sources = (source for root in self.roots for source in self._under(root).inputs)
        built = (self.match.reads.values[source][1] for source in sources)
        return (node for variable in built if (node := values.node_of(realized(variable))))


def _built_and_guarded_under(root: Source, match: Match) -> Under:
    """List what Dynamo has built and guarded under a root.

    For a shared object that Dynamo knows already, it adds one guard that says so, and none on the parts of that object.
    """
    output, own = match.recording.output, match.pairing.own
    built = {source: value for source, (value, _) in match.reads.values.items() if values.is_under(source, root)}
    shared = {source for source, value in built.items() if id(value) not in own and value in output.side_effects}

    def is_copied(source: Source) -> bool:
        return values.is_under(source, root) and shared.isdisjoint(values.bases_of(source))

    tensors = [source for source, value in built.items() if isinstance(value, torch.Tensor) and is_copied(source)]
    outermost = [source for source in built if source in shared and is_copied(source.base)]
    guards = [guard for guard in output.guards if is_copied(guard.originating_source)]
    guards = [guard for guard in guards if guard.create_fn_name() != "TENSOR_MATCH"]  # Dynamo adds those as it builds
    return Under([*tensors, *outermost], guards, [*filter(is_copied, output.guard_on_key_order)])


def _holds_only_values(value: object) -> bool:
    """Say whether this is a list or a tuple of numbers, strings and tensors, such as the shape of a layer norm."""
    kinds = (bool, int, float, str, type(None), torch.Tensor)
    return type(value) in (list, tuple) and all(isinstance(item, kinds) for item in value)  # type: ignore[attr-defined]


def _results_of(call: Call) -> list[Variable]:
    """Return the result of a call, and all that is in it if it is a tuple."""
    results = [] if call.result is None else [call.result]
    return [*values.reached_from(results, lambda variable: type(variable) is variables.TupleVariable)]


def _nodes_in(call: Call) -> Iterator[fx.Node]:
    for step in call.steps:
        yield from [step] if isinstance(step, fx.Node) else _nodes_in(step)
