"""Add premises for the code that was traced or run during a compile. Dynamo guards little of it."""

import dis
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from magicache.capture.trace.builder import TableBuilder
from magicache.capture.trace.guards import GuardTranslator
from magicache.capture.trace.trace import Trace
from magicache.cpython.names import codes_in, home, is_immutable, place_of, resolve
from magicache.cpython.wrappers import functions_in, held_by
from magicache.errors import Unportable
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.values import tensor_digest
from magicache.premises import kinds, objects
from magicache.state.owners import Owner, is_library, owner_of, owner_of_module
from magicache.store.records import Table, escaped
from magicache.torch_compat.compiler import dynamo
from magicache.torch_compat.private import COMPILER_MODULES, is_dynamo_file
from magicache.torch_compat.protocols import Frame

_OF_STATE = frozenset({"state", "state_dict"})


def require_inlined_code(table: TableBuilder, trace: Trace, frame: Frame, registries: set[str]) -> dict[str, str]:
    """Add a premise for each function that was traced, and return their files and lines by qualified name."""
    traced = {id(code): code for code in trace.code if not is_dynamo_file(code.co_filename)}
    covered = list(codes_in(frame.f_code))
    closures = {function for function in trace.closures if not is_library(function) and held_by(function)}
    places = {}
    for value in table.guarded_code():
        code = getattr(value, "__code__", value)
        covered += codes_in(code)
        if isinstance(value, types.FunctionType) and not is_library(value):
            places[f"{home(value)}.{code.co_qualname}"] = place_of(code)
    for cls, source in _classes(table).items():
        with table.refuse_on_error(cls.__qualname__):
            table.require(source, kinds.PROTOCOL)
            for registry in sorted(registries):
                table.require(source, kinds.REGISTERED, registry)
            # Methods are found from the object's own class, which also notices a new override.
            for name, function in _methods(cls):
                if any(id(code) in traced for code in codes_in(function.__code__)):
                    table.require(source, kinds.METHOD, name)
                    covered += codes_in(function.__code__)
                    if function in closures:
                        table.require(source, kinds.CLOSURE, name)
                    if not is_library(function):
                        places[f"{home(cls)}.{cls.__qualname__}.{name}"] = place_of(function.__code__)
    known = set(map(id, covered))
    # Dynamo caches instructions by equal code. So after a reload, a lambda or the like has its code from before.
    inner = {(code.co_filename, code) for code in covered if "<locals>" in code.co_qualname}
    known.update(id(code) for code in traced.values() if (code.co_filename, code) in inner)
    for code in traced.values():
        if id(code) not in known:
            with table.refuse_on_error(f"{code.co_qualname} ({place_of(code)})"):
                is_closure = any(function.__code__ is code for function in closures)
                known.update(map(id, _require_by_name(table, code, is_closure)))
    return places


def require_imports(table: TableBuilder, trace: Trace) -> None:
    """Require that what the program's code imported is still there, used or not: the import may be in a `try`."""
    for (name, *members), code in trace.reads.imports.items():
        if not is_library(code) and owner_of_module(name) is not Owner.TORCH:
            is_slow = (package := name.partition(".")[0]) in COMPILER_MODULES
            call = f"module('importlib.util').find_spec({package!r})" if is_slow else f"imported{(name, *members)!r}"
            table.require_value(table.source(call), Depth.STATELESS)


def require_imports_of_script(table: TableBuilder, trace: Trace) -> None:
    """Require the name of each imported module, as a search may take the script for it. See Note [The script]."""
    importing = (code for code in trace.code if dis.opmap["IMPORT_NAME"] in code.co_code[::2])
    names = {name.rpartition(".")[2] for code in importing for name in code.co_names}
    for source, module in table.instances(types.ModuleType):
        if home(module).rpartition(".")[2] in names and not is_library(module):
            table.require_value(table.source("{0}.__name__", source), Depth.STATELESS)


def require_constant_calls(table: TableBuilder, guards: GuardTranslator, trace: Trace) -> None:
    """Add premises for the `assume_constant_result` functions, whose results are in the graph.

    A load calls each again, so the user's own must have been seen to read no clock or the like, and to change nothing.
    """
    for function, arguments, problem, result in trace.constant_calls:
        with table.refuse_on_error(f"{getattr(function, '__qualname__', function)} (assume_constant_result)"):
            if problem or arguments is None:
                raise Unportable(problem or "its result depends on arguments that are no constants")
            sources = table.locate(function)
            for source in sources:
                table.require_value(source, Depth.CODE)
            spelt = (f"{keyword}={table.spell(value)}".lstrip("=") for keyword, value in arguments)
            call = table.source(f"call_again({', '.join(['{0}', *spelt])})", sources[-1])
            table.require(call, kinds.VALUE, Depth.VALUE, fingerprint(result, Depth.VALUE))
            if isinstance(result, torch.Tensor):
                table.require(call, kinds.WEIGHTS, None, f"#{tensor_digest(result)}")
            guards.results[id(result)] = call


