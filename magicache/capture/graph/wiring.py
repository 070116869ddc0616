"""Read from the graph that joins the pieces which values each takes and gives. See Note [Chaining pieces]."""

import operator
from typing import Any

from torch import fx

from magicache.artifacts.records import Wiring
from magicache.replay.graph.tying import tie


def wiring_of(joined: fx.GraphModule, numbers: dict[str, int]) -> Wiring | None:
    """Return the wiring, or None if the graph does more than pass values on. `numbers` has each piece's by its name.

    A chain is one autograd function, so it needs no tie, and no value between its pieces has to require grad.
    """
    inputs = joined.graph.find_nodes(op="placeholder")
    values: dict[Any, Any] = {node: number for number, node in enumerate(inputs)}
    calls, count = [], len(inputs)
    for node in joined.graph.nodes:
        if node.op == "call_module":
            values[node] = range(count, count := count + len(node.users))
            calls.append((numbers[node.target], [values[each] for each in node.args], values[node]))
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.target is tie:
            values[node] = [values[each] for each in node.args]
        elif node.op == "call_method" and node.target == "requires_grad_":
            values[node] = values[node.args[0]]
        elif node.op not in ("placeholder", "output"):
            return None
    returned = joined.graph.output_node().args[0]
    outputs = [values[each] for each in returned if isinstance(each, fx.Node) and values[each] >= len(inputs)]
    # Each output has to be a value of its own that a piece has made.
    return Wiring(len(inputs), calls, outputs) if len(set(outputs)) == len(returned) else None
