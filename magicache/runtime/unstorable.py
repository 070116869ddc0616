"""Compile a graph that cannot be stored at no more cost than torch does, and with torch's caches where they are safe.

Note [A graph that cannot be stored]
The first compile is watched, and finds that the graph cannot be stored. The frame's variant keeps that reason, with
premises on all that was read until then:

    first start    watched      stores "its pass reads the clock", and the code of that pass as a premise
    later starts   not watched  the premises hold, so the reason does too; nothing is stored
    after an edit  watched      a premise fails, so the graph may be stored now
"""

from __future__ import annotations

import enum
import uuid

from magicache.capture.graph.lowering import NO_AUTOGRAD_CACHE, NO_GRAPH_CACHE
from magicache.capture.untraced.roots import Watch
from magicache.capture.untraced.uses import has_stored_writes
from magicache.runtime.search import Search
from magicache.store import Variant


class Stale(enum.Enum):
    """Says which of torch's graph caches could serve a stale graph, even under our tag. Each value ends a warning."""

    NONE = ""
    AUTOGRAD = "; torch's AOTAutograd cache is off for it too, as its key would miss some of the program's code"
    BOTH = "; torch's own graph caches are off for it too, as their keys would miss some of the program's code"

    @classmethod
    def of(cls, watch: Watch, has_key: bool, has_programs_code: bool) -> Stale:
        """Return the answer for a graph. `has_programs_code` says whether the graph itself holds any."""
        if watch.has_roots:
            return cls.BOTH
        if has_key and not has_programs_code:
            return cls.NONE
        return cls.BOTH if watch.trace.operators else cls.AUTOGRAD


def known_to_be_unstorable(search: Search) -> Variant | None:
    """Return the variant that has this frame's refusal, if one does. See Note [A graph that cannot be stored]."""
    if search.audited or not search.policy.may_reuse:
        return None
    if has_stored_writes():  # only a watched compile shows whether it reads them. See Note [State of a pass]
        return None
    return next((variant for variant in search.matched_but_not_loadable if variant.details.refusal), None)


def avoiding(stale: Stale, tag: str, is_custom_backend: bool) -> tuple[str, dict[str, bool]]:
    """Return the tag and the patches under which a backend cannot be served by the stale caches.

    A custom backend may read back what torch has just cached, as `standalone_compile(...).save()` does. So for it the
    caches stay on, under a tag that no other compile has.
    """
    if stale is Stale.NONE:
        return tag, {}
    if is_custom_backend:
        return uuid.uuid4().hex, {}
    return tag, NO_AUTOGRAD_CACHE | (NO_GRAPH_CACHE if stale is Stale.BOTH else {})
