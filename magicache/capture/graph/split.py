"""Cut one of Dynamo's graphs into pieces, each of which a backend can take for a graph of Dynamo's own."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from magicache.capture.graph import nodes
from magicache.capture.graph.blocks import is_copied
from magicache.replay.graph.tying import tie


@dataclass(frozen=True)
class Piece:
    """One part of a graph that was cut, as a graph of its own."""

    name: str  # under which the joined graph calls it
    module: fx.GraphModule
    inputs: list[Any]
    takes: list[fx.Node]  # of the whole graph, one for each input
    gives: list[fx.Node]  # of the whole graph, one for each output


class Splitter:
    """Makes a piece of each run of nodes."""

    def __init__(self, module: fx.GraphModule, inputs: list[Any], runs: list[list[fx.Node]]) -> None:
        self.module, self.runs = module, runs
        self.given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        # An op such as `contiguous` may give its own argument. One tensor crosses a cut once, as its first node.
        firsts: dict[int, fx.Node] = {}
        tensors = [node for node in module.graph.nodes if isinstance(nodes.example(node), torch.Tensor)]
        self.first = {node: firsts.setdefault(id(nodes.example(node)), node) for node in tensors}
        self.first |= {node: node for node in self.given}
        places = {node: index for index, run in enumerate(runs) for node in run}
        self.needed = {
            first
            for node in module.graph.nodes
            for argument in node.all_input_nodes
            if places.get(first := self.first.get(argument, argument)) != places.get(node, len(runs))
        }
        self.grad_mode = self.grad_mode_outside = torch.is_grad_enabled()
        self.autocasts: list[fx.Node] = []  # that are open
        self.pieces = [self._piece(index) for index in range(len(runs))]
        returned = module.graph.output_node().all_input_nodes
        self.outputs = list(dict.fromkeys(self.first.get(node, node) for node in returned))

    def _piece(self, index: int) -> Piece:
        graph, run = fx.Graph(), self.runs[index]
        takes = self._taken_by(run)
        made = {node: nodes.add_input(graph, node) for node in takes}

        def copy_of(node: fx.Node) -> fx.Node:
            if node not in made and is_copied(node):
                made[node] = graph.node_copy(node, copy_of)
            return made[node] if node in made else made[self.first[node]]

        if self.grad_mode != self.grad_mode_outside:
            graph.call_function(nodes.SET_GRAD_MODE, (self.grad_mode,))
        made |= {node: graph.node_copy(node) for node in self.autocasts}
        for node in run:
            made[node] = graph.node_copy(node, copy_of)
            self._follow_state(node)
        if index + 1 < len(self.runs):
            for node in reversed(self.autocasts):
                graph.call_function(nodes.CLOSE_AUTOCAST, (made[node],))
            if self.grad_mode != self.grad_mode_outside:
                graph.call_function(nodes.SET_GRAD_MODE, (self.grad_mode_outside,))
        gives = [node for node in run if node in self.needed and not nodes.opens_autocast(node)]
        graph.output(tuple(made[node] for node in gives))
        inputs = [self._input_for(node) for node in takes]
        return Piece(f"piece_{index}", nodes.as_part_of(self.module, graph), inputs, takes, gives)

    def _input_for(self, node: fx.Node) -> Any:
        """Return the example that a backend is given for this input of a piece."""
        return self.given[node] if node in self.given else nodes.input_for_backend(nodes.example(node))

    def _taken_by(self, run: list[fx.Node]) -> list[fx.Node]:
        """Return the inputs of a piece: all dynamic sizes, and then what it uses.

        It takes all sizes since the size of a tensor may be a formula of them.
        """
        found, own = [node for node in self.given if isinstance(nodes.example(node), torch.SymInt)], set(run)
        for argument in (argument for node in run for argument in node.all_input_nodes if argument not in own):
            used = argument.all_input_nodes if is_copied(argument) else [self.first.get(argument, argument)]
            found += [node for node in used if not nodes.opens_autocast(node)]
        return list(dict.fromkeys(found))

    def _follow_state(self, node: fx.Node) -> None:
        if node.target is nodes.SET_GRAD_MODE:
            self.grad_mode = bool(node.args[0])
        elif nodes.opens_autocast(node):
            self.autocasts.append(node)
        elif node.target is nodes.CLOSE_AUTOCAST:
            self.autocasts.remove(node.all_input_nodes[0])


def detach_outputs(piece: Piece, unreached: set[fx.Node]) -> None:
    """Take these values out of the piece's backward. See Note [Gradients across cuts]."""
    if unreached.isdisjoint(piece.gives):
        return
    graph = piece.module.graph
    outputs = list(graph.output_node().args[0])
    for at, node in enumerate(piece.gives):
        if node in unreached:
            with graph.inserting_before(graph.output_node()):
                outputs[at] = graph.call_method("detach", (outputs[at],))
            outputs[at].meta["example_value"] = nodes.example(node).detach()
    graph.output_node().args = (tuple(outputs),)
    piece.module.recompile()


def join(splitter: Splitter, detached: set[fx.Node], tied: list[fx.Node]) -> fx.GraphModule:
    """Return a graph that calls the pieces in turn. The caller puts them in, by their names."""
    graph = fx.Graph()
    # Dynamo names an input after its source, whose keys may be secrets.
    values = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(splitter.given)}

    def unpack(results: fx.Node, originals: list[fx.Node]) -> None:
        values.update({node: graph.call_function(operator.getitem, (results, at)) for at, node in enumerate(originals)})

    def value_of(node: fx.Node) -> fx.Node:
        return graph.node_copy(node, value_of) if is_copied(node) else values[splitter.first.get(node, node)]

    for piece in splitter.pieces:
        unpack(graph.call_module(piece.name, tuple(values[node] for node in piece.takes)), piece.gives)
        for node in filter(detached.__contains__, piece.gives):
            # The later pieces were compiled for a tensor that requires grad, though they give it none.
            values[node] = graph.call_method("requires_grad_", (values[node],))
    if tied:
        unpack(graph.call_function(tie, tuple(values[node] for node in tied)), tied)
    graph.output(fx.map_arg(splitter.module.graph.output_node().args[0], value_of))
    return fx.GraphModule({piece.name: torch.nn.Identity() for piece in splitter.pieces}, graph)
