"""The key: an ordered list of named factors, all known before tracing.

Left out: paths, line numbers and host names, so that a checkout may move; weights, which are graph
inputs; the model's tag; whether AOT is on, as both modes share the store; and the host's CPU, the rank and
the process groups, which are premises of only those frames that depend on them.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from dataclasses import field
from typing import Any

import torch

from magicache.config import Options
from magicache.cpython import trampoline
from magicache.cpython.names import class_name, home, module_name
from magicache.errors import Unportable
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.values import code_digest, digest
from magicache.keys import compiler_config, cpu, machine, process_state
from magicache.record import Record
from magicache.state import compiler_marks, devices, distributed, layouts, triton_setup
from magicache.state.arguments import tensors_in
from magicache.torch_compat import private
from magicache.torch_compat.protocols import Frame

# This versions what a variant holds and what is checked before a load. No release loads a variant of another version.
ARTIFACT_VERSION = 4
_OF_THE_FRAME = ("frame", "code", "model", "dynamic_arg_dims", "recompile_limit", "split_blocks")

Factors = dict[str, str]


class Key(Record):
    factors: Factors
    # The values behind those factors that hold the program's code.
    user_callables: dict[str, object] = field(default_factory=dict, compare=False, repr=False)

    @property
    def digest(self) -> str:
        return digest(self.factors)

    def for_graph(self, graph: str) -> Key:
        """Return the key of a graph, which is the same whichever Python code it was traced from."""
        factors = {name: text for name, text in self.factors.items() if name not in _OF_THE_FRAME}
        return Key(factors | {"graph": graph}, self.user_callables)


def frame_key(frame: Frame, options: Options, cpu_level: str) -> Key:
    """Return the key of a frame. Raise Unportable if the frame must not use the store."""
    chosen = {"backend": compiler_config.backend(options.backend)}
    chosen |= {"guard_filter_fn": options.guard_filter} if options.guard_filter else {}
    chosen |= compiler_config.overrides(options.options, options.backend)
    factors, user_callables = compiler_config.fingerprints(chosen)
    factors |= compiler_config.variables() | {"MAGICACHE_CPU": cpu.usable(cpu_level)}
    if options.backend not in ("aot_eager", "eager"):
        triton_setup.settle_libdevice({name.replace("-", "_"): value for name, value in options.options.items()})
    for part in _PARTS:
        factors |= part(frame, options)
    if distributed.has_ranks() and (name := compiler_config.collective_switch(factors)):
        raise Unportable(f"{name} makes the ranks compile together, so a hit or a lock on one would strand the others")
    return Key({name: text for name, text in factors.items() if text}, user_callables)


def frame_name(frame: Frame) -> str:
    """Return the name that people know a frame by. That of a decorator's wrapper is the decorated function's."""
    code = frame.f_code
    if "<locals>" in code.co_qualname and code.co_flags & inspect.CO_VARARGS:
        held = [frame.f_locals.get(name) for name in code.co_freevars]
        functions = [each for each in held if type(each) is types.FunctionType]
        if len(functions) == 1 and type(inner := inspect.unwrap(functions[0])) is types.FunctionType:
            return f"{home(inner)}.{inner.__qualname__}"
    return _name_of_code(frame)


def _name_of_code(frame: Frame) -> str:
    name = private.name_of_code(frame.f_code)
    return name if frame.f_globals is vars(trampoline) else f"{module_name(frame.f_globals)}.{name}"


def _frame(frame: Frame, options: Options) -> Factors:
    return {
        "format": f"artifacts of version {ARTIFACT_VERSION}",
        "frame": _name_of_code(frame),
        "code": f"#{code_digest(frame.f_code)}",
    }


def _model(frame: Frame, options: Options) -> Factors:
    """Name the model's class, to keep different models apart where they enter through one shared decorator."""
    values = [*frame.f_locals.values()]
    values += [value[0] for value in values if type(value) is tuple and value]
    models = (class_name(type(value)) for value in values if isinstance(value, torch.nn.Module))
    return {"model": next(models, "")}


def _software(frame: Frame, options: Options) -> Factors:
    return {"python": machine.python_build(), "torch": machine.torch_build(), **process_state.key_factors()}


def _side_effects(frame: Frame, options: Options) -> Factors:
    return {"aten ops with side effects": f"#{digest(compiler_marks.aten_ops_with_side_effects())}"}


def _arguments(frame: Frame, options: Options) -> Factors:
    return {
        "mode": options.mode or "",
        "dynamic": "" if options.dynamic is None else str(options.dynamic),
        "fullgraph": "True" if options.fullgraph else "",
        "name": options.name or "",
        "recompile_limit": "" if options.recompile_limit is None else str(options.recompile_limit),
        "dynamic_arg_dims": str(options.dynamic_arg_dims or ""),
        "split_blocks": "True" if options.split_blocks else "",
        "extra_key": fingerprint(options.extra_key, Depth.STATELESS) if options.extra_key else "",
    }


def _buckets(frame: Frame, options: Options) -> Factors:
    return {"DDP bucket size": str(distributed.ddp_bucket_bytes() or "")}  # Dynamo splits graphs by it


def _tensors(frame: Frame, options: Options) -> Factors:
    """Describe the placements and meshes of inputs, parameters and buffers, and the accelerators that they are on."""
    if not layouts.may_have_layouts() and not torch.cuda.is_initialized():
        return {}
    factors: Factors = {}
    gpus = set()
    for argument, value in frame.f_locals.items():
        for name, tensor in tensors_in(value, argument):
            if layout := layouts.layout(tensor):
                factors[f"{name}: placements"] = layout
            if tensor.is_cuda:
                gpus.add(tensor.device)
    for gpu in sorted(map(devices.spelt, gpus)):
        factors |= machine.traits(gpu)
    return factors


_PARTS: tuple[Callable[[Any, Options], Factors], ...] = (
    _frame,
    _model,
    _software,
    _side_effects,
    _arguments,
    _buckets,
    _tensors,
)
