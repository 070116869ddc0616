"""Tell where Dynamo breaks a graph, and whether Python reads the values of a tensor there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from magicache.capture.trace.reads import real_object, realized
from magicache.torch_compat.compiler.protocols import Translator
from magicache.torch_compat.patches import patched
from magicache.torch_compat.private import name_of_code
from magicache.torch_compat.protocols import Function

_READ_VALUES = frozenset(("item", "tolist", "numpy", "bool", "int", "float", "nonzero", "unique", "masked_select"))

Input = tuple[torch.Tensor, bool]  # of the graph, and whether it is a local variable or an item of one


def on_end_of_graph(action: Callable[[str], None]) -> AbstractContextManager[None]:
    """Tell `action` the function and the instruction of a graph break, or an empty string at the frame's end."""

    def hook(end_graph: Function, output: object, tx: Translator, reason: Any, stack_pops: int = 0) -> object:
        place = f"{name_of_code(tx.f_code)} at {tx.current_instruction.offset}"
        action(place if reason.graph_break else "")
        return end_graph(output, tx, reason, stack_pops)

    return patched({"torch._dynamo.output_graph:OutputGraph.compile_subgraph": hook})


def on_read_of_values(action: Callable[[list[Input], str], None]) -> AbstractContextManager[None]:
    """Call `action` at each graph break at which Python reads a tensor's values.

    It gets the inputs that the tensor is computed from, and the file and line.
    """

    def hook(end_graph: Function, output: object, tx: Translator, reason: object, stack_pops: int = 0) -> object:
        operands = [realized(each) for each in tx.stack[len(tx.stack) - stack_pops :]]
        names = {vars(each).get("name") or getattr(real_object(each), "__name__", "") for each in operands}
        if "JUMP" in tx.current_instruction.opname or names & _READ_VALUES:
            owners = (realized(vars(each).get("obj", each)) for each in operands)
            nodes = [vars(owner)["proxy"].node for owner in owners if "proxy" in vars(owner)]
            action([*_inputs_of(nodes)], f"{tx.f_code.co_filename}:{tx.lineno}")
        return end_graph(output, tx, reason, stack_pops)

    return patched({"torch._dynamo.output_graph:OutputGraph.compile_subgraph": hook})


def _inputs_of(nodes: list[torch.fx.Node]) -> Iterator[Input]:
    seen = set(nodes)
    for node in nodes:
        if (argument := node.meta.get("grapharg")) and torch.is_tensor(argument.example):
            yield argument.example, argument.source.name.startswith("L[") and "." not in argument.source.name
        nodes += [earlier for earlier in node.all_input_nodes if earlier not in seen]
        seen.update(node.all_input_nodes)
