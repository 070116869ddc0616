"""Record what each call in the trace of one block uses, changes and adds to the graph."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import fx

from magicache.capture.trace.reads import TracedCall, real_object
from magicache.capture.trace.stamping import values
from magicache.capture.trace.stamping.writes import Write, Writes
from magicache.capture.trace.trace import Trace
from magicache.keys import process_state
from magicache.torch_compat.compiler.protocols import Source, Translator, Variable, VariableBuilder
from magicache.torch_compat.patches import patched
from magicache.torch_compat.protocols import Function

Site = tuple[CodeType, int | None]  # the place of an instruction that makes a call
Origin = (
    Variable | Source | None
)  # of a value: the object that has it as an attribute, its source, or None for a global

# These move or drop a value on the stack, or leave the stack's values alone.
_LOOKING_AT_NOTHING = tuple(
    """LOAD_FAST LOAD_CONST LOAD_SMALL_INT LOAD_GLOBAL LOAD_DEREF STORE_FAST PUSH_NULL PRECALL KW_NAMES POP_TOP NOP
    EXTENDED_ARG RESUME""".split()
)
# The parts of Dynamo's state that a stamp brings up to date, and its caches and logs. A change to any other is unknown.
_KEPT_UP = frozenset(
    """input_source_to_var input_source_to_sizes_strides tracked_fakes tracked_fakes_id_to_source guard_on_key_order
    leaf_var_creation_order side_effects id_to_variable keepalive store_attr_mutations attr_mutation_kinds
    mutation_user_stacks mutated_sources variable_tracker_cache signature_cache attr_source_cache mro_source_cache
    guarded_mro_absent_keys source_to_user_stacks import_sources global_scope installed_globals cleanups nn_modules
    param_name_to_source traced_code local_generators tracers timestamp unique_var_id compliant_custom_ops
    non_compliant_ops used_inlined_inbuilt_modules_names""".split()
)


@dataclass(eq=False)
class Call:
    """One call that an instruction made. What the calls in it did is not listed here again."""

    callee: Variable
    args: list[Variable]
    kwargs: dict[str, Variable]
    site: Site
    mode: object  # as `mode_of` gave it when the call began
    began: int  # by the clock of `Writes`
    ended: int = 0
    result: Variable | None = None  # None if it raised
    steps: list[fx.Node | Call] = field(default_factory=list)
    used: list[Variable] = field(default_factory=list)  # the operands of its instructions
    fetched: list[tuple[Origin, Variable]] = field(default_factory=list)  # from where, and what
    written: list[Write] = field(default_factory=list)
    answered: list[TracedCall] = field(default_factory=list)  # the calls that Dynamo answered without tracing
    unknown_changes: set[str] = field(default_factory=set)  # to Dynamo's state

    @property
    def given(self) -> list[Variable]:
        return [self.callee, *self.args, *self.kwargs.values()]


def mode_of(tx: Translator) -> object:
    """Return the state that a call depends on without reading a variable, such as grad mode and autocast."""
    functions = tx.symbolic_torch_function_state
    of_functions = (functions.torch_function_subclass_enabled, functions.torch_function_mode_enabled)
    annotations = copy.copy(fx.traceback.get_current_meta().get("custom"))
    of_dynamo = (tx.output.current_tracer, tx.strict_checks_fn, of_functions, [*map(id, functions.mode_stack)])
    return of_dynamo, annotations, process_state.portable_state(), process_state.key_factors()


def site_of(tx: Translator) -> Site:
    return tx.f_code, tx.current_instruction.offset


class Recording:
    """The trace of one block, as a tree of calls."""

    def __init__(self, tx: Translator, trace: Trace, writes: Writes, block: Call) -> None:
        self.block, self.output, self.trace, self.writes = block, tx.output, trace, writes
        self.made: dict[int, Variable] = {}  # by id, all variables that were made while it was traced
        self.module_depth = len(tx.nn_module_stack)
        self._tx, self._open = tx, [block]
        self._last_closed = block
        self._known_nodes = set(self.output.root_tracer.graph.nodes)
        self._seen, self._state = [*map(len, self._logs())], self._dynamos_state()
        self._first_states: dict[int, tuple[Variable, object]] = {}
        self._note_tensors(block.given)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Record the block, which Dynamo traces in this context."""
        hooks = {
            "torch._dynamo.symbolic_convert:InstructionTranslatorBase.step": self._on_instruction,
            "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function": self._on_call,
            "torch._dynamo.variables.base:VariableTracker.__init__": self._on_variable,
            "torch._dynamo.variables.builder:VariableBuilder.__call__": self._on_value,
            "torch._dynamo.side_effects:SideEffects.load_attr": self._on_load,
        }
        with patched(hooks):
            yield
        self._catch_up()
        self.block.ended = self.writes.now
        if mode_of(self._tx) != self.block.mode:
            self.block.unknown_changes.add("mode")

    def _on_instruction(self, step: Function, tx: Translator) -> object:
        if tx.instruction_pointer is None:
            return step(tx)
        name, before, call = tx.instructions[tx.instruction_pointer].opname, list(tx.stack), self._open[-1]
        if name.startswith(_LOOKING_AT_NOTHING):
            return step(tx)
        closed_before = self._last_closed
        self._note_tensors(before, is_opened=False)
        try:
            return step(tx)
        finally:
            kept = next(
                (at for at, (old, new) in enumerate(zip(before, tx.stack, strict=False)) if old is not new), None
            )
            kept = min(len(before), len(tx.stack)) if kept is None else kept
            operands = before[max(min(kept, len(before) - 1), 0) :]
            has_called = name.startswith("CALL") and self._last_closed is not closed_before
            passed_on = {*map(id, self._last_closed.given)} if has_called else ()
            call.used += [operand for operand in operands if id(operand) not in passed_on]

    def _on_call(
        self,
        call_function: Function,
        tx: Translator,
        callee: Variable,
        args: list[Variable],
        kwargs: dict[str, Variable],
    ) -> None:
        self._catch_up()
        call = Call(callee, list(args), dict(kwargs), site_of(tx), mode_of(tx), self.writes.now)
        call.used += call.given
        self._note_tensors(call.given)
        self._open[-1].steps.append(call)
        self._open.append(call)
        try:
            call_function(tx, callee, args, kwargs)
            call.result = tx.stack[-1]
            self._note_tensors([call.result])
        finally:
            self._catch_up()
            call.ended = self.writes.now
            self._last_closed = self._open.pop()

    def _on_variable(self, initialize: Function, variable: Variable, *args: object, **kwargs: object) -> None:
        self.made[id(variable)] = variable
        initialize(variable, *args, **kwargs)

    def _on_value(self, wrap: Function, builder: VariableBuilder, value: object) -> Variable:
        variable = wrap(builder, value)
        self._open[-1].fetched.append((builder.source, variable))
        return variable

    def _on_load(self, load: Function, effects: object, owner: Variable, *args: object, **kwargs: object) -> Variable:
        variable = load(effects, owner, *args, **kwargs)
        self._open[-1].fetched.append((owner, variable))
        return variable

    def is_as_first_used(self, variable: Variable) -> bool:
        """Say whether a tensor still has the node and the traits with which the block first used it.

        An op may change the traits in place, and Dynamo gives a tensor another node when it gets a hook.
        """
        return id(variable) not in self._first_states or self._first_states[id(variable)][1] == values.state_of(
            variable
        )

    def _note_tensors(self, given: list[Variable], is_opened: bool = True) -> None:
        """Keep the state of the tensors among these variables, and in their tuples, lists and dicts if `is_opened`."""
        for variable in values.reached_from(given, lambda each: is_opened and real_object(each) is None):
            if values.node_of(variable) and id(variable) not in self._first_states:
                self._first_states[id(variable)] = (variable, values.state_of(variable))

    def _catch_up(self) -> None:
        """Give the innermost open call all that has happened since a call last began or ended."""
        call, state = self._open[-1], self._dynamos_state()
        logs = self._logs()
        writes, asked, calls, attributes, found_globals = (
            log[seen:] for log, seen in zip(logs, self._seen, strict=True)
        )
        call.steps += self._new_nodes()
        call.written += writes
        call.used += asked
        call.answered += [each for each in calls if not each.is_traced]
        call.fetched += [(each.owner, each.result) for each in attributes if each.result is not None]
        call.fetched += [(each.args[0], each.result) for each in calls if _gave_an_attribute(each)]
        call.fetched += [(None, variable) for _, _, variable in found_globals]
        call.unknown_changes |= {name for name in state if state[name] != self._state.get(name)}
        self._seen, self._state = [*map(len, logs)], state

    def _logs(self) -> list[list[Any]]:
        reads = self.trace.reads
        return [self.writes.log, self.writes.asked, reads.calls, reads.attributes, reads.globals]

    def _new_nodes(self) -> list[fx.Node]:
        found = []
        for node in reversed(self.output.root_tracer.graph.nodes):
            if node in self._known_nodes or node.op == "placeholder":
                break
            found.append(node)
        self._known_nodes.update(found)
        return found[::-1]

    def _dynamos_state(self) -> dict[str, object]:
        """Return enough of each part of Dynamo's state to tell whether it has changed."""
        parts: dict[str, Any] = vars(self.output) | vars(self.output.side_effects)
        parts |= {"constant_calls": self.trace.constant_calls, "debug_locals": self.output.root_tx.debug_locals}
        parts["attributes"] = [each for each in self.output.nn_modules.values() if not isinstance(each, fx.GraphModule)]
        parts["callers"] = parts.pop("_current_tx")[:1]
        return {name: _summary(part) for name, part in parts.items() if name not in _KEPT_UP}


def _gave_an_attribute(call: TracedCall) -> bool:
    return real_object(call.callee) is getattr and call.result is not None and not call.is_traced


def _summary(part: object) -> object:
    is_container = isinstance(part, list | dict | set) or (
        type(part).__name__ == "OrderedSet" and isinstance(part, Sized)
    )
    return len(part) if is_container else id(part)  # type: ignore[arg-type]
