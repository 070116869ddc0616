"""Make the variant of a frame from what was observed while Dynamo compiled it."""

from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from magicache.capture.graph import Graph
from magicache.capture.trace import code, history, placement
from magicache.capture.trace.builder import TableBuilder
from magicache.capture.trace.bytecode import frame_blob, uses_streams
from magicache.capture.trace.guards import GuardTranslator
from magicache.capture.trace.secrets import Secrets
from magicache.capture.trace.self_check import silent_hooks
from magicache.capture.trace.stamping.premises import require_stamped
from magicache.capture.trace.trace import Trace
from magicache.capture.trace.values import require_reads, require_resolution
from magicache.capture.untraced.roots import Watch
from magicache.cpython.names import module_name
from magicache.errors import Unportable
from magicache.explain.spelling import readable
from magicache.fingerprint.hidden import Texts
from magicache.fingerprint.public import revealed
from magicache.keys.process_state import is_storable, portable_state
from magicache.premises import binding, kinds, rechecks
from magicache.premises.check import Check, Checks
from magicache.state import libraries
from magicache.state.arguments import has_tensors
from magicache.state.distributed import Question
from magicache.store.records import Details, Table, VariantKind
from magicache.torch_compat import frame_hook
from magicache.torch_compat.compiler import dynamo
from magicache.torch_compat.private import DisableTorchFunction
from magicache.torch_compat.protocols import Frame


@dataclass
class FrameRecord:
    """All that is stored for one variant of a frame, and what this process needs to go on using it."""

    kind: VariantKind
    contents: dict[str, bytes]  # by role
    details: Details
    fallback: str = ""
    recheck: frame_hook.Recheck | None = None  # the premises, bound as a warm process would bind them
    texts: Texts = field(default_factory=Texts)  # that its blobs may recall
    group: str = ""  # the label of the largest group in which it serves only one place


def skip_record(frame: Frame, trace: Trace, answer: frame_hook.Answer) -> FrameRecord | None:
    """Return the record of a frame that Dynamo left to Python, or None if that is not to be stored.

    Skipping a frame is never wrong, so a few premises are enough.
    """
    actions = frame_hook.skip_of(answer)
    if actions is None or dynamo.has_dispatch_modes() or dynamo.config.suppress_errors:
        return None
    builder = TableBuilder(frame, Secrets(trace), {}, {})
    if trace.started:
        guards = GuardTranslator(builder, trace, frame)
        guards.translate(with_sizes=False)
        for name, value in sorted(trace.reads.variables.items()):
            builder.require_variable(name, value)
        code.require_inlined_code(builder, trace, frame, guards.registries)
    elif frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
        # Dynamo does trace the `forward` of one of torch's own modules if that has hooks.
        builder.require(builder.source("L['self']"), kinds.HOOKS)
    if not trace.started and not dynamo.trace_rules.check(frame.f_code) and not has_tensors(frame.f_locals):
        builder.require(builder.source("L"), kinds.TENSORLESS)
    contents = _contents(builder.finish({}))
    return None if builder.secrets.are_in(contents.values()) else FrameRecord("skip", contents, Details(skip=actions))


def limit_record(frame: Frame, trace: Trace, answer: frame_hook.Answer) -> FrameRecord | None:
    """Return the record of a frame that has hit Dynamo's recompile limit, or None if it has not."""
    if (actions := frame_hook.limit_of(answer)) is None:
        return None
    checks = TableBuilder(frame, Secrets(trace), {}, {}).finish({})
    return FrameRecord("skip", _contents(checks), Details(skip=actions))


def _contents(checks: Checks) -> dict[str, bytes]:
    """Return the blobs `premises` and `checks`. People read the first, so it has the text of each public string."""
    table = checks.table
    if checks.legend:
        premises = [_with_public_text(premise, checks.legend) for premise in table.premises]
        table = table.replace(state=revealed(table.state, checks.legend), premises=premises)
    return {"premises": table.to_json(), "checks": checks.to_bytes()}


