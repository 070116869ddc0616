"""Find the stored variant whose premises hold for a frame, or else the reason why there is none."""

import marshal
import os
from types import CodeType
from typing import Any

from magicache import frame_hook, report
from magicache.collector import collector_paused
from magicache.config import Settings
from magicache.faults import faults_caught
from magicache.keys.factors import Key
from magicache.premises import binding
from magicache.premises.explain import Reason, explain_factors, explain_premise
from magicache.premises.table import Check, Table, check
from magicache.replay.frames import load_frame
from magicache.store import Event, Store, Variant


class Lookup:
    """One pass over a key's variants, oldest first, so that the same calls pick the same ones."""

    def __init__(self, store: Store, settings: Settings, key: Key, tag: str, fault: Reason | None = None) -> None:
        self.store, self.settings, self.key, self.tag, self.fault = store, settings, key, tag, fault
        self.answer: frame_hook.Answer | None = None
        self.holding: list[Variant] = []  # they hold, but were not replayed
        self.audited: Variant | None = None  # it would be replayed, but is to be compared with a fresh compile
        self.others: list[tuple[Variant, Check]] = []

    @property
    def has_found(self) -> bool:
        return bool(self.answer or self.holding or self.audited)

    def run(self, frame: Any, replay: bool) -> "Lookup":
        with collector_paused():
            self._run(frame, replay)
        return self

    def _run(self, frame: Any, replay: bool) -> None:
        for variant in self.store.variants(self.key.digest):
            with faults_caught(self.store, variant, self.tag) as faults:
                table = Table.from_json(self.store.read(variant, "premises"))
                accessors, recheck = marshal.loads(self.store.read(variant, "checks"))
                result = check(table, accessors, frame)
                if result.difference is not None:
                    result.values.clear()
                    self.others.append((variant, result))
                elif replay and variant.kind == "aot" and self.settings.mode == "audit":
                    self.audited = variant
                    break
                elif replay and variant.kind != "jit":
                    self.answer = self._replay(variant, frame, table, recheck, result.values)
                    break
                elif variant.kind != "skip":
                    self.holding.append(variant)
                    if not replay:
                        break
            self.fault = faults[0] if faults else self.fault

    def _replay(self, variant: Variant, frame: Any, table: Table, code: CodeType, values: list[Any]) -> Any:
        if variant.kind == "skip":
            self.store.used(variant)
            return frame_hook.skip(*variant.details["skip"])
        recheck = binding.bind(table, code, values, frame)
        if not recheck(frame.f_locals):
            raise RuntimeError("its premises held once and then did not")
        answer = frame_hook.run_instead(frame, load_frame(self.store, self.settings, variant, frame, values), recheck)
        tier = self.store.used(variant)
        message = f"loaded {variant.frame} from the {tier} store"
        report.log.info("%s: %s", self.tag, message)
        self.store.note(Event("hit", self.tag, message, "", variant.key, variant.id, tier, variant.compile_seconds))
        return answer

    def reason(self, frame: Any) -> Reason:
        """Why nothing was replayed, judged by the nearest stored variant."""
        if self.fault:
            return self.fault
        if self.holding:
            return Reason("graph", "its premises hold, but its graph is not in the store")
        near = [(result.only_shapes, result.difference, v) for v, result in self.others if v.kind != "skip"]
        if near:
            _, difference, variant = max(near, key=lambda c: (c[0], c[1] and c[1].held, c[2].created))
            assert difference is not None
            return explain_premise(difference, variant.details.get("places", {}))
        now = self.key.factors
        related = [v for v in self.store.catalog(self.tag) if v.frame == now["frame"] and v.factors != now]
        if not related:
            return Reason("new", "nothing is stored for it yet")
        nearest = min(
            related,
            key=lambda v: (v.factors.get("rank") != now.get("rank"), len(v.factors.items() ^ now.items()), -v.created),
        )
        return explain_factors(nearest.factors, now, place_of(frame.f_code))


def place_of(code: CodeType) -> str:
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
