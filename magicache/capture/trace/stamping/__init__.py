"""With `split_blocks`, trace each distinct block once, and stamp out the blocks that are like it.

Note [Stamping out a block]
The trace of a block follows from its objects, its arguments and what it reads outside. So the first of several like
blocks is recorded, and for a later one its nodes and guards are copied, with that block's own weights and sources:

    for layer in self.layers:                             # layers[0] is traced, and the others are stamped out
        x = layer(x, mask, cache)
            ...
            k, v = cache.update(k, v, self.layer_idx)     # this call alone is traced for each layer

A call in the block is traced again if it uses a number in which the blocks differ, writes to an object that the block
did not make, or does anything else that is not known to be safe to copy. Where it cannot be traced alone, its caller
is, up to the whole block. If a call then gives another result than in the recorded block, Dynamo starts over, and
traces that call's caller. So the graph is always the one that a whole trace gives.

    recording.py    lists what each call of the first block does; writes.py lists the writes of the whole frame
    matching.py     compares a later block's call with the recorded one; pairing.py compares the real objects
    template.py     decides which calls are copied, from the roles that roles.py gives their variables
    stamp.py        copies the nodes; guards.py copies the guards, and premises.py the premises
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType

import torch

from magicache.capture.trace.reads import real_object, realized
from magicache.capture.trace.stamping import values
from magicache.capture.trace.stamping.guards import WITHOUT_PYTHON_GUARDS, copy_guards
from magicache.capture.trace.stamping.matching import Match
from magicache.capture.trace.stamping.pairing import Pairing
from magicache.capture.trace.stamping.recording import Call, Recording, Site, mode_of, site_of
from magicache.capture.trace.stamping.stamp import Stamp
from magicache.capture.trace.stamping.template import Template, template_for
from magicache.capture.trace.stamping.writes import Write, Writes
from magicache.capture.trace.trace import Trace
from magicache.errors import log, raise_if_emergency
from magicache.torch_compat import private
from magicache.torch_compat.compiler import dynamo
from magicache.torch_compat.compiler.protocols import OutputGraph, SideEffects, Translator, Variable
from magicache.torch_compat.patches import patched
from magicache.torch_compat.protocols import Function

MAX_RECORDINGS = 8  # of the blocks of one class. Recording slows a trace, and each later block is compared with each
MAX_RESTARTS = 4
_LISTS = (torch.nn.ModuleList, torch.nn.Sequential)
_MODULES = ("UnspecializedNNModuleVariable", "UnspecializedBuiltinNNModuleVariable")


@dataclass
class _Attempt:
    """What is known during one of Dynamo's attempts at the frame."""

    output: OutputGraph | None = None
    writes: Writes = field(default_factory=Writes)
    recordings: dict[type, list[Recording]] = field(default_factory=dict)  # by the class of the block
    templates: dict[tuple[Recording, object], Template | None] = field(default_factory=dict)
    stamped: list[tuple[Template, list[values.Move]]] = field(default_factory=list)


@contextlib.contextmanager
def stamping(trace: Trace, needs_guards: Callable[[], bool]) -> Iterator[None]:
    """Stamp out like blocks in the frame that Dynamo compiles in this context, and that `trace` observes.

    `needs_guards` is asked once the graph is compiled. See Note [Guards of stamped blocks].
    """
    stamper = _Stamper(trace, needs_guards)
    hooks = {
        "torch._dynamo.guards:CheckFunctionManager.__init__": stamper.on_guards,
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function": stamper.on_call,
        "torch._dynamo.side_effects:SideEffects.mutation": stamper.on_mutation,
        "torch._dynamo.side_effects:SideEffects.store_attr": stamper.on_store,
        "torch._dynamo.side_effects:SideEffects.has_pending_mutation": stamper.on_question,
        "torch._dynamo.side_effects:SideEffects.has_pending_mutation_of_attr": stamper.on_question,
    }
    with patched(hooks):
        yield