def source_of_constant(guards: GuardTranslator, tensor: torch.Tensor) -> int:
    """Return our source for a tensor that a graph holds and Dynamo has no source for.

    A hit takes it from the call that it repeats.
    """
    if id(tensor) not in guards.results:
        raise Unportable("it was made while tracing")
    return guards.results[id(tensor)]


def require_optimizers(table: TableBuilder, trace: Trace, frame: Frame) -> None:
    """Have a hit make the state of each optimizer whose state Dynamo made. Dynamo keeps a weak reference to those."""
    for name in sorted(name for name in trace.installed if name.startswith(dynamo.OPTIMIZER)):
        with table.refuse_on_error("its optimizer"):
            optimizer = frame.f_globals[name]()
            if not frame.f_globals.get("__name__", "").startswith("torch.optim."):
                # A hit makes the state before the frame starts, and also if the frame then takes another branch.
                around = (code for code in (frame.f_code, *trace.code) if owner_of(code) is not Owner.TORCH)
                if any(_OF_STATE.intersection(code.co_names) for code in around) or objects.state_has_lr(optimizer):
                    raise Unportable("its state is made in the middle of the frame")
            table.require(table.locate(optimizer)[0], kinds.OPTIMIZER)


def require_untraced(table: TableBuilder, guards: GuardTranslator, reads: Table, roots: dict[str, Any]) -> None:
    """Take over the premises of a graph or of untraced code. `roots` has a list of Dynamo's sources as `inputs`."""
    located, known = {}, len(table.problems)
    for name, root in roots.items():
        if not any(f"L[{name!r}]" in template for template, _ in reads.sources):
            continue
        description = "the inputs of its graph" if name == "inputs" else fingerprint(root, Depth.OUTLINE)
        with table.refuse_on_error(getattr(root, "__qualname__", description)):
            if name == "inputs":
                spelt = (
                    table.expression(guards.source(each)) if each and guards.is_outside(each) else "None"
                    for each in root
                )
                located[name] = [table.source(escaped(f"[{', '.join(spelt)}]"))]
            else:
                located[name] = table.locate(root)
                for source in located[name]:
                    table.require_same(source, located[name][0])
    if len(table.problems) == known:
        with table.refuse_on_error("what its untraced code read"):
            table.adopt(reads, lambda name: table.expression(located[name][0]))


def _classes(table: TableBuilder) -> dict[type, int]:
    """Return the Python classes of the objects that the sources lead to, each with a source.

    Classes that a source leads to directly are among them, and so are the user's metaclasses.
    """
    found: dict[type, int] = {}
    for index, value in enumerate(list(table.values)):
        cls = value if isinstance(value, type) else type(value)
        if cls not in found and not is_immutable(cls) and cls not in (torch.Tensor, torch.nn.Parameter):
            known = table.class_source(cls)
            found[cls] = table.type_of(index) if known is None else known
            if not is_library(type(cls)):
                found.setdefault(type(cls), table.type_of(found[cls]))
    return found


def _methods(cls: type) -> Iterable[tuple[str, types.FunctionType]]:
    for base in cls.__mro__:
        for name, attribute in list(vars(base).items()):
            yield from ((name, function) for function in functions_in(attribute))


def _require_by_name(table: TableBuilder, code: types.CodeType, with_cells: bool) -> list[types.CodeType]:
    """Require traced code through the name of the function that it is in, and return all the code that this covers."""
    path = code.co_qualname.partition(".<locals>")[0]
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") == code.co_filename or name == "__main__":
            try:
                found = [inner for f in functions_in(resolve(name, path)) for inner in codes_in(f.__code__)]
            except AttributeError:
                continue
            if any(inner is code for inner in found):
                source = table.source(f"resolve({name!r}, {path!r})")
                table.require_value(source, Depth.CODE)
                if with_cells:
                    table.require(source, kinds.CLOSURE)
                return found
    if owner_of(code) is Owner.PYTHON:  # Dynamo chose it, as when it traces the Python version of a C function
        return []
    if code.co_filename == "<string>":
        raise Unportable("it was generated while tracing, as for a namedtuple; define that outside the compiled code")
    raise Unportable("this function was traced, and no name leads to it")
