"""Decide, from what the whole graph does, which of the cuts between its blocks change no result.

Note [Gradients across cuts]
AOTAutograd makes one autograd function of a graph. Its backward takes zeros for each output that got no gradient, and
a path that leads to no output is no part of it. Each piece is such a function too, so a cut could change both:

    x, entropy = block(x)
    return head(x), entropy.detach()    # zeros for `entropy` would run a backward that gives NaN
    return head(x), entropy             # a backward from `entropy` alone would give the head None, and not zeros

So the pieces get a dry run, from the last to the first. A value that no gradient reaches is detached in the piece that
makes it. Where the graph's outputs come from several pieces, one more autograd function ties them together.

Note [Writes across cuts]
A piece may save any of its inputs for its backward, and a later piece must not write to that. So if there is a
backward, a tensor that is written to belongs to one piece alone. Even so, the partitioner may save such an input and
recompute from its new value, which gives another gradient than saving the result would:

    self.steps.add_(1)
    return x * self.steps

A cut changes the partitioner's choice. So a graph stays whole if its backward may depend on an input that it writes to.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from magicache.capture.graph import nodes
from magicache.capture.graph.blocks import merged, segments
from magicache.capture.graph.dry_run import Effects, dry_run
from magicache.capture.graph.identity import held_tensors, identify
from magicache.capture.graph.split import Piece, Splitter, detach_outputs, join
from magicache.errors import Unportable
from magicache.torch_compat import private


def cut(module: fx.GraphModule, inputs: list[Any], may_tie: bool) -> tuple[fx.GraphModule, list[Piece]] | None:
    """Return a graph that calls the pieces in turn, and the pieces. Return None if no cut is safe.

    `may_tie` says that the backend is known to make one autograd function of a graph.
    """
    with private.DisableTorchFunction():
        if held_tensors(module) or any(map(nodes.changes_examples, module.graph.nodes)):
            return None
        runs = segments(module)
    known: dict[object, Effects] = {}
    while len(runs) > 1:
        with private.DisableTorchFunction():
            splitter = Splitter(module, inputs, runs)
        review = _Review(splitter, known)
        with private.DisableTorchFunction():
            if barred := review.barred_cuts(may_tie):
                runs = merged(runs, barred)
                continue
            for piece in splitter.pieces:
                detach_outputs(piece, review.unreached)
            return join(splitter, review.unreached, review.outputs_to_tie()), splitter.pieces
    return None


@dataclass
class _Memory:
    """The pieces that have to do with one storage, by their numbers."""

    is_input: bool = False
    tensors: list[fx.Node] = field(default_factory=list)  # in it, that a piece gives
    makers: list[int] = field(default_factory=list)  # that give one
    readers: list[int] = field(default_factory=list)  # that take one
    writers: list[int] = field(default_factory=list)


class _Review:
    """Gives each piece a dry run. A cut has the number of the piece that follows it."""

    def __init__(self, splitter: Splitter, known: dict[object, Effects]) -> None:
        """Review the pieces. `known` has the effects of earlier dry runs, so that equal pieces need only one."""
        self.graph, self.pieces, self.known = splitter.module.graph, splitter.pieces, known
        self.maker = {node: number for number, piece in enumerate(self.pieces) for node in piece.gives}
        self.differentiable = [node for node in splitter.outputs if node in self.maker and nodes.requires_grad(node)]
        self.has_backward = any(nodes.requires_grad(node) for run in splitter.runs for node in run)

        self.reached = set(self.differentiable)
        self.unreached: set[fx.Node] = set()
        self.effects = [self._effects_of(piece) for piece in reversed(self.pieces)][::-1]

        self.memory: dict[int | None, _Memory] = collections.defaultdict(_Memory)
        for number, piece in enumerate(self.pieces):
            self._note_memory(number, piece)
        self.memory.pop(None, None)

    def _effects_of(self, piece: Piece) -> Effects:
        """Follow the gradients through a piece. They have been followed through all later ones."""
        differentiated = frozenset(at for at, node in enumerate(piece.gives) if node in self.reached)
        likeness = (_likeness(piece), differentiated)
        if likeness not in self.known:
            examples = [nodes.input_for_backend(nodes.example(node)) for node in piece.takes]
            self.known[likeness] = dry_run(piece.module, examples, differentiated)
        effects = self.known[likeness]
        self.reached.update(piece.takes[at] for at in effects.inputs_with_gradient)
        without_gradient = (node for at, node in enumerate(piece.gives) if at not in effects.outputs_with_gradient)
        self.unreached.update(filter(nodes.requires_grad, without_gradient))
        return effects

    def _note_memory(self, number: int, piece: Piece) -> None:
        for node in piece.gives:
            memory = self.memory[nodes.storage(node)]
            memory.tensors.append(node)
            memory.makers.append(number)
        for at, node in enumerate(piece.takes):
            memory = self.memory[nodes.storage(node)]
            memory.is_input |= node.op == "placeholder"
            memory.readers.append(number)
            if at in self.effects[number].written:
                memory.writers.append(number)

    def barred_cuts(self, may_tie: bool) -> set[int]:
        """Return the cuts that could change a result."""
        every_cut = set(range(1, len(self.pieces)))
        # A call of autograd in the forward may reach into any piece before it.
        if any(effects.calls_autograd or effects.reshapes_an_input for effects in self.effects):
            return every_cut
        written_inputs = {storage for storage, memory in self.memory.items() if memory.is_input and memory.writers}
        if self.has_backward and _may_reach_backward(self.graph, written_inputs):
            return every_cut
        # The examples of a tensor that is written to show its last state, so the other rules wait for these merges.
        return set(self._barred_by_writes()) or {*self._barred_by_gradients(), *self._barred_by_outputs(may_tie)}

    def _barred_by_writes(self) -> Iterator[int]:
        """Yield the cuts that would change the effect of a write. See Note [Writes across cuts]."""
        for memory in filter(lambda memory: memory.writers, self.memory.values()):
            if self.has_backward and memory.is_input:
                yield from _cuts_between(memory.readers)
            elif self.has_backward or len(memory.tensors) + memory.is_input > 1:
                # A piece may return a copy in place of a view, which would not see the write.
                makers = [number for number in memory.makers if number < max(memory.writers)]
                yield from _cuts_between([*makers, max(memory.writers)])

    def _barred_by_gradients(self) -> Iterator[int]:
        """Yield the cuts that would change a gradient. See Note [Gradients across cuts]."""
        for number, (piece, effects) in enumerate(zip(self.pieces, self.effects, strict=True)):
            # A backward that returns None still runs those before it, and they may make zeros of that.
            for at in effects.connected - effects.inputs_with_gradient:
                yield from _cuts_between([self.maker.get(piece.takes[at], number), number])
        for node in self.unreached:
            # AOTAutograd makes a view again from its base, and so might attach it again.
            piece = self.pieces[self.maker[node]]
            if [*map(nodes.storage, [*piece.takes, *piece.gives])].count(nodes.storage(node)) > 1:
                yield from _cuts_between([self.maker[node], *self._readers(node)])

    def _readers(self, node: fx.Node) -> list[int]:
        return [number for number, piece in enumerate(self.pieces) if node in piece.takes]

    def _barred_by_outputs(self, may_tie: bool) -> Iterator[int]:
        """Keep the outputs in one piece where they cannot be tied, as a tie would part a view from its base."""
        storages = [nodes.storage(node) for node in self.differentiable]
        has_views = len(set(storages)) < len(storages) or any(self.memory[each].is_input for each in storages)
        if has_views or not may_tie:
            yield from _cuts_between(self._sources_of_outputs())

    def _sources_of_outputs(self) -> set[int]:
        """Return the pieces that make a differentiable output, or the base of one."""
        bases = (min(self.memory[nodes.storage(node)].makers) for node in self.differentiable)
        return {*bases, *(self.maker[node] for node in self.differentiable)}

    def outputs_to_tie(self) -> list[fx.Node]:
        """Return the outputs that one more autograd function must tie together. See Note [Gradients across cuts]."""
        return self.differentiable if len(self.differentiable) > 1 and len(self._sources_of_outputs()) > 1 else []


def _cuts_between(pieces: Collection[int]) -> range:
    return range(min(pieces, default=0) + 1, max(pieces, default=0) + 1)


def _may_reach_backward(graph: fx.Graph, storages: set[int | None]) -> bool:
    """Say whether a tensor that requires grad may be computed from the values in these storages."""
    storages, derived = set(storages), set()
    for node in graph.nodes:
        sources = [node] if node.op == "placeholder" else nodes.values_read_by(node)
        if not any(source in derived or nodes.storage(source) in storages for source in sources):
            continue
        derived.add(node)
        results = nodes.results_of(node)
        if any(map(nodes.requires_grad, results)):
            return True
        storages |= {*map(nodes.storage, results)} - {None}
    return False


def _likeness(piece: Piece) -> object:
    """Return a value that two pieces share only if they do the same."""
    try:
        with private.DisableTorchFunction():
            found = identify(piece.module, False)
    except Unportable:
        return piece.module
    return found.digest, *map(id, found.parts)