class _Stamper:
    """Stands between Dynamo and each call of a block."""

    def __init__(self, trace: Trace, needs_guards: Callable[[], bool]) -> None:
        self._trace, self._needs_guards = trace, needs_guards
        self._attempts: dict[int, _Attempt] = {}  # by the id of the output graph
        self._attempt = _Attempt()  # that has met the latest block
        self._is_in_a_block = self._is_off = False
        self._never_alone: set[Site] = set()

    def on_guards(
        self, build: Function, manager: object, code: CodeType, output: OutputGraph, *args: object, **kwargs: object
    ) -> None:
        stamped = self._attempt_of(output).stamped
        if stamped and not self._needs_guards():
            self._trace.lacks_guards = True
            with patched(WITHOUT_PYTHON_GUARDS):
                return build(manager, code, output, *args, **kwargs)
        for template, moves in stamped:
            copy_guards(output, template, moves)
        build(manager, code, output, *args, **kwargs)

    def on_mutation(self, mutate: Function, effects: SideEffects, owner: Variable) -> None:
        self._attempt_of(effects.output_graph_weakref()).writes.note(Write(owner))
        mutate(effects, owner)

    def on_store(
        self,
        store: Function,
        effects: SideEffects,
        owner: Variable,
        name: str,
        value: Variable,
        *args: object,
        **kwargs: object,
    ) -> None:
        before = effects.store_attr_mutations.get(owner, {}).get(name)
        self._attempt_of(effects.output_graph_weakref()).writes.note(Write(owner, name, before, value))
        store(effects, owner, name, value, *args, **kwargs)

    def on_question(
        self, ask: Function, effects: SideEffects, owner: Variable, *args: object, **kwargs: object
    ) -> bool:
        if self._is_in_a_block:
            self._attempt.writes.asked.append(owner)
        return ask(effects, owner, *args, **kwargs)

    def _attempt_of(self, output: OutputGraph) -> _Attempt:
        """Return what is known of one output graph. A function that the backend compiles meanwhile has its own."""
        if id(output) not in self._attempts:
            self._attempts[id(output)] = _Attempt(output)
        return self._attempts[id(output)]

    def on_call(
        self,
        call_function: Function,
        tx: Translator,
        callee: Variable,
        args: list[Variable],
        kwargs: dict[str, Variable],
    ) -> None:
        if self._is_in_a_block or self._is_off or not self._is_a_block(tx, callee):
            return call_function(tx, callee, args, kwargs)
        self._attempt = self._attempt_of(tx.output)
        call = Call(callee.realize(), list(args), dict(kwargs), site_of(tx), mode_of(tx), self._attempt.writes.now)
        stamp, recording = self._prepare(tx, call)
        self._is_in_a_block = bool(stamp or recording)
        try:
            if stamp:
                self._stamp_out(tx, stamp, call)
            elif recording:
                with recording.listening():
                    call_function(tx, callee, args, kwargs)
                call.result = tx.stack[-1]
                self._attempt.recordings.setdefault(type(real_object(callee)), []).append(recording)
            else:
                call_function(tx, callee, args, kwargs)
        finally:
            self._is_in_a_block = False

    def _is_a_block(self, tx: Translator, callee: Variable) -> bool:
        """Say whether this calls a child of a list of modules, from the frame's own graph and not from a subgraph."""
        if not isinstance(real_object(callee), torch.nn.Module) or tx.output.current_tracer.parent is not None:
            return False
        if tx.output.traced_code is not self._trace.code or dynamo.has_nested_graph_breaks():
            return False
        return type(callee.realize()).__name__ in _MODULES and bool(self._siblings_of(callee.realize()))

    def _siblings_of(self, block: Variable) -> list[torch.nn.Module]:
        """Return the other modules of the block's class in the list that it came from."""
        module, known = real_object(block), self._trace.reads.values
        holders = (known[base][0] for base in values.bases_of(block.source) if base in known) if block.source else ()
        holder = next((each for each in holders if isinstance(each, torch.nn.Module) and each is not module), None)
        children = holder.children() if isinstance(holder, _LISTS) else ()
        return [child for child in children if type(child) is type(module) and child is not module]

    def _prepare(self, tx: Translator, call: Call) -> tuple[Stamp | None, Recording | None]:
        """Return how to stamp out a block, or else a recording for it if a later block could be stamped out."""
        module = real_object(call.callee)
        recordings = self._attempt.recordings.get(type(module), [])
        try:
            for recording in reversed(recordings):
                if stamp := self._stamp_like(tx, recording, call):
                    return stamp, None
            with private.DisableTorchFunction():
                has_twin = any(Pairing().add(module, other) for other in self._siblings_of(call.callee))
            if has_twin and len(recordings) < MAX_RECORDINGS:
                return None, Recording(tx, self._trace, self._attempt.writes, call)
        except Exception as error:
            raise_if_emergency(error)
            log.debug("blocks are traced one by one from here on", exc_info=True)
            self._is_off = True
            dynamo.start_over(tx, "stamping out a block failed")
        return None, None

    def _stamp_like(self, tx: Translator, recording: Recording, call: Call) -> Stamp | None:
        match, templates = Match(recording), self._attempt.templates
        with private.DisableTorchFunction():
            if not match.add_call(call):
                return None
            if (key := (recording, match.likeness())) not in templates:
                templates[key] = template_for(match, self._never_alone)
        stamp = Stamp(tx, match, template) if (template := templates[key]) else None
        return stamp if stamp and stamp.may_begin() else None

    def _stamp_out(self, tx: Translator, stamp: Stamp, call: Call) -> None:
        """Stamp out a block and push its result, or else have Dynamo start over and trace more."""
        try:
            tx.push(stamp.run(realized(call.callee)))
        except Exception as error:
            raise_if_emergency(error)
            log.debug("a block differs from the recorded one", exc_info=True)
            if stamp.traced and len(self._never_alone) < MAX_RESTARTS:
                self._never_alone.add(stamp.traced.site)
            else:
                self._is_off = True
            dynamo.start_over(tx, "a block differs from the one that it was stamped out from")
        reads = self._trace.reads
        self._attempt.stamped.append((stamp.template, stamp.match.moves))
        reads.stamped.append([(move.first, move.second) for move in stamp.match.moves])
        for first, second in stamp.match.pairing.own.values():
            if id(first) in reads.copies:
                reads.copy(second)