def _with_public_text(premise: tuple[int, str, Any, Any], legend: dict[str, str]) -> Any:
    source, kind, argument, observed = premise
    is_listing = kind == kinds.PATCHES  # which has thousands of names of functions, and no hash
    return source, kind, argument if is_listing else revealed(argument, legend), revealed(observed, legend)


def frame_record(
    frame: Frame,
    trace: Trace,
    watch: Watch,
    asked: set[Question],
    answer: frame_hook.Answer,
    graphs: list[Graph],
    aot: bool,
) -> FrameRecord:
    """Return the record of a compiled frame, which is stored whole if `aot` and it can be.

    Otherwise its premises only serve to explain misses.
    """
    state, secrets = portable_state(), Secrets(trace)
    # Dynamo itself fills an optimizer's state while it traces, and so does the premise that stands for that.
    has_optimizer = any(name.startswith(dynamo.OPTIMIZER) for name in trace.installed)
    # Guards that a filter has dropped must stay behind all others, so none can wait for the imports then.
    has_imports = bool(trace.reads.imports) and not trace.dropped
    builder = TableBuilder(frame, secrets, {} if has_optimizer else trace.reads.copies, watch.given, has_imports)
    builder.texts.seen.update(watch.trace.texts.seen, *(graph.texts for graph in graphs))
    builder.problems += [graph.refusal for graph in graphs if graph.refusal]
    watch.trace.check_unchanged()
    builder.problems += watch.trace.problems
    if aot and (silent := silent_hooks()):
        builder.problems.append(f"on torch {torch.__version__}, magicache cannot see how a trace reads {silent[0]}")
    if len(graphs) > 1:
        builder.problems.append("it was split into several graphs")
    if not is_storable(state):
        builder.problems.append("it runs under a torch.func transform or traceable saved-tensor hooks")
    with DisableTorchFunction():
        host = _require_machine(builder, answer.guarded_code.code, graphs)
        placement.require_job(builder, trace, watch.trace.table(), answer.guarded_code.code, graphs)
        asked = placement.require_rank(builder, trace, watch.trace.table(), graphs, asked)
        placement.require_dtensor_state(builder, watch.trace.table(), graphs)
        guards = GuardTranslator(builder, trace, frame)
        guards.translate(with_sizes=True)
        require_reads(builder, guards, trace)
        require_stamped(builder, guards, trace)
        places = code.require_inlined_code(builder, trace, frame, guards.registries)
        code.require_imports(builder, trace)
        builder.end_imports()
        code.require_constant_calls(builder, guards, trace)
        code.require_optimizers(builder, trace, frame)
        held = [source for graph in graphs for source in _require_graph_inputs(builder, guards, graph)]
        require_resolution(builder, trace)
        placement.require_gpu_index(builder, trace, graphs)
        code.require_imports_of_script(builder, trace)
        watch.trace.require_libraries(*([] if any(graph.variant for graph in graphs) else ["torch"]))
        code.require_untraced(builder, guards, watch.trace.table(), watch.trace.roots.f_locals)
        for graph in graphs:
            if graph.premises:
                code.require_untraced(builder, guards, graph.premises, graph.roots)
        checks = builder.finish(state)
    contents = _contents(checks)
    if secrets.are_in(contents.values()):
        builder.problems.append("a premise would spell out a string which may be a secret")
        checks = TableBuilder(frame, secrets, {}, {}).finish(state)
        contents = _contents(checks)
    table = checks.table
    # DTensor may pick other collectives for a dynamic size, so a rank that recalled sizes could strand the others.
    may_recall = not any(kind == kinds.DTENSOR_STATE for _, kind, _, _ in table.premises)
    contents["history"] = history.blob_of(frame, secrets) if may_recall else history.EMPTY
    recheck, texts = None, Texts()
    if aot and not builder.problems:
        with builder.refuse_on_error("its premises"):
            result, recheck = _verified(builder, Checks.from_bytes(contents["checks"]), frame, trace)
            texts = result.texts
        with builder.refuse_on_error("its bytecode"):
            blob = frame_blob(answer.guarded_code.code, frame, guards, next(iter(graphs), None), held, texts.seen)
        if not builder.problems:
            contents["frame"] = blob
    stored = [graph.variant for graph in graphs if graph.variant]
    has_conditions = any(kind == kinds.SHAPE_GUARD for _, kind, _, _ in table.premises)
    details = Details(
        places=places,
        libraries=libraries.versions_of([*places, module_name(frame.f_globals)]),
        inputs=_signature(table),
        host=host,
        rank=placement.ranks_served(asked),
        dynamic=has_conditions or any(None in sizes for sizes, _ in trace.static_sizes.values()),
        graphs=[key for variant in stored for key in (variant.key, *variant.details.graphs)],
        refusal=next((graph.refusal for graph in graphs if graph.was_tried), ""),
        paths=[path for variant in stored for path in variant.details.paths],
        indirect=[why for variant in stored for why in variant.details.indirect],
        live=any(variant.details.live for variant in stored),
    )
    fallback = secrets.scrubbed(builder.problems[0]) if aot and builder.problems else ""
    kind: VariantKind = "aot" if "frame" in contents else "jit"
    return FrameRecord(
        kind, contents, details, fallback, None if fallback else recheck, texts, placement.finest_group(asked)
    )


