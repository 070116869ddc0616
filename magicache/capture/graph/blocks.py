"""Find the repeated blocks in one of Dynamo's graphs, and the places at which it may be cut.

A block is a child of a ModuleList or a Sequential that has a sibling of its class. Where blocks nest, the outermost
count. A cut is like a graph break, but no guard looks at what crosses it. So only what is known in advance may cross.
"""

from __future__ import annotations

import collections
import itertools
import operator
import re
from collections.abc import Iterator

import torch
from torch import fx

from magicache.keys.owners import Owner, owner_of_module
from magicache.torch_compat.compiler import nodes

MIN_NODES = 4  # of a block; a single layer such as Linear is compiled with its neighbours
_INDEXED = re.compile(r"(?:getattr\()?(.*)(?:\.\d+|\['?\d+'?\]|, '\d+'\))")

Block = tuple[str, object, str]  # the path of its list, its class, and which call of which child it is


def repeated_blocks(module: fx.GraphModule) -> int:
    return len({*_blocks(module).values()} - {None})


def segments(module: fx.GraphModule) -> list[list[fx.Node]]:
    """The nodes that compute, cut wherever a block begins or ends and a cut is safe."""
    blocks = _blocks(module)
    runs = [list(run) for _, run in itertools.groupby(blocks, blocks.get)]
    places = {node: index for index, run in enumerate(runs) for node in run}
    barred = {*_barred_by_state(runs, blocks), *_barred_by_values(module, places, len(runs))}
    found: list[list[fx.Node]] = []
    for index, run in enumerate(runs):
        if found and (index in barred or all(map(nodes.is_for_effect, run))):
            found[-1] += run
        else:
            found.append(run)
    return found


def is_copied(node: fx.Node) -> bool:
    """Whether each piece that needs the node gets its own: a subgraph, or the value of a float argument."""
    return node.op == "get_attr" or (node.target == "item" and nodes.reads_a_float_argument(node))


def _blocks(module: fx.GraphModule) -> dict[fx.Node, Block | None]:
    computing = (node for node in module.graph.nodes if node.op.startswith("call_") and not is_copied(node))
    around = {node: list(_children_around(module, node)) for node in computing}
    sizes = collections.Counter(block for blocks in around.values() for block in blocks)
    siblings = collections.Counter(block[:2] for block, size in sizes.items() if size >= MIN_NODES or _is_region(block))
    found: dict[fx.Node, Block | None] = {}
    for node, blocks in around.items():
        found[node] = next((block for block in blocks if siblings[block[:2]] > 1), None)
        if node.target is operator.getitem and isinstance(nodes.example(node.args[0]), tuple | list):
            found[node] = found.get(node.args[0], found[node])
    return found


def _is_region(block: Block) -> bool:
    return block[2].startswith("around ")


def _children_around(module: fx.GraphModule, node: fx.Node) -> Iterator[Block]:
    """Outermost first. A node that runs a subgraph, as a checkpoint does, is where that subgraph is."""
    for call, (path, cls) in (node.meta.get("nn_module_stack") or {}).items():
        if found := _INDEXED.fullmatch(path):
            yield found[1], cls, call
    for attribute in (argument for argument in node.all_input_nodes if argument.op == "get_attr"):
        if isinstance(inner := getattr(module, attribute.target, None), fx.GraphModule):
            first = (block for each in inner.graph.nodes for block in _children_around(inner, each))
            yield from ((path, cls, f"around {call}") for path, cls, call in itertools.islice(first, 1))


def _barred_by_state(runs: list[list[fx.Node]], blocks: dict[fx.Node, Block | None]) -> Iterator[int]:
    """The runs that begin in a state that `split.py` cannot set up again, as it does autocast and the grad mode."""
    depth, is_unknown = 0, False
    for index, run in enumerate(runs):
        if depth or is_unknown:
            yield index
        steps = [nodes.step_of_state(node) for node in run]
        depth += sum(filter(None, steps))
        # A block that sets something twice has put it back.
        is_unknown |= steps.count(None) % 2 == 1 if blocks[run[0]] else None in steps


def _barred_by_values(module: fx.GraphModule, places: dict[fx.Node, int], end: int) -> Iterator[int]:
    """The runs before which something is alive that must not cross a cut."""
    inputs = module.graph.find_nodes(op="placeholder")
    of_inputs = {nodes.storage(node) for node in inputs}
    trains = any(getattr(nodes.example(node), "requires_grad", False) for node in places)
    last_write = {nodes.storage(argument): run for node, run in places.items() for argument in _written_by(node)}
    alive: dict[int | None, list[tuple[fx.Node, range]]] = collections.defaultdict(list)
    for node in (*inputs, *places):
        last_use = max((places.get(user, end - 1) for user in node.users), default=-1)
        if cuts := range(places.get(node, -1) + 1, last_use + 1):
            alive[nodes.storage(node)].append((node, cuts))
    for storage, group in alive.items():
        for node, cuts in group:
            if node not in places or nodes.opens_autocast(node):
                continue
            if not nodes.is_known_in_advance(value := nodes.example(node), storage in of_inputs):
                yield from cuts
            elif storage is not None:
                # An earlier piece may have saved it for its backward, or may return a copy in place of a view.
                views = {cut for other, its in group if nodes.example(other) is not value for cut in its}
                yield from (cut for cut in cuts if cut <= last_write.get(storage, -1) and (trains or cut in views))


def _written_by(node: fx.Node) -> Iterator[fx.Node]:
    """The arguments that it may write to."""
    name = getattr(node.target, "__name__", str(node.target))
    module = str(getattr(node.target, "__module__", ""))
    is_torchs = node.op == "call_method" or module == "_operator" or owner_of_module(module) is Owner.TORCH
    is_unknown = not is_torchs or isinstance(node.target, nodes.ANY_OPERATOR) or name.endswith("_")
    for argument in node.all_input_nodes:
        value, result = nodes.example(argument), nodes.example(node)
        is_changed = isinstance(value, torch.Tensor) and nodes.was_written(value)
        if is_changed and (is_unknown or result is None or nodes.storage(node) == nodes.storage(argument)):
            yield argument
