"""What a search of the store found for one frame.

Note [Finding a variant among many]
A variant's id starts with a hash of its rank and one of its arguments' shapes, or with zeros where any will do:

    0000 9f3a1c ...    # for these shapes, on any rank
    0000 000000 ...    # has dynamic sizes

So the listing of a key tells which few to read. That is only a hint: the premises decide.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from magicache.keys.factors import Key
from magicache.keys.values import digest
from magicache.premises.check import Check, Checks
from magicache.record import Record
from magicache.store import Variant
from magicache.torch_compat import distributed, private

if TYPE_CHECKING:
    from magicache.explain.reasons import Reason

_ANY_RANK, _ANY_SHAPES = "0000", "000000"
_FEW = 8  # so many are all read
_MOST_UNLIKELY = 32  # they serve to explain the miss, and to tell which sizes vary


class Found(Record):
    variant: Variant
    checks: Checks
    values: list[Any]  # of the table's sources


class Search:
    def __init__(self, frame: Any, tag: str, earlier: Search | None, aot: bool) -> None:
        self.frame, self.tag, self.aot = frame, tag, aot
        self.began = time.monotonic()
        self.turn: int = earlier.turn + 1 if earlier else 0
        self.fault: Reason | None = earlier.fault if earlier else None
        self.failed: set[tuple[str, float]] = earlier.failed if earlier else set()  # variants that did not load
        self.key: Key | None = None  # a frame without one is neither loaded nor stored,
        self.refusal = ""  # and this says why
        self.listed: set[str] = set()  # the ids that were under the key
        self.found: Found | None = None
        self.holding: list[Variant] = []  # their premises hold, but they are not to be loaded
        self.audited: Variant | None = None  # it would be loaded, but is to be compared with a fresh compile
        self.others: list[tuple[Variant, Check]] = []

    def likely_first(self, ids: list[str]) -> tuple[list[str], list[str]]:
        """Those that may fit, and some of the rest. See Note [Finding a variant among many]."""
        self.listed.update(ids)
        if len(ids) <= _FEW:
            return ids, []
        ranks, shapes = (_ANY_RANK, _rank_hint()), (_ANY_SHAPES, shapes_hint(self.frame))
        of_rank = {name for name in ids if name[:4] in ranks}
        likely = {name for name in of_rank if name[4:10] in shapes}
        return sorted(likely), sorted(of_rank - likely)[:_MOST_UNLIKELY] + sorted({*ids} - of_rank)[:1]

    def new_id(self, content: str, needs_rank: bool, is_dynamic: bool) -> str:
        shapes = _ANY_SHAPES if is_dynamic else shapes_hint(self.frame)
        return (_rank_hint() if needs_rank else _ANY_RANK) + shapes + content[10:]

    def lock_name(self) -> str:
        """Equal for processes that differ from what is stored in the same way."""
        differences = (check.difference for _, check in self.others if check.difference)
        seen = sorted({f"{table.expression(premise.source)} {now}" for table, premise, now, _ in differences})
        return digest(self.key, seen) if seen or self.key is None else self.key.digest


def _rank_hint() -> str:
    return digest(distributed.rank())[:4]


def shapes_hint(frame: Any) -> str:
    return digest([*_shapes(list(frame.f_locals.values()), depth=3)])[:6]


def _shapes(value: Any, depth: int) -> Iterator[object]:
    if issubclass(type(value), torch.Tensor):
        with private.DisableTorchFunction():
            yield (value.dtype, None if value.is_nested else value.shape)
    elif type(value) in (int, bool, type(None)):
        yield value
    elif depth and type(value) in (list, tuple, dict) and len(value) <= 64:
        for item in value.values() if type(value) is dict else value:
            yield from _shapes(item, depth - 1)
