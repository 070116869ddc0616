"""Remember that a frame passed Dynamo's recompile limit, after which torch runs its new cases uncompiled.

The record is a variant without premises, under a key of its own beside the frame's.
"""

from __future__ import annotations

from magicache.config import Options
from magicache.errors import log
from magicache.explain.reasons import Code
from magicache.keys.factors import Key, frame_name
from magicache.runtime import bound
from magicache.runtime.search import Search
from magicache.store import Store
from magicache.torch_compat import frame_hook

_noted: set[tuple[str, str]] = set()  # the tag and the name of each frame that is known to have passed it


def key_beside(key: Key) -> Key:
    """Return the key under which it is recorded that a frame with this key passed the recompile limit."""
    return Key(key.factors | {"recompile limit": "passed"})


def answer_past_limit(search: Search, options: Options, store: Store, bound: bound.Bound) -> frame_hook.Answer | None:
    """Return the answer that makes a frame which missed run uncompiled, or None if the limit does not apply."""
    code, policy = search.frame.f_code, search.policy
    if not (search.key and search.others and policy.may_load) or search.matched_but_not_loadable or search.audited:
        return None
    is_full = bound.count(code) >= (options.recompile_limit or frame_hook.recompile_limit())
    if policy.may_compile and not is_full:
        return None
    if (record := next(store.variants(key_beside(search.key).digest), None)) is None:
        return None
    if not is_full:
        # The calls come in another order than in the run that filled the store, and no such run can store this one.
        from magicache.runtime.why import why_missed

        if why_missed(search, store).cause == "code":
            return None
    store.used(record)
    note_past_limit(search, store)
    return frame_hook.skip_until_reset(code, record.details.skip) if is_full else frame_hook.skip_once(True)


def note_past_limit(search: Search, store: Store) -> None:
    """Warn and record, once in a process, that a frame has passed the limit, with the premise that failed last."""
    from magicache.runtime.why import why_missed

    frame = frame_name(search.frame)
    if (search.tag, frame) not in _noted:
        _noted.add((search.tag, frame))
        reason = Code.PAST_LIMIT("limit", frame=frame, why=why_missed(search, store, has_traced=True).text)
        log.warning("%s: %s", search.tag, reason.text)
        store.note(reason.event("fallback", search.tag))
