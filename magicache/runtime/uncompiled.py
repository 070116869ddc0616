"""MAGICACHE_ON_MISS=eager or background: run a call that has no variant as it is, and record what is to be built."""

from __future__ import annotations

import collections
import time

from magicache.config import Options, Settings
from magicache.errors import log
from magicache.policy import Policy
from magicache.runtime.entry_call import EntryCall
from magicache.runtime.search import Search, shapes_hint
from magicache.state.arguments import has_tensors
from magicache.store import Store
from magicache.torch_compat import frame_hook, torch_compile
from magicache.torch_compat.protocols import Frame

_SEARCHES_APART = 20  # times as long as a search takes, so that looking again costs a twentieth at most
_LONGEST_PAUSE = 1.0
MAX_REMEMBERED = 10_000
FREE_MISSES = 3  # of one function; after them, it searches once a second unless a variant is listed for its shapes


class Uncompiled:
    """Runs the frames that miss without compiling them, and limits how often they search the store again."""

    def __init__(self, options: Options, settings: Settings, store: Store) -> None:
        self._store, self._background = store, None
        if Policy.of(settings).compiles_elsewhere:
            from magicache.runtime.background.server import Background

            self._background = Background(options, settings, store)
        self._next_search: dict[tuple[int, str], float] = {}
        self._misses: collections.Counter[int] = collections.Counter()  # by id of the code
        self._pauses: dict[int, tuple[float, set[str]]] = {}  # its end, and the shapes that have a variant
        self._recorded: set[tuple[str, str, str]] = set()

    def has_just_missed(self, frame: Frame) -> bool:
        """Say whether this frame missed so recently that it should run uncompiled without another search."""
        if self._background and self._background.is_at_work_on(frame):
            return True
        now = time.monotonic()
        end, listed = self._pauses.get(id(frame.f_code), (0.0, ()))
        if now < end and not listed:
            return True
        shapes = shapes_hint(frame)
        return (now < end and shapes not in listed) or now < self._next_search.get((id(frame.f_code), shapes), 0.0)

    def answer(self, search: Search, call: EntryCall) -> frame_hook.Answer:
        """Record a miss, start a background compile if that is on, and tell torch to run the frame uncompiled."""
        from magicache.runtime.why import why_missed, with_shapes  # a hit does not need it

        frame, code, store = search.frame, search.frame.f_code, self._store
        is_wanted = id(code) in frame_hook.entry_codes or has_tensors(frame.f_locals)
        if torch_compile.is_skipped(code.co_filename) or not is_wanted:  # Dynamo would start further in
            return frame_hook.skip_once(under_it_too=False)
        if len(self._next_search) > MAX_REMEMBERED:
            self._next_search.clear()
            self._recorded.clear()
        now, shapes = time.monotonic(), shapes_hint(frame)
        pause = min(_SEARCHES_APART * (now - search.began), _LONGEST_PAUSE)
        self._misses[id(code)] += 1
        if self._misses[id(code)] > FREE_MISSES:
            pause = _LONGEST_PAUSE
            self._pauses[id(code)] = (now + _LONGEST_PAUSE, search.listed_shapes())
        self._next_search[id(code), shapes] = now + pause
        reason, key = why_missed(search, store), search.key.digest if search.key else ""
        if (key, shapes, reason.text) not in self._recorded:
            self._recorded.add((key, shapes, reason.text))
            log.info("%s: running uncompiled: %s", search.tag, reason.text)
            store.note(with_shapes(reason, frame).event("miss", search.tag, key, outcome="uncompiled"))
        store.note_uncompiled_call(search.tag)
        if self._background:
            self._background.start(search, reason, call)
        return frame_hook.skip_once(under_it_too=True)
