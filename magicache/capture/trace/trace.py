"""Watch Dynamo compile one frame, and keep what it throws away afterwards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch._dynamo.exc import ObservedException
from torch._dynamo.guards import convert_to_concrete_values
from torch._dynamo.variables import UserFunctionVariable

from magicache.capture.trace.reads import Meet, TraceReads, hooks_for
from magicache.torch_compat.compiler.protocols import (
    Guard,
    GuardBuilder,
    GuardManager,
    OutputGraph,
    Source,
    Translator,
    Variable,
)
from magicache.torch_compat.patches import patched
from magicache.torch_compat.protocols import Function


class ConstantCall(NamedTuple):
    """One call of an `assume_constant_result` function."""

    function: Function
    arguments: list[tuple[str, object]] | None  # each with its keyword, if it has one; None unless all are constants
    problem: str  # why it must not be called again
    result: object


@dataclass
class Trace:
    """What Dynamo's last attempt at a frame saw. It starts over at a graph break, and for some floats."""

    started: bool = False
    guards: list[Guard] = field(default_factory=list)
    dropped: list[Guard] = field(default_factory=list)  # by `guard_filter_fn`
    ordered: list[Source] = field(default_factory=list)  # dicts whose order was relied on
    static_sizes: dict[Source, list[list[int | None]]] = field(default_factory=dict)
    alias_guards: list[Any] = field(default_factory=list)
    code: list[CodeType] = field(default_factory=list)  # all that was inlined
    installed: set[str] = field(default_factory=set)  # globals that Dynamo made
    closures: set[FunctionType] = field(default_factory=set)  # inlined, with no guards on cells and defaults
    reads: TraceReads = field(default_factory=TraceReads)
    names: set[str] = field(default_factory=set)  # of attributes that were looked up, perhaps spelt in no code
    constant_calls: list[ConstantCall] = field(default_factory=list)
    lacks_guards: bool = False  # Dynamo's own check must not be used. See Note [Guards of stamped blocks]

    def keep(self, output: OutputGraph, guards: Collection[Guard]) -> None:
        """Copy the guards and all else that we need from Dynamo's output graph, before Dynamo clears it."""
        self.guards, kept = list(guards), set(map(id, guards))
        self.dropped = [guard for guard in output.guards if id(guard) not in kept]
        self.ordered = sorted(output.guard_on_key_order, key=lambda source: source.name)
        self.alias_guards = list(output.aotautograd_guards)
        self.code = list({id(code): code for code in output.traced_code}.values())
        self.installed = set(output.installed_globals)
        self.static_sizes = {
            source: [convert_to_concrete_values(traits[trait]) for trait in ("size", "stride")]
            for source, traits in output.input_source_to_sizes_strides.items()
            if traits["stride"] is not None
        }


@contextlib.contextmanager
def observing(
    code: CodeType, run_constant: Callable[..., tuple[object, str]], meet: Meet, starting: Callable[[], None]
) -> Iterator[Trace]:
    """Yield a Trace that is filled while Dynamo compiles `code` in the block.

    `run_constant` calls an `assume_constant_result` function, and returns its result and a problem, if it has one.
    """
    trace = Trace()

    def on_guards(
        finish_guards: Function,
        self: GuardManager,
        builder: GuardBuilder,
        guards: list[Guard],
        *args: object,
        **kwargs: object,
    ) -> object:
        if builder.f_code is code:
            trace.keep(self.output_graph, guards)
        return finish_guards(self, builder, guards, *args, **kwargs)

    def on_translate(translate: Function, self: Translator) -> object:
        if self.f_code is not code:
            return translate(self)
        try:
            starting()
        except BaseException:
            self.output.mark_bytecode_tracing_stop()  # else a timer stays open, and logs an error at exit
            raise
        trace.started = True
        trace.constant_calls.clear()
        trace.reads = TraceReads()
        trace.closures.clear()
        trace.code = self.output.traced_code  # which grows, and which the backend wants before `keep` is called
        try:
            return translate(self)
        except BaseException:  # the frame may get skipped, and then no guards are built
            trace.keep(self.output, self.output.guards)
            raise

    def on_inline(inline: Function, parent: Translator, function: Any, *args: object, **kwargs: object) -> Translator:
        """List each inlined callee.

        Dynamo lists only one that returns: not one that raises, or whose arguments do not fit.
        """
        trace.reads.inlined += 1
        try:
            callee = inline(parent, function, *args, **kwargs)
        except ObservedException:
            parent.output.traced_code.append(function.get_code())
            raise
        parent.output.traced_code.append(callee.f_code)
        function = vars(function).get("im_func", function)  # from torch 2.16, a method only holds its function
        trace.reads.copy(vars(function).get("fn"))
        if not function.source and isinstance(function, UserFunctionVariable):
            trace.closures.add(function.fn)
        return callee

    def on_constant_call(
        call_once: Function,
        tx: object,
        function: Function,
        name: str,
        args: list[Variable],
        kwargs: dict[str, Variable],
    ) -> Variable:
        given = [*(("", argument) for argument in args), *kwargs.items()]
        constant = all(argument.is_python_constant() for _, argument in given)
        arguments = [(keyword, argument.as_python_constant()) for keyword, argument in given] if constant else None

        def recorded(*values: object, **keywords: object) -> object:
            result, problem = run_constant(function, values, keywords)
            trace.constant_calls.append(ConstantCall(function, arguments, problem, result))
            return result

        return call_once(tx, recorded, name, args, kwargs)

    hooks = {
        "torch._dynamo.guards:CheckFunctionManager.compile_check_fn": on_guards,
        "torch._dynamo.symbolic_convert:InstructionTranslator.run": on_translate,
        "torch._dynamo.symbolic_convert:InliningInstructionTranslator.build_inline_tracer": on_inline,
        "torch._dynamo.variables.functions:invoke_and_store_as_constant": on_constant_call,
    }
    with patched(hooks | hooks_for(lambda: trace.reads, meet)):
        yield trace
