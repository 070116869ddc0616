"""Search the store for the variant of one frame.

Note [Finding a variant among many]
A variant's id starts with a hash of its place in a group and one of its arguments' shapes, or zeros where any will do:

    0000 9f3a1c ...    # for these shapes, on any rank
    0000 000000 ...    # has dynamic sizes

So the listing of a key tells which may fit. Of those, the ones that were used last are read first, so variants that
edits have left behind cost a hit nothing. Both are only hints: the premises decide.
"""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from magicache.artifacts.faults import faults_caught
from magicache.config import Options
from magicache.cpython import names
from magicache.cpython.undo import collector_paused
from magicache.errors import Unportable, log, raise_if_fatal
from magicache.fingerprint.hidden import Text
from magicache.fingerprint.values import digest
from magicache.keys.factors import Key, frame_key
from magicache.policy import Policy
from magicache.premises.check import Check, Checks, check
from magicache.record import Record
from magicache.replay import stand_ins
from magicache.state import demands, distributed
from magicache.state.arguments import leaves_of
from magicache.store import Store, Variant
from magicache.store.core import LastUses
from magicache.torch_compat import private
from magicache.torch_compat.protocols import Frame

if TYPE_CHECKING:
    from magicache.explain.reasons import Reason

_ANY_RANK, _ANY_SHAPES = "0000", "000000"
MAX_LOADS = 1024  # of one variant, as for ever new objects; past it, Dynamo's own recompile limit decides
MAX_ALWAYS_READ = 8  # a key with no more variants than this has all of them read
_MAX_LEAVES_IN_A_HINT = 256
_BATCH_ENDS = (1, 4, 16, 64, 256)  # among the likely ones, counted from the last used; the rest are never read
MAX_UNLIKELY_READ = 32  # they serve to explain the miss, and to tell which sizes vary


class Found(Record):
    """A variant whose premises hold, with the check that showed it."""

    variant: Variant
    check: Check


class Search(Record):
    """What one search found."""

    frame: Frame
    tag: str
    policy: Policy
    began: float
    turn: int  # how many searches for this call came before
    fault: Reason | None  # the last that any of them met
    failed: frozenset[tuple[str, float]]  # the id and time of each variant that did not load
    key: Key | None = None  # a frame without one is neither loaded nor stored,
    refusal: str = ""  # and this says why
    listed: frozenset[str] = frozenset()  # the ids that were under the key
    found: Found | None = None
    matched_but_not_loadable: tuple[Variant, ...] = ()  # their premises hold, but the frame has to be traced
    audited: Variant | None = None  # it would be loaded, but is to be compared with a fresh compile
    others: tuple[tuple[Variant, Check], ...] = ()
    seen_by_the_server: frozenset[str] = frozenset()  # ids of variants, for a compile in the background
    texts: frozenset[Text] = frozenset()  # that its checks have hashed

    def after_failure(self, variant: Variant, fault: Reason) -> Search:
        """Return this search with a variant marked as failed, so that the next search passes over it."""
        return self.replace(fault=fault, failed=self.failed | {(variant.id, variant.created)})

    def new_id(self, content: str, group: str, is_dynamic: bool) -> str:
        """Return the id for a new variant: the hints of its rank and its shapes, and then the hash of its content.

        `group` is the label of a group in which the variant serves only this rank's place, if there is one.
        """
        shapes = _ANY_SHAPES if is_dynamic else shapes_hint(self.frame)
        return (_rank_hint(group) if group else _ANY_RANK) + shapes + content[10:]

    def listed_shapes(self) -> set[str]:
        """Return the hints of shapes for which a static variant is listed under the key."""
        return {name[4:10] for name in self.listed} - {_ANY_SHAPES}

    def lock_name(self) -> str:
        """Return the name of the lock to compile under.

        Processes that differ alike from what is stored get the same.
        """
        differences = (result.difference for _, result in self.others if result.difference)
        seen = sorted({f"{table.expression(premise.source)} {now}" for table, premise, now, _ in differences})
        return digest(self.key, seen) if seen or self.key is None else self.key.digest


