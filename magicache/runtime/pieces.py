"""With `split_blocks`, each distinct piece of a graph is loaded or compiled once, and the frame holds them all."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable
from typing import Any

from torch import fx

from magicache.artifacts import pickling
from magicache.artifacts.records import JoinedGraph, Wiring, piece_role
from magicache.capture.graph import Graph, dry_run, nodes
from magicache.capture.graph.cuts import cut
from magicache.capture.graph.shape_guards import ShapeGuards
from magicache.capture.graph.split import Piece
from magicache.capture.graph.summary import joined_summary
from magicache.capture.graph.wiring import wiring_of
from magicache.capture.untraced.reads import Reads, named_roots
from magicache.errors import Damaged, Unportable, is_fatal, log, warn_once
from magicache.fingerprint.hidden import Texts
from magicache.keys import process_state
from magicache.keys.process_state import portable_state
from magicache.premises import kinds
from magicache.replay.graph.load import load_chain
from magicache.runtime.graphs import Provider
from magicache.store import by_id
from magicache.store.records import Details
from magicache.torch_compat import tensors
from magicache.torch_compat.compiler import dynamo


def provide_in_pieces(provider: Provider, whole: Graph, module: fx.GraphModule, inputs: list[Any]) -> bool:
    """Make a graph ready to run as pieces. Warn and return False if it has to stay whole."""
    why, state = _why_not(provider, module), _thread_state()
    try:
        if not why and _provide_pieces(provider, whole, module, inputs):
            return True
    except Exception as error:
        dry_run.restore_thread_state()
        if provider.job.error or not _is_worth_a_whole_compile(error) or _thread_state() != state:
            raise
        log.debug("a piece failed", exc_info=True)
        why = f"a piece of it failed ({type(error).__name__}: {str(error).partition(os.linesep)[0]})"
    why = why or "no cut between its blocks is known to leave its gradients, writes and modes as they are"
    warn_once(f"{provider.job.search.tag}: {provider.job.frame} is compiled whole despite split_blocks: {why}")
    return False


def _thread_state() -> object:
    return portable_state(), process_state.key_factors()


def _is_worth_a_whole_compile(error: Exception) -> bool:
    """Say whether to compile the whole graph after a piece failed with this error.

    A failed assertion qualifies, as that is how torch refuses many graphs. The whole may meet it again, and raise it.
    """
    if isinstance(error, dry_run.RESTART):
        return False
    return isinstance(getattr(error, "inner_exception", error), AssertionError) or not is_fatal(error)


def _provide_pieces(provider: Provider, whole: Graph, module: fx.GraphModule, inputs: list[Any]) -> bool:
    """Cut the graph and provide its pieces, or return False if there is no place to cut.

    `whole` is not changed until every piece is ready.
    """
    with provider.job.watch.paused():
        found = cut(module, inputs, may_tie=provider.backend.builtin in ("inductor", "aot_eager"))
    if not found:
        return False
    joined, pieces = found
    with provider.building_together():
        graphs = _provide_each(provider, pieces)
    whole.pieces = list({id(graph): graph for graph in graphs}.values())
    whole.compiled = any(graph.compiled for graph in graphs)
    chained = None
    if refused := next((graph for graph in graphs if graph.refusal), None):
        whole.refusal, whole.is_fault = refused.refusal, refused.is_fault
    elif whole.key and not whole.refusal:
        with provider.storing(whole, "its pieces cannot be stored as one"):
            _require_all(provider, whole, module, inputs, list(zip(pieces, graphs, strict=True)))
            wiring = _join(provider, whole, joined, dict(zip((piece.name for piece in pieces), graphs, strict=True)))
            chained = wiring and _load_chain(provider, whole, wiring)
    vars(joined).update({piece.name: graph.run for piece, graph in zip(pieces, graphs, strict=True)})
    whole.run = _first_and_later(joined.forward, chained) if chained else joined.forward
    return True


def _why_not(provider: Provider, module: fx.GraphModule) -> str:
    if provider.setting("triton.cudagraphs"):
        return "a CUDA graph is recorded for the weights of one block"
    if nodes.is_transformed():
        return "it runs under a torch.func transform or forward-mode AD"
    if provider.freezes:
        return "freezing builds the weights into the code"
    if not provider.setting("keep_output_stride"):
        return "keep_output_stride is off"
    return "it has saved-tensor hooks" if hasattr(module, "saved_tensors_hooks_pack_0") else ""


def _provide_each(provider: Provider, pieces: list[Piece]) -> list[Graph]:
    """Return a ready Graph for each piece, the same one for equal pieces.

    All are identified first, since a compile may narrow the range of a size.
    """
    graphs, known = [Graph() for _ in pieces], dict[str, Graph]()
    for graph, piece in zip(graphs, pieces, strict=True):
        provider.identify(graph, piece.module)
    for index, (graph, piece) in enumerate(zip(list(graphs), pieces, strict=True)):
        if nodes.bake_fixed_floats(piece.module):  # its guards can no longer name such a float, so its key must
            provider.identify(graph, piece.module)
        is_alone = not graph.uses or tensors.shared_storage(piece.inputs, list(range(len(piece.inputs))))
        parts = [id(part) for part in graph.uses.parts] if graph.uses else []
        likeness = "" if is_alone else repr((graph.key, parts, tensors.storage_offsets(piece.inputs)))
        guards = ShapeGuards(piece.module, piece.inputs)
        equal = known.get(likeness) if likeness else None
        if equal and equal.variant and guards.hold(equal.variant.details.guards):
            guards.install(equal.variant.details.guards)
            graphs[index] = equal
        else:
            dynamo.recompile(piece.module)
            provider.provide(graph, piece.module, piece.inputs)
            known[likeness] = graph
    return graphs


def _require_all(
    provider: Provider, whole: Graph, module: fx.GraphModule, inputs: list[Any], pieces: list[tuple[Piece, Graph]]
) -> None:
    """Give the whole graph the premises of its pieces. Those on their inputs become premises on its inputs."""
    assert whole.key and whole.uses
    reads, roots = Reads(whole.key.user_callables), named_roots(whole.uses.parts)
    reads.roots.f_locals.update(roots | {"inputs": inputs})
    reads.supplied = whole.uses.texts
    whole.texts = reads.texts.seen
    whole.texts.update(*(graph.texts for graph in whole.pieces))
    names = {id(root): name for name, root in roots.items()}
    with provider.job.watch.paused():
        for graph in whole.pieces:
            assert graph.premises
            own = {name: f"L[{names[id(root)]!r}]" for name, root in graph.roots.items() if name != "inputs"}
            reads.adopt(graph.premises, own.get)
        written = {
            nodes.storage(piece.takes[at])
            for piece, graph in pieces
            for positions in graph.arguments_of(kinds.STORAGE)
            for at in positions
        }
        placeholders = module.graph.find_nodes(op="placeholder")
        if mutated := [at for at, node in enumerate(placeholders) if nodes.storage(node) in written - {None}]:
            reads.require(reads.source("L['inputs']"), kinds.STORAGE, mutated)
        if any(graph.arguments_of(kinds.OFFSETS) for graph in whole.pieces):
            reads.require(reads.source("L['inputs']"), kinds.OFFSETS)
        reads.check_unchanged()
    kept = {(name, id(reads.values[at])) for at, kind, name, _ in reads.table().premises if kind == kinds.LIVE_OBJECT}
    if len(dict(kept)) < len(kept):
        raise Unportable("each holds a tensor or a function of its own that is no input")
    if reads.problems:
        raise Unportable(reads.problems[0])
    whole.premises, whole.roots = reads.table(), roots | {"inputs": whole.uses.sources}


def _join(provider: Provider, whole: Graph, joined: fx.GraphModule, calls: dict[str, Graph]) -> Wiring | None:
    """Make the variant that the frame takes its blobs from, and return how its pieces are wired.

    It is not stored, as a new trace finds each piece itself.
    """
    assert whole.key
    numbers = {id(graph): number for number, graph in enumerate(whole.pieces)}
    variants = [graph.variant for graph in whole.pieces if graph.variant]
    blobs = {sha256: blob for graph in whole.pieces for sha256, blob in graph.blobs.items()}
    summaries = [blobs.get(each.blobs["summary"]) or provider.store.read(each, "summary") for each in variants]
    order = {name: numbers[id(graph)] for name, graph in calls.items()}
    summary = joined_summary([summaries[number] for number in order.values()])
    forward = type(joined).forward
    scope = {name: forward.__globals__[name] for name in forward.__code__.co_names if name in forward.__globals__}
    piece_ids = [variant.blobs["graph"] for variant in variants]
    stored = JoinedGraph(pickling.FunctionByValue(forward, scope), order, piece_ids, wiring_of(joined, order))
    roles, own = by_id({"graph": pickling.dumps(stored), "summary": summary})
    for number, variant in enumerate(variants):
        roles |= {name: blob for role, blob in variant.blobs.items() if (name := piece_role(role, number))}
    details = Details(
        graphs=[variant.key for variant in variants],
        paths=sorted({path for variant in variants for path in variant.details.paths}),
        live=any(variant.details.live for variant in variants),
        indirect=sorted({why for variant in variants for why in variant.details.indirect}),
    )
    whole.blobs, seconds = blobs | own, sum(variant.compile_seconds for variant in variants)
    whole.variant = provider.job.variant(whole.key, "", "graph", roles, seconds, details=details)
    return stored.wiring


def _load_chain(provider: Provider, whole: Graph, wiring: Wiring) -> Callable[..., Any] | None:
    """Load the pieces as a later process will, or return None if they cannot be chained or the store lacks one."""
    assert whole.variant
    with provider.job.watch.paused(), Texts(whole.texts), contextlib.suppress(Damaged, OSError):
        return load_chain(provider.store, provider.store.settings, whole.variant, wiring)
    return None


def _first_and_later(first: Callable[..., Any], later: Callable[..., Any]) -> Callable[..., Any]:
    """Leave the first call to the pieces as torch has compiled them. It tunes their kernels and stores the choices."""
    runs = itertools.chain([first], itertools.repeat(later))
    return lambda *inputs: next(runs)(*inputs)
