"""Cut one of Dynamo's graphs into pieces, each of which a backend can take for a graph of Dynamo's own."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from magicache.capture.graph.blocks import is_copied, segments
from magicache.capture.graph.identity import held_tensors
from magicache.torch_compat.compiler import nodes


@dataclass(frozen=True)
class Piece:
    name: str  # under which the joined graph calls it
    module: fx.GraphModule
    inputs: list[Any]
    takes: list[fx.Node]  # of the whole graph, one for each input


def split(module: fx.GraphModule, inputs: list[Any]) -> tuple[fx.GraphModule, list[Piece]] | None:
    """A graph that calls the pieces in turn, and the pieces. None if there is no place to cut."""
    if held_tensors(module) or any(map(nodes.changes_examples, module.graph.nodes)):
        return None
    if len(runs := segments(module)) < 2:
        return None
    splitter = _Splitter(module, inputs, runs)
    pieces = [splitter.piece(index) for index in range(len(runs))]
    splitter.joined.output(fx.map_arg(module.graph.output_node().args[0], splitter.value_of))
    return fx.GraphModule(dict.fromkeys((piece.name for piece in pieces), torch.nn.Identity()), splitter.joined), pieces


class _Splitter:
    def __init__(self, module: fx.GraphModule, inputs: list[Any], runs: list[list[fx.Node]]) -> None:
        self.module, self.runs, self.joined = module, runs, fx.Graph()
        self.given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self.values = {node: self.joined.placeholder(node.name) for node in self.given}  # in the joined graph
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

    def value_of(self, node: fx.Node) -> fx.Node:
        if is_copied(node):
            return self.joined.node_copy(node, self.value_of)
        return self.values[self.first.get(node, node)]

    def piece(self, index: int) -> Piece:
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

        call = self.joined.call_module(name := f"piece_{index}", tuple(map(self.values.__getitem__, takes)))
        self.values |= {node: self.joined.call_function(operator.getitem, (call, at)) for at, node in enumerate(gives)}
        inputs = [
            self.given[node] if node in self.given else nodes.input_for_backend(nodes.example(node)) for node in takes
        ]
        return Piece(name, nodes.as_part_of(self.module, graph), inputs, takes)

    def _taken_by(self, run: list[fx.Node]) -> list[fx.Node]:
        """All dynamic sizes, since the size of a tensor may be a formula of them, and then what it uses."""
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
