"""Write Dynamo's bytecode for a frame, and the globals that it installed, for `replay/frame.py` to load."""

import builtins
import dis
import types
from collections.abc import Iterable, Iterator

from magicache.artifacts import pickling, records
from magicache.capture.graph import Graph
from magicache.capture.trace.guards import GuardTranslator
from magicache.cpython.names import codes_in, reference
from magicache.errors import Unportable
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.hidden import Text
from magicache.fingerprint.public import strings_in
from magicache.torch_compat.compiler import dynamo
from magicache.torch_compat.protocols import Frame
from magicache.torch_compat.releases import if_imported


def frame_blob(
    code: types.CodeType,
    frame: Frame,
    guards: GuardTranslator,
    graph: Graph | None,
    held: list[int],
    recallable: set[Text],
) -> bytes:
    """Return the blob `frame`, or raise Unportable.

    `held` are the sources of the tensors that the graph holds. `recallable` has the strings that a check finds.
    """
    trace = guards.trace
    written = {name for traced in trace.code for name in traced.co_names} | vars(builtins).keys()
    installed: dict[str, records.Global] = {}
    for name in _globals_used(code):
        is_module = name not in written and isinstance(frame.f_globals.get(name), types.ModuleType)
        if is_module or name in trace.installed:
            value = frame.f_globals[name]
            source = guards.table.class_source(value) if isinstance(value, type) else None
            if source is None:
                installed[name] = _installed(name, value, frame, graph, held)
            else:
                installed[name] = records.SourceGlobal(source)
        elif name not in written:
            raise Unportable(f"its bytecode reads {name}, which Dynamo made while tracing")
    _check_constants(code, frame)
    if any(type(constant) is int and constant in guards.table.addresses for constant in code.co_consts):
        raise Unportable("it keeps the id() of an object")
    # Bytecode finds a key by its position, and no premise says where a registry's keys are.
    used = [name for name in guards.registries if {"dict_keys_getitem", name.rpartition(".")[2]} <= set(code.co_names)]
    orders = {name: list(dict.keys(if_imported(name))) for name in used}
    if orders and "clear" in code.co_names:
        raise Unportable("it may rewrite a library's registry")
    codes = [code, *(record.code for record in installed.values() if isinstance(record, records.ResumeGlobal))]
    stored = records.StoredFrame(code, installed, orders, uses_streams(code, graph), _lines(codes, frame, guards))
    secrets = guards.table.secrets
    constants = strings_in(constant for inner in codes_in(code) for constant in _leaves(inner.co_consts))
    hidden = set(filter(secrets.may_be_one, constants))
    pickler = pickling.Pickler(frame.f_globals, hidden, class_source=guards.table.class_source)
    blob = pickler.dumps(stored)
    if not pickler.hashed <= recallable or secrets.are_in([blob]):
        raise Unportable("it holds text that it made from a string which may be a secret")
    return blob


def _leaves(constants: Iterable[object]) -> Iterator[object]:
    for constant in constants:
        if isinstance(constant, list | tuple | dict):
            yield from _leaves(constant.items() if isinstance(constant, dict) else constant)
        else:
            yield constant


def _lines(codes: list[types.CodeType], frame: Frame, guards: GuardTranslator) -> list[records.Lines]:
    """Return the line tables of the frame's function, and of each inlined function that one of `codes` is part of."""
    starts = {(inner.co_filename, inner.co_firstlineno) for code in codes for inner in codes_in(code)}
    inlined = {id(code) for code in guards.trace.code if code is not frame.f_code}
    originals: dict[int | None, types.CodeType] = {None: frame.f_code}
    for source, value in guards.table.instances((types.FunctionType, types.CodeType)):
        code = getattr(value, "__code__", value)
        if id(code) in inlined and any((code.co_filename, line) in starts for *_, line in code.co_lines()):
            inlined.remove(id(code))
            originals[source] = code
    return [
        records.Lines(source, code.co_filename, [(c.co_firstlineno, c.co_linetable) for c in codes_in(code)])
        for source, code in originals.items()
    ]


def uses_streams(code: types.CodeType, graph: Graph | None) -> bool:
    """Say whether a frame needs the streams, events and other such objects that Dynamo's bytecode offers its graph."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname.startswith("LOAD_")]
    # An offer asks for the current stream once. If it is asked for again, the frame keeps or returns it.
    is_kept = names.count("get_current_stream") > names.count("store_user_object_weakrefs")
    is_only_offered = names.count("get_current_stream") == 1 and not is_kept
    takes_offer = bool(graph and graph.uses and graph.uses.uses_streams)
    return is_kept or takes_offer or ("store_user_object_weakrefs" in names and not is_only_offered)


def _globals_used(code: types.CodeType) -> list[str]:
    return sorted({step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"})


def _installed(name: str, value: object, frame: Frame, graph: Graph | None, held: list[int]) -> records.Global:
    """Return the record from which a load makes again a global that Dynamo installed."""
    if isinstance(value, types.ModuleType):
        return records.ModuleGlobal(value.__name__)
    if value is frame.f_builtins:
        return records.ObjectGlobal(None)
    if graph and name.startswith(dynamo.GRAPH):
        return records.GraphGlobal(held, dynamo.inlined_torch_functions(value, graph.run))
    if name.startswith(dynamo.RESUME):
        return _resume(value, frame)
    if name.startswith(dynamo.COMPREHENSION):
        return _resume(value, frame).replace(is_skipped=True)
    if value is frame.f_globals or (isinstance(value, type | types.BuiltinFunctionType) and reference(value)):
        return records.ObjectGlobal(value)
    if name.startswith(dynamo.RANDOM_VALUES):
        raise Unportable("it calls Python's random module")
    raise Unportable(f"its bytecode needs a {type(value).__qualname__} of this process")


def _resume(value: object, frame: Frame) -> records.ResumeGlobal:
    """Return the record of a resume function."""
    code, form, scope = dynamo.resume_parts(value, frame.f_globals)
    _check_constants(code, frame)
    used = _globals_used(code)
    if any(name.startswith((dynamo.RESUME, dynamo.COMPREHENSION, dynamo.GRAPH, dynamo.OTHER)) for name in used):
        raise Unportable("the code after its graph break refers to other code that Dynamo made")
    if not _has_name(scope, frame):
        raise Unportable("it breaks the graph in a function that belongs to no module")
    imports = {name: scope[name].__name__ for name in used if name.startswith(dynamo.IMPORT)}
    return records.ResumeGlobal(code, form, scope, imports)


def _check_constants(code: types.CodeType, frame: Frame) -> None:
    """Raise Unportable unless a copy of each constant does as well as the constant itself."""
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            _check_constants(constant, frame)
        elif not _has_name(constant, frame):
            try:
                # A dict among the constants has a function's annotations.
                stateless = list(constant.items()) if type(constant) is dict else constant
                fingerprint(stateless, Depth.STATELESS)
            except Unportable:
                raise Unportable(f"it holds a {type(constant).__qualname__}, an object of this process") from None


def _has_name(scope: object, frame: Frame) -> bool:
    return scope is frame.f_globals or pickling.module_of(scope) is not None