def _require_machine(builder: TableBuilder, bytecode: CodeType, graphs: list[Graph]) -> dict[str, str]:
    """Require the devices that the graphs run on, and return the host's traits if it is one of them.

    These premises come first, so that another machine's variant is turned down at once.
    """
    devices = [device for graph in graphs if graph.uses for device in graph.uses.devices]
    if torch.accelerator.is_available() and uses_streams(bytecode, graphs[0] if graphs else None):
        devices.append(str(torch.accelerator.current_accelerator()))
    for device in devices:
        builder.require_here(kinds.MACHINE, device)
    host = {name for graph in graphs for names in graph.arguments_of(kinds.HOST) for name in names}
    return builder.require_here(kinds.HOST, sorted(host)) if host else {}


def _require_graph_inputs(builder: TableBuilder, guards: GuardTranslator, graph: Graph) -> list[int]:
    """Require the tensors that a graph holds, and return their sources."""
    held: list[int] = []
    if graph.uses:
        for index, source in enumerate(graph.uses.sources[: len(graph.held)]):
            with builder.refuse_on_error("a tensor that is baked into its graph"):
                if source is not None and guards.is_outside(source):
                    held.append(guards.source(source))
                    builder.require_value(held[-1], recheck=rechecks.WEAK_IDENTITY)
                else:
                    held.append(code.source_of_constant(guards, graph.held[index]))
                if graph.uses.weights:
                    builder.require(held[-1], kinds.WEIGHTS, None, f"#{graph.uses.weights[index]}")
    return held


def _verified(builder: TableBuilder, checks: Checks, frame: Frame, trace: Trace) -> tuple[Check, frame_hook.Recheck]:
    """Check and bind the premises as a later process will. One that fails here would never hit.

    The slow ones, on changes to torch, are left out. They were observed after the trace and the compile had ended.
    """
    result = builder.verify(checks, with_slow=False)
    recheck = binding.bind(result, frame, [name for name in trace.installed if name.startswith(dynamo.GRAPH)])
    if not recheck(frame.f_locals):
        raise Unportable("they cannot be checked on later calls")
    return result, recheck


def _signature(table: Table) -> list[dict[str, Any]]:
    """List the tensors that the frame reads, but for plain parameters, of which a model has too many."""
    tensors = [(source, seen) for source, kind, _, seen in table.premises if kind == kinds.TENSOR]
    traits = ("dtype", "size", "device", "placements")
    return [
        {"name": readable(table.expression(source)), **{trait: seen[trait] for trait in traits}}
        for source, seen in tensors
        if seen["type"] != "Parameter"
    ][:64]
