"""Give each block that was stamped out the premises of the recorded block."""

from __future__ import annotations

import collections
import types

from magicache.capture.trace.builder import TableBuilder, has_identity
from magicache.capture.trace.guards import GuardTranslator
from magicache.capture.trace.recheck import Guard
from magicache.capture.trace.trace import Trace
from magicache.capture.writer import CONSTANTS
from magicache.premises import kinds


def require_stamped(table: TableBuilder, guards: GuardTranslator, trace: Trace) -> None:
    """Copy the premises under the sources of each recorded block. Each copy is observed on the other block."""
    if not trace.reads.stamped:
        return
    with table.refuse_on_error("a block that is like another"):
        blocks = [[(guards.source(one), guards.source(other)) for one, other in each] for each in trace.reads.stamped]
        copier = _Copier(table)
        for roots in blocks:
            copier.copy(roots)


class _Copier:
    def __init__(self, table: TableBuilder) -> None:
        self.table = table
        self.children: dict[int, list[tuple[str, int]]] = collections.defaultdict(list)
        for source in range(len(table.values)):
            template, parent = table.parent_of(source)
            self.children[parent].append((template, source))
        self.required: dict[int, list[Guard]] = collections.defaultdict(list)
        for premise, recheck in table.requirements():
            if premise.kind != kinds.TENSOR:  # Dynamo guards each block's tensors itself, and a tied one only once
                self.required[premise.source].append((premise, recheck))
        self.pairs = table.pairs()

    def copy(self, roots: list[tuple[int, int]]) -> None:
        """Require of the second source of each pair, and of all under it, what is required of the first."""
        moved: dict[int, int] = {}
        for first, second in roots:
            self._copy(first, second, moved)
        for pair in self.pairs:
            one, other = (moved.get(source, source) for source in pair)
            if self.table.values[one] is self.table.values[other]:  # or only the recorded block has it tied to another
                self.table.require_same(one, other)

    def _copy(self, first: int, second: int, moved: dict[int, int]) -> None:
        table, value = self.table, self.table.values[first]
        if value is table.values[second] and isinstance(value, type | types.ModuleType):
            return  # `source` has added the premise for it
        if value is table.values[second] and type(value) not in CONSTANTS and has_identity(value):
            table.require_same(first, second)
            return
        moved[first] = second
        for premise, recheck in self.required[first]:
            table.require(second, kinds.BY_NAME[premise.kind], premise.argument, recheck=recheck)
        for template, child in self.children[first]:
            self._copy(child, table.source(template, second), moved)
