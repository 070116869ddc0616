"""Find the repeated blocks in one of Dynamo's graphs, and the places at which it may be cut.

A block is a child of a ModuleList or a Sequential that has a sibling of its class. Where blocks nest, the outermost
count. A cut is like a graph break, but no guard looks at what crosses it. So only what is known in advance may cross.
`cuts.py` then takes back those cuts that would change a gradient or the effect of a write.
"""

from __future__ import annotations

import collections
import itertools
import operator
import re
from collections.abc import Iterator

from torch import fx

from magicache.capture.graph import nodes

MIN_NODES = 4  # of a block; a single layer such as Linear is compiled with its neighbours
_INDEXED = re.compile(r"(?:getattr\()?(.*)(?:\.\d+|\['?\d+'?\]|, '\d+'\))")

Block = tuple[str, object, str]  # the path of its list, its class, and which call of which child it is


def repeated_blocks(module: fx.GraphModule) -> int:
    """Count the calls of repeated blocks in a graph."""
    return len({*_blocks(module).values()} - {None})


def segments(module: fx.GraphModule) -> list[list[fx.Node]]:
    """Return the nodes that compute, cut wherever a block begins or ends and all that would cross is known."""
    blocks = _blocks(module)
    runs = [list(run) for _, run in itertools.groupby(blocks, blocks.get)]
    places = {node: index for index, run in enumerate(runs) for node in run}
    barred = {*_barred_by_state(runs, blocks), *_barred_by_values(module, places, len(runs))}
    barred.update(index for index, run in enumerate(runs) if all(map(nodes.is_for_effect, run)))
    return merged(runs, barred)


def merged(runs: list[list[fx.Node]], barred: set[int]) -> list[list[fx.Node]]:
    """Join each run whose number is `barred` to the one before it."""
    found: list[list[fx.Node]] = []
    for index, run in enumerate(runs):
        if found and index in barred:
            found[-1] += run
        else:
            found.append(list(run))
    return found


def is_copied(node: fx.Node) -> bool:
    """Say whether each piece that needs the node gets its own copy, as of a subgraph or a float argument's value."""
    return node.op == "get_attr" or nodes.reads_a_float_argument(node)


def _blocks(module: fx.GraphModule) -> dict[fx.Node, Block | None]:
    """Return, for each node that computes, the outermost repeated block that it is in, or None."""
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
    """Yield the children of module lists that a node is in, outermost first.

    A node that runs a subgraph, as a checkpoint does, is where that subgraph is.
    """
    for call, (path, cls) in (node.meta.get("nn_module_stack") or {}).items():
        if found := _INDEXED.fullmatch(path):
            yield found[1], cls, call
    for attribute in (argument for argument in node.all_input_nodes if argument.op == "get_attr"):
        if isinstance(inner := getattr(module, attribute.target, None), fx.GraphModule):
            first = (block for each in inner.graph.nodes for block in _children_around(inner, each))
            yield from ((path, cls, f"around {call}") for path, cls, call in itertools.islice(first, 1))


def _barred_by_state(runs: list[list[fx.Node]], blocks: dict[fx.Node, Block | None]) -> Iterator[int]:
    """Yield the runs that begin in a state that `split.py` cannot set up again, as it does autocast and grad mode."""
    depth, is_unknown = 0, False
    for index, run in enumerate(runs):
        if depth or is_unknown:
            yield index
        steps = [nodes.step_of_state(node) for node in run]
        depth += sum(filter(None, steps))
        # A block that sets something twice has put it back.
        is_unknown |= steps.count(None) % 2 == 1 if blocks[run[0]] else None in steps


def _barred_by_values(module: fx.GraphModule, places: dict[fx.Node, int], end: int) -> Iterator[int]:
    """Yield the runs before which a value is alive that a compiled piece might not return as its example shows it."""
    of_inputs = {nodes.storage(node) for node in module.graph.find_nodes(op="placeholder")}
    for node, place in places.items():
        last_use = max((places.get(user, end - 1) for user in node.users), default=place)
        if last_use == place or nodes.opens_autocast(node):
            continue
        if not nodes.is_known_in_advance(nodes.example(node), nodes.storage(node) in of_inputs):
            yield from range(place + 1, last_use + 1)
