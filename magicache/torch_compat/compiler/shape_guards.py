"""The guards that a backend adds to a frame. A graph that comes from the store has to add them too."""

from __future__ import annotations

from typing import Any

import torch


class ShapeGuards:
    """Made before the backend runs."""

    def __init__(self, module: torch.fx.GraphModule, inputs: list[Any]) -> None:
        self._context = torch._guards.TracingContext.get()
        self._env = self._context.fake_mode.shape_env
        self._sizes = [value for value in inputs if isinstance(value, torch.SymInt) and value.node.hint is not None]
        # A float argument enters as a tensor and is read back by a node; a backend may come to rely on its value.
        examples = (node.meta.get("example_value") for node in module.graph.nodes)
        floats = [value for value in examples if isinstance(value, torch.SymFloat) and value.node.hint is not None]
        self._sizes += [value for value in floats if value.node.expr.is_Symbol]
        self._symbols = {symbol for size in self._sizes for symbol in size.node.expr.free_symbols}
        self._known = len(self._env.guards)

    def expression(self) -> str:
        if not self._sizes:
            return ""
        pruned = self._env.get_pruned_guards(self._sizes)
        return self._env.produce_guards_expression(placeholders=self._sizes, guards=pruned) or ""

    def are_expressible(self) -> bool:
        """Whether `expression` says all that the backend assumed, so that another trace may use the graph."""
        on_sizes = all(guard.expr.free_symbols <= self._symbols for guard in self._env.guards[self._known :])
        return on_sizes and not self._context.guards_context.aotautograd_guards

    def hold(self, expression: str) -> bool:
        hints = [size.node.pytype(size.node.hint) for size in self._sizes]
        return not expression or bool(self._env.evaluate_guards_expression(expression, hints))

    def install(self, expression: str) -> None:
        if expression:
            bool(self._env.evaluate_guards_expression(expression, self._sizes))  # asking is what adds a guard
