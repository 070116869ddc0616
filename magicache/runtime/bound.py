"""The variants that a dispatcher has bound to live objects, for as long as torch keeps their cache entries."""

from __future__ import annotations

import os
import threading
import weakref
from types import CodeType
from typing import Any

from magicache.torch_compat.frame_hook import Answer, GuardManager, Recheck, cache_entries, register_for_reset
from magicache.torch_compat.protocols import Frame


class Bound:
    """The variants that one callback has bound, for as long as torch keeps them."""

    def __init__(self) -> None:
        self._managers: dict[int, list[weakref.ref[GuardManager]]] = {}  # by id of the code
        self._loading: dict[tuple[int, str], Any] = {}

    def one_at_a_time(self, variant: Any) -> Any:
        """Return the lock that lets only one thread of this process load the variant at a time."""
        return self._loading.setdefault((os.getpid(), variant.key + variant.id), threading.RLock())

    def run_instead(
        self, frame: Frame, code: CodeType, recheck: Recheck, dynamos: Any = None, variant_id: str = ""
    ) -> Answer:
        """Run `code` in place of this frame, and of later ones for which `recheck` holds.

        `dynamos` is Dynamo's own guarded code, if this takes its place. `variant_id` is that of a loaded variant.
        """
        manager = GuardManager(recheck, frame, code)
        manager.variant_id = variant_id
        if dynamos is not None:
            manager.id_matched_objs = dynamos.guard_manager.id_matched_objs  # its recompile limit counts by these
        known = [ref for ref in self._managers.get(id(frame.f_code), ()) if ref()]
        self._managers[id(frame.f_code)] = [*known, weakref.ref(manager)]
        register_for_reset(frame.f_code)
        return manager.answer(getattr(dynamos, "compile_id", None))

    def count(self, code: CodeType) -> int:
        """Return how many bound variants of this code count against Dynamo's recompile limit, whatever the frame."""
        return sum(not manager.id_matched_objs for manager in self._kept(code))

    def loaded_ids(self, code: CodeType) -> set[str]:
        """Return the ids of the variants that this process has loaded for the code, and still has."""
        return {manager.variant_id for manager in self._kept(code)}

    def _kept(self, code: CodeType) -> list[GuardManager]:
        """Return the guard managers for this code that torch has, or is about to add.

        One that `torch.compiler.reset()` has dropped may still be alive, and is left out.
        """
        refs = self._managers.get(id(code), ())
        managers = [manager for ref in refs if (manager := ref())]
        if not managers:
            return []
        in_torch = {id(entry.guard_manager) for entry in cache_entries(code)}
        return [each for each in managers if each.original() is code and (id(each) in in_torch or each.is_new)]

    def again(self, frame: Frame) -> Answer | None:
        """Return the answer for this frame if another thread bound a variant that fits it while this one waited.

        torch adds a cache entry for every answer, so that variant gets a second one. Dynamo's recompile limit counts
        only entries whose `id_matched_objs` fit the frame, so this one lists an object that no frame has.
        """
        for first in self._kept(frame.f_code):
            if first.check(frame.f_locals):
                manager = GuardManager(first.check, frame, first.code)
                manager.id_matched_objs = {"magicache's copy": weakref.ref(Bound)}
                return manager.answer(None)
        return None
