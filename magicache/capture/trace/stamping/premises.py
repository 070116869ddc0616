"""Give each block that was stamped out the premises that the recorded block has for its reads."""

from __future__ import annotations

import collections

from magicache.capture.trace.builder import TableBuilder, has_identity
from magicache.capture.trace.guards import GuardTranslator
from magicache.capture.trace.recheck import Guard
from magicache.capture.trace.trace import Trace
from magicache.premises import kinds


def require_stamped(table: TableBuilder, guards: GuardTranslator, trace: Trace) -> None:
    """Copy the premises under the sources of each recorded block. Each copy is observed on the other block.

    The guards of a stamped block are Dynamo's own, and have their premises already.
    """
    if not trace.reads.stamped:
        return
    with table.refuse_on_error("a block that is like another"):
        roots = [(guards.source(first), guards.source(second)) for block in trace.reads.stamped for first, second in block]
        copier = _Copier(table)
        for first, second in roots:
            copier.copy(first, second)


class _Copier:
    def __init__(self, table: TableBuilder) -> None:
        self.table = table
        self.children: dict[int, list[tuple[str, int]]] = collections.defaultdict(list)
        for source in range(len(table.values)):
            template, parent = table.parent_of(source)
            self.children[parent].append((template, source))
        self.required: dict[int, list[Guard]] = collections.defaultdict(list)
        for premise, recheck in table.requirements():
            self.required[premise.source].append((premise, recheck))

    def copy(self, first: int, second: int) -> None:
        """Require of the second source, and of all under it, what is required of the first."""
        table = self.table
        if table.values[first] is table.values[second] and has_identity(table.values[first]):
            return  # a load checks that the two sources lead to one object
        for premise, recheck in self.required[first]:
            table.require(second, kinds.BY_NAME[premise.kind], premise.argument, recheck=recheck)
        for template, child in self.children[first]:
            self.copy(child, table.source(template, second))
