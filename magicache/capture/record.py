"""Make the variant of a frame from what was observed while Dynamo compiled it."""

import marshal
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from magicache import frame_hook
from magicache.capture import shapes, unguarded
from magicache.capture.builder import TableBuilder
from magicache.capture.bytecode import frame_blob, uses_streams
from magicache.capture.graphs import Graph
from magicache.capture.guards import GuardTranslator
from magicache.capture.lookups import require_reads, require_resolution
from magicache.capture.observe import Trace
from magicache.capture.secrets import Secrets
from magicache.errors import Unportable
from magicache.keys.patches import dispatched_operators
from magicache.premises import binding
from magicache.premises.explain import explain_premise, readable
from magicache.premises.kinds import has_tensors
from magicache.premises.state import is_storable, portable_state
from magicache.premises.table import Table, check
from magicache.store.records import Kind


@dataclass
class Record:
    kind: Kind
    contents: dict[str, bytes]  # by role
    details: dict[str, Any] = field(default_factory=dict)
    fallback: str = ""
    recheck: binding.Recheck | None = None  # the premises, bound as a warm process would bind them


def skip_record(frame: Any, trace: Trace, answer: Any) -> Record | None:
    """A skip is never wrong, only slow, so its premises need only say when to ask Dynamo again."""
    actions = frame_hook.skip_of(answer)
    if actions is None or torch._C._len_torch_dispatch_stack() or torch._dynamo.config.suppress_errors:
        return None
    builder = TableBuilder(frame, Secrets(trace), {})
    if trace.started:
        guards = GuardTranslator(builder, trace, frame)
        guards.translate(with_sizes=False)
        for name, value in sorted(trace.reads.variables.items()):
            builder.require_variable(name, value)
        unguarded.pin_inlined_code(builder, trace, frame, guards.registries)
    elif not torch._dynamo.trace_rules.check(frame.f_code) and not has_tensors(frame.f_locals):
        builder.require(builder.source("L"), "tensorless")
    table, checks = builder.finish({})
    if builder.secrets.are_in([table.to_json(), checks]):
        return None
    return Record("skip", {"premises": table.to_json(), "checks": checks}, {"skip": actions})


def frame_record(frame: Any, trace: Trace, answer: Any, graphs: list[Graph], aot: bool) -> Record:
    """Whole if `aot` and nothing stands against it. Else its premises only explain misses and recall shapes."""
    state, secrets = portable_state(), Secrets(trace)
    # Dynamo itself fills an optimizer's state while it traces, and so does the premise that stands for that.
    has_optimizer = any(name.startswith("__optimizer_") for name in trace.installed)
    builder = TableBuilder(frame, secrets, {} if has_optimizer else trace.reads.copies)
    builder.problems += [graph.refusal for graph in graphs if graph.refusal]
    if len(graphs) > 1:
        builder.problems.append("it was split into several graphs")
    if not is_storable(state):
        builder.problems.append("it runs under a torch.func transform or traceable saved-tensor hooks")
    with torch._C.DisableTorchFunction():
        host = _pin_machine(builder, answer.guarded_code.code, graphs)
        guards = GuardTranslator(builder, trace, frame)
        guards.translate(with_sizes=True)
        require_reads(builder, guards, trace)
        places = unguarded.pin_inlined_code(builder, trace, frame, guards.registries)
        unguarded.pin_constant_calls(builder, guards, trace)
        unguarded.pin_optimizers(builder, trace, frame)
        held = [source for graph in graphs for source in _pin_graph(builder, guards, graph)]
        require_resolution(builder, trace)
        if aot:
            unguarded.pin_source_files(builder, frame)
        table, checks = builder.finish(state)
    if secrets.are_in([table.to_json(), checks]):
        builder.problems.append("a premise would spell out a long key, which may be a secret")
        table, checks = TableBuilder(frame, secrets, {}).finish(state)
    contents = {"premises": table.to_json(), "checks": checks, "history": shapes.history(frame, secrets)}
    recheck = None
    if aot and not builder.problems:
        with builder.covering("its bytecode"):
            blob = frame_blob(answer.guarded_code.code, frame, guards, graphs[0] if graphs else None, held)
        with builder.covering("its premises"):
            recheck = _verified(contents["premises"], checks, frame)
        if not builder.problems:
            contents["frame"] = blob
    stored = [graph.variant.details for graph in graphs if graph.variant]
    details = {"places": places, "inputs": _signature(table), "host": host}
    details["graphs"] = [graph.variant.key for graph in graphs if graph.variant]
    details |= {"paths": [of["path"] for of in stored], "indirect": [of["indirect"] for of in stored if of["indirect"]]}
    fallback = builder.problems[0] if aot and builder.problems else ""
    return Record("aot" if "frame" in contents else "jit", contents, details, fallback, None if fallback else recheck)


def _pin_machine(builder: TableBuilder, code: CodeType, graphs: list[Graph]) -> dict[str, str]:
    """Require the devices that the graphs run on, and give the host's traits if it is one of them.

    These premises come first, so that another machine's variant is turned down at once.
    """
    devices = [device for graph in graphs if graph.reliance for device in graph.reliance.devices]
    if torch.accelerator.is_available() and uses_streams(code, graphs[0] if graphs else None):
        devices.append(str(torch.accelerator.current_accelerator()))
    for device in devices:
        builder.require(builder.nowhere(), "machine", device)
    needs_host = any(graph.variant and graph.variant.details["host"] for graph in graphs)
    return builder.require(builder.nowhere(), "machine", "cpu") if needs_host else {}


def _pin_graph(builder: TableBuilder, guards: GuardTranslator, graph: Graph) -> list[int]:
    """Gives the sources of the tensors that the graph holds."""
    held: list[int] = []
    if graph.variant:
        with builder.covering("a Python kernel for one of torch's ops"):
            ops = sorted({*graph.variant.details["ops"], *dispatched_operators()})
            builder.require(builder.nowhere(), "python kernels", ops)
    if graph.reliance:
        unguarded.pin_graph(builder, guards, graph.reliance, graph.variant.details["mutated"] if graph.variant else [])
        for source in graph.reliance.sources[: graph.held]:
            with builder.covering("a tensor that is baked into its graph"):
                if source is None or type(source).__name__ == "ConstantSource":
                    raise Unportable("it was made while tracing")
                held.append(guards.source(source))
                builder.require(held[-1], "instance")
    return held


def _verified(premises: bytes, checks: bytes, frame: Any) -> binding.Recheck:
    """Check the premises as a later process will. One that fails here would never hit."""
    table = Table.from_json(premises)
    accessors, code = marshal.loads(checks)
    result = check(table, accessors, frame)
    if result.difference is not None:
        raise Unportable(f"they change while it compiles: {explain_premise(result.difference, {}).text}")
    recheck = binding.bind(table, code, result.values, frame)
    if not recheck(frame.f_locals):
        raise Unportable("they cannot be checked on later calls")
    return recheck


def _signature(table: Table) -> list[dict[str, Any]]:
    """The tensors that the frame reads, but for plain parameters, of which a model has too many to list."""
    tensors = [(source, seen) for source, kind, _, seen in table.premises if kind == "tensor"]
    traits = ("dtype", "size", "device", "placements")
    return [
        {"name": readable(table.expression(source)), **{trait: seen[trait] for trait in traits}}
        for source, seen in tensors
        if seen["type"] != "Parameter"
    ][:64]
