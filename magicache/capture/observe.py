"""Watch Dynamo compile one frame, and keep what it throws away afterwards."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo import symbolic_convert
from torch._dynamo.variables import functions

from magicache.capture.dict_reads import guarding_dicts


@dataclass
class Trace:
    """Of the last attempt: Dynamo restarts its analysis at a graph break, and for some floats."""

    started: bool = False
    guards: list[Any] = field(default_factory=list)
    ordered: list[Any] = field(default_factory=list)  # sources of dicts whose order was relied on
    static_sizes: dict[Any, list[list[int | None]]] = field(default_factory=dict)
    alias_guards: list[Any] = field(default_factory=list)
    code: list[CodeType] = field(default_factory=list)  # all that was inlined
    installed: set[str] = field(default_factory=set)  # globals that Dynamo made
    lookups: list[tuple[CodeType, object, str]] = field(default_factory=list)  # who asked hasattr or getattr of what
    variables: set[bytes] = field(default_factory=set)  # of the environment
    printed: list[Any] = field(default_factory=list)  # sources of modules that were given to str or repr
    # assume_constant_result functions, with their arguments if all are constants
    constant_calls: list[tuple[Any, list[Any] | None]] = field(default_factory=list)

    def keep(self, output: Any, guards: Any) -> None:
        self.guards = list(guards)
        self.ordered = sorted(output.guard_on_key_order, key=lambda source: source.name)
        self.alias_guards = list(output.aotautograd_guards)
        self.code = list(output.traced_code)
        self.installed = set(output.installed_globals)
        self.static_sizes = {
            source: [dynamo_guards.convert_to_concrete_values(traits[trait]) for trait in ("size", "stride")]
            for source, traits in output.input_source_to_sizes_strides.items()
            if traits["stride"] is not None
        }


@contextlib.contextmanager
def observing(code: CodeType) -> Iterator[Trace]:
    """The caller holds Dynamo's compile lock, so no other thread meets these patches."""
    trace = Trace()
    manager, translator = dynamo_guards.CheckFunctionManager, symbolic_convert.InstructionTranslator
    any_translator = symbolic_convert.InstructionTranslatorBase
    finish_guards, translate, call = manager.compile_check_fn, translator.run, any_translator.call_function
    call_once, load_builtin = functions.invoke_and_store_as_constant, any_translator.load_builtin_from_argval

    def on_guards(self: Any, builder: Any, guards: Any, *args: Any, **kwargs: Any) -> Any:
        if builder.f_code is code:
            trace.keep(self.output_graph, guards)
        return finish_guards(self, builder, guards, *args, **kwargs)

    def on_translate(self: Any) -> Any:
        if self.f_code is not code:
            return translate(self)
        trace.started = True
        trace.constant_calls.clear()
        trace.lookups.clear()
        trace.variables.clear()
        trace.printed.clear()
        try:
            return translate(self)
        except BaseException:  # the frame may get skipped, and then no guards are built
            trace.keep(self.output, self.output.guards)
            raise

    def on_call(self: Any, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            return call(self, function, args, kwargs)
        finally:  # by now Dynamo has looked at both, so looking adds no guard
            builtin = _builtin(function)
            if builtin in (hasattr, getattr) and len(args) > 1 and args[1].is_python_constant():
                trace.lookups.append((self.f_code, getattr(args[0], "value", None), str(args[1].as_python_constant())))
            elif builtin in (str, repr) and args and isinstance(getattr(args[0], "value", None), torch.nn.Module):
                trace.printed += [args[0].source] if args[0].source else []

    def on_builtin(self: Any, name: str) -> Any:
        if name not in self.f_builtins:  # an undefined global, whose NameError may be caught
            trace.lookups.append((self.f_code, sys.modules.get(self.f_globals.get("__name__")), name))
        return load_builtin(self, name)

    def on_constant_call(tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        constant = not kwargs and all(argument.is_python_constant() for argument in args)
        trace.constant_calls.append((function, [a.as_python_constant() for a in args] if constant else None))
        return call_once(tx, function, name, args, kwargs)

    with (
        mock.patch.object(manager, "compile_check_fn", on_guards),
        mock.patch.object(translator, "run", on_translate),
        mock.patch.object(any_translator, "call_function", on_call),
        mock.patch.object(any_translator, "load_builtin_from_argval", on_builtin),
        mock.patch.object(functions, "invoke_and_store_as_constant", on_constant_call),
        guarding_dicts(trace.variables),
    ):
        yield trace


def _builtin(function: Any) -> object:
    function = function.unwrap()
    return function.as_python_constant() if type(function).__name__.endswith("BuiltinVariable") else None
