"""Bring a stored frame back: its bytecode, and the globals that Dynamo installed for it."""

from __future__ import annotations

import contextlib
import itertools
import types
from collections.abc import Callable
from typing import Any

from magicache.artifacts import unpickling
from magicache.artifacts.records import GraphGlobal, ModuleGlobal, ObjectGlobal, ResumeGlobal, SourceGlobal, StoredFrame
from magicache.config import Settings
from magicache.cpython.names import load_module
from magicache.fingerprint.values import code_digest
from magicache.replay import lines
from magicache.replay.graph.load import load_graph
from magicache.replay.stand_ins import DynamoModule
from magicache.state import distributed
from magicache.state.devices import current_gpu
from magicache.store import Store, Variant
from magicache.torch_compat import frame_hook, private
from magicache.torch_compat.protocols import Frame
from magicache.torch_compat.releases import if_imported

_bindings = itertools.count()
_graphs: dict[tuple[object, ...], Callable[..., Any]] = {}
# Variants that break at one place share the code that resumes there, and so its compiled entries.
_resumes: dict[tuple[object, ...], types.CodeType] = {}


def load_frame(
    store: Store, settings: Settings, variant: Variant, frame: Frame, values: list[Any]
) -> tuple[types.CodeType, list[str]]:
    """Return the code to run in place of `frame`, and the names of the globals that hold its graph.

    `values` has the live value of each source in the variant's premises.
    """
    stored: StoredFrame = unpickling.loads(store.read(variant, "frame"), frame.f_globals, values)
    moves = lines.moves(stored.lines, frame.f_code, values)
    installed: dict[str, object] = {}
    for name, record in stored.globals.items():
        match record:
            case GraphGlobal(held, inlined):
                installed[name] = _entry(_graph(store, settings, variant), tuple(values[i] for i in held), inlined)
            case ResumeGlobal(code, form, scope, imports, is_skipped):
                moved = lines.moved(code, moves)
                if is_skipped:
                    frame_hook.skip_only(moved)
                installed[name] = _resume(moved, form, scope, imports)
            case SourceGlobal(source):
                installed[name] = values[source]
            case ModuleGlobal(module) if private.is_dynamo(module):
                orders = {id(if_imported(registry)): keys for registry, keys in stored.orders.items()}
                installed[name] = DynamoModule(module, stored.uses_streams, orders)
            case ModuleGlobal(module):
                installed[name] = load_module(module)
            case ObjectGlobal(value):
                installed[name] = frame.f_builtins if value is None else value
    # Dynamo's names are counters of the process that made them, and would collide with this one's.
    prefix = f"__magicache_{next(_bindings)}"
    frame.f_globals.update({prefix + name: value for name, value in installed.items()})
    code = lines.moved(stored.code, moves)
    graphs = [prefix + name for name, record in stored.globals.items() if isinstance(record, GraphGlobal)]
    names = tuple(prefix + name if name in installed else name for name in code.co_names)
    return code.replace(co_names=names), graphs


def _graph(store: Store, settings: Settings, variant: Variant) -> Callable[..., Any]:
    if variant.details.live:  # the graph holds objects of this model, so no other may share it
        return load_graph(store, settings, variant)
    in_the_job = (distributed.rank(), *distributed.labels().items())  # for the groups and meshes that it has bound
    place = (variant.key, variant.blobs["graph"], settings.direct_load, current_gpu(), in_the_job)
    if place not in _graphs:
        _graphs[place] = load_graph(store, settings, variant)
    return _graphs[place]


def _entry(graph: Callable[..., Any], held: tuple[object, ...], inlined: list[str]) -> Callable[..., Any]:
    """Return the function by which the bytecode calls a graph.

    It turns off the `inlined` kinds of __torch_function__, whose work is already in the graph.
    """

    def run_graph(*inputs: object) -> Any:
        if not inlined:
            return graph(*held, *inputs)
        modes = range(private.function_mode_count() if "modes" in inlined else 0)
        popped = [private.pop_function_mode() for _ in modes]
        try:
            with private.DisableTorchFunctionSubclass() if "subclasses" in inlined else contextlib.nullcontext():
                return graph(*held, *inputs)
        finally:
            for mode in reversed(popped):
                private.push_function_mode(mode)

    frame_hook.shield(run_graph.__code__)
    return run_graph


def _resume(code: types.CodeType, form: str, scope: dict[str, Any], imports: dict[str, str]) -> object:
    """Return a resume function in the form that the bytecode wants.

    Dynamo may trace it, so it keeps its global names.
    """
    code = _resumes.setdefault((id(scope), code.co_qualname, code.co_firstlineno, code_digest(code)), code)
    for name, module in imports.items():
        scope.setdefault(name, load_module(module))
    if form == "code":
        return code
    if form == "function":
        return types.FunctionType(code, scope)
    return lambda closure: types.FunctionType(code, scope, None, None, closure)