class Searcher:
    """Searches the store for the frames of one set of options."""

    def __init__(self, options: Options, cpu_level: str, policy: Policy, store: Store) -> None:
        self._options, self._cpu_level, self._policy, self._store = options, cpu_level, policy, store
        self.loads: collections.Counter[tuple[str, str]] = collections.Counter()  # by key and id

    def first(self, frame: Frame, tag: str) -> Search:
        """Search for a frame for the first time in this call."""
        return self._search(Search(frame, tag, self._policy, time.monotonic(), 0, None, frozenset()))

    def again(self, last: Search) -> Search:
        """Search for the same frame anew, passing over the variants that failed to load."""
        return self._search(
            Search(last.frame, last.tag, last.policy, time.monotonic(), last.turn + 1, last.fault, last.failed)
        )

    @collector_paused()
    def _search(self, start: Search) -> Search:
        search = self._search_once(start)
        names_the_script = bool(search.others) or (search.key is not None and "__main__." in repr(search.key.factors))
        is_open = start.policy.may_load and not (search.found or search.audited or search.matched_but_not_loadable)
        if is_open and names_the_script and (module := names.script_as_module()):  # see Note [The script]
            with names.script_spelt_as(module):
                if (as_module := self._search_once(start)).found:
                    return as_module
        return search

    def _search_once(self, start: Search) -> Search:
        policy, refusal = demands.applied(self._policy, self._options.options)
        start = start.replace(policy=policy, refusal=refusal)
        if refusal:
            return start
        try:
            with private.DisableTorchFunction():
                stand_ins.prepare_libraries()
                key = frame_key(start.frame, self._options, self._cpu_level)
        except Exception as error:
            raise_if_fatal(error)
            log.debug("no key", exc_info=True)
            refusal = str(error) if isinstance(error, Unportable) else f"its key could not be made ({error!r})"
            return start.replace(refusal=refusal)
        return self._check_variants(start, key)

    def _check_variants(self, start: Search, key: Key) -> Search:
        """Check the variants under the key until one holds.

        Within a batch they are tried oldest first, so that the same calls pick the same ones.
        """
        policy, fault = start.policy, start.fault
        found, audited = None, None
        listed: set[str] = set()
        matched, others = [], []
        texts: set[Text] = set()

        def likely_first(ids: list[str], last_uses: LastUses) -> tuple[list[list[str]], list[str]]:
            listed.update(ids)
            return _likely_first(ids, last_uses, start.frame)

        for variant in self._store.variants(key.digest, likely_first):
            if (variant.id, variant.created) in start.failed:
                continue
            with faults_caught(self._store, variant, start.tag) as faults:
                checks = Checks.from_bytes(self._store.read(variant, "checks"))
                result = check(checks, start.frame, key.user_callables)
                texts |= result.texts.seen
                if result.difference is not None:
                    result.values.clear()
                    others.append((variant, result))
                elif policy.may_load and policy.audits and variant.kind == "aot":
                    audited = variant
                elif policy.may_load and variant.kind != "jit" and self.loads[variant.key, variant.id] < MAX_LOADS:
                    found = Found(variant, result)
                elif variant.kind != "skip":
                    matched.append(variant)
            fault = faults[0] if faults else fault
            if found or audited or (matched and not policy.may_load):
                break
        matches = {"found": found, "audited": audited, "matched_but_not_loadable": tuple(matched)}
        start = start.replace(texts=frozenset(texts))
        return start.replace(key=key, fault=fault, listed=frozenset(listed), others=tuple(others), **matches)


def _likely_first(ids: list[str], last_uses: LastUses, frame: Frame) -> tuple[list[list[str]], list[str]]:
    """Return the ids that may fit, in batches, and some of the rest. See Note [Finding a variant among many]."""
    if len(ids) <= MAX_ALWAYS_READ:
        return [ids], []
    ranks = {_ANY_RANK, *map(_rank_hint, distributed.labels().values())}
    shapes = (_ANY_SHAPES, shapes_hint(frame))
    of_rank = [name for name in ids if name[:4] in ranks]
    used = last_uses(of_rank)
    of_rank.sort(key=lambda name: (-used.get(name, 0.0), name))
    dynamic, static = ([name for name in of_rank if name[4:10] == hint] for hint in shapes)
    batches = [static[start:end] + dynamic[start:end] for start, end in itertools.pairwise((0, *_BATCH_ENDS))]
    unlikely = [name for name in of_rank if name[4:10] not in shapes][:MAX_UNLIKELY_READ]
    return [batch for batch in batches if batch], unlikely + sorted({*ids} - {*of_rank})[:1]


def _rank_hint(group: str) -> str:
    return digest(group, distributed.place_in(group))[:4]


def shapes_hint(frame: Frame) -> str:
    """Hash the sizes and the integers among a frame's first arguments, by which a search guesses which to read."""
    leaves = itertools.islice(leaves_of(list(frame.f_locals.values())), _MAX_LEAVES_IN_A_HINT)
    with private.DisableTorchFunction():
        return digest([shape for _, leaf in leaves for shape in _shape_of(leaf)])[:6]


def _shape_of(value: Any) -> Iterator[object]:
    if issubclass(type(value), torch.Tensor):
        yield (value.dtype, None if value.is_nested else value.shape)
    elif type(value) in (int, bool, type(None)):
        yield value
