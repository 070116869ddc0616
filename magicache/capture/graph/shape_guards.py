"""Record and repeat the guards that a backend adds to a frame. A graph from the store has to add them too."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import torch

from magicache.torch_compat.private import is_traceable_wrapper_subclass
from magicache.torch_compat.tensors import with_inner_tensors


class ShapeGuards:
    """The shape guards on one graph's inputs. It must be made before the backend runs."""

    def __init__(self, module: torch.fx.GraphModule, inputs: list[Any]) -> None:
        self._context = torch._guards.TracingContext.get()
        self._env = self._context.fake_mode.shape_env
        self._sizes = [value for value in inputs if isinstance(value, torch.SymInt) and value.node.hint is not None]
        # A float argument enters as a tensor and is read back by a node; a backend may come to rely on its value.
        examples = (node.meta.get("example_value") for node in module.graph.nodes)
        floats = [value for value in examples if isinstance(value, torch.SymFloat) and value.node.hint is not None]
        self._sizes += [value for value in floats if value.node.expr.is_Symbol]
        self._symbols = {symbol for size in self._sizes for symbol in size.node.expr.free_symbols}
        for size in _sizes_of_inputs(module):  # as the global sizes of a DTensor, which need not be inputs themselves
            if size.node.expr not in self._symbols:
                self._sizes.append(size)
                self._symbols.add(size.node.expr)
        self._known = len(self._env.guards)

    def expression(self) -> str:
        """Return the guards on the graph's dynamic sizes and floats as one expression, or "" if there are none."""
        if not self._sizes:
            return ""
        pruned = self._env.get_pruned_guards(self._sizes)
        return self._env.produce_guards_expression(placeholders=self._sizes, guards=pruned) or ""

    def are_expressible(self) -> bool:
        """Say whether `expression` has all that the backend assumed, so that another trace may use the graph."""
        on_sizes = all(guard.expr.free_symbols <= self._symbols for guard in self._env.guards[self._known :])
        return on_sizes and not self._context.guards_context.aotautograd_guards

    def hold(self, expression: str) -> bool:
        """Say whether a stored expression holds for the sizes of this call, without adding a guard."""
        hints = [size.node.pytype(size.node.hint) for size in self._sizes]
        return not expression or bool(self._env.evaluate_guards_expression(expression, hints))

    def install(self, expression: str) -> None:
        """Add the guards that this trace lacks. Asking about one that it has, such as `isnan`, would pin a float."""
        if not expression:
            return
        present = set(_conditions(self.expression()))
        for condition in _conditions(expression):
            if condition not in present:
                bool(self._env.evaluate_guards_expression(condition, self._sizes))  # asking is what adds a guard


def _sizes_of_inputs(module: torch.fx.GraphModule) -> Iterator[torch.SymInt]:
    """Yield each size and stride of the input subclasses and their inner tensors that is a symbol with a hint."""
    for node in module.graph.find_nodes(op="placeholder"):
        example = node.meta.get("example_value")
        for tensor in with_inner_tensors(example) if is_traceable_wrapper_subclass(example) else ():
            sizes = () if tensor.is_nested else (*tensor.shape, *tensor.stride())
            symbolic = (size for size in sizes if isinstance(size, torch.SymInt))
            yield from (size for size in symbolic if size.node.expr.is_Symbol and size.node.hint is not None)


def _conditions(expression: str) -> list[str]:
    """Split an expression of the form `a and b and c` into its conditions."""
    whole = ast.parse(expression or "True", mode="eval").body
    is_conjunction = isinstance(whole, ast.BoolOp) and isinstance(whole.op, ast.And)
    parts = whole.values if is_conjunction else [whole]  # type: ignore[attr-defined]
    return [ast.unparse(part) for part in parts]
