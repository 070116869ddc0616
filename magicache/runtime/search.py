"""What a search of the store found for one frame."""

from typing import TYPE_CHECKING, Any

from magicache.keys.factors import Key
from magicache.premises.check import Check
from magicache.store import Variant

if TYPE_CHECKING:
    from magicache.explain.reasons import Reason


class Search:
    def __init__(self, frame: Any, tag: str, key: Key | None, refusal: str = "", fault: "Reason | None" = None) -> None:
        """A frame without a key is neither loaded nor stored, and `refusal` says why."""
        self.frame, self.tag, self.key, self.refusal, self.fault = frame, tag, key, refusal, fault
        self.answer: Any = None  # for torch, if a variant was loaded
        self.holding: list[Variant] = []  # their premises hold, but they were not loaded
        self.audited: Variant | None = None  # it would be loaded, but is to be compared with a fresh compile
        self.others: list[tuple[Variant, Check]] = []

    @property
    def has_found(self) -> bool:
        return bool(self.answer or self.holding or self.audited)
