"""The store as the rest of magicache sees it: two tiers, and no fault that reaches the caller."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from magicache.config import Settings
from magicache.errors import Damaged
from magicache.policy import Policy
from magicache.store import format
from magicache.store.folder import retried
from magicache.store.journal import Journal
from magicache.store.local import Local
from magicache.store.records import Event, Identity, Unavailable, Variant

if TYPE_CHECKING:
    from magicache.store.locks import Hold
    from magicache.store.remote.tier import Remote

LastUses = Callable[[list[str]], Mapping[str, float]]  # ids -> when each was last used, as far as its tier knows
# A tier's ids -> the batches in which to read them, and those to read only after both tiers.
ReadingOrder = Callable[[list[str], LastUses], tuple[Iterable[list[str]], list[str]]]
Condition = Callable[[], bool]

# The blobs that are read of a variant that may not fit. Whoever reads another is loading it, and will want them all.
_ROLES_TO_JUDGE = ("checks", "graph premises", "history")


class Store:
    """Only `read` raises for a cache fault. Every other method warns, counts an error and goes on."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.local = Local(settings)
        self._writable = Policy.of(settings).may_write
        self._rejected: set[Identity] = set()
        self._begin()

    def _begin(self) -> None:
        """Set up what belongs to one process. A forked child has none of its parent's threads, leases or uploads."""
        self._journal = Journal(self.local, writable=self._writable)
        self._remote_lock = threading.Lock()
        self._remote_tier: Remote | None = None
        self._pid = os.getpid()

    def _this_process(self) -> Journal:
        """This process's journal. Each public method calls this first, to notice a fork."""
        if self._pid != os.getpid():
            self._begin()
        return self._journal

    def _remote(self) -> Remote | None:
        if self.settings.remote and not self._remote_tier:
            from magicache.store.remote.tier import Remote

            with self._remote_lock:
                self._remote_tier = self._remote_tier or Remote(self.settings, self._journal)
        if self._remote_tier:
            self._remote_tier.link.exit_hook.arm()
        return self._remote_tier

    def variants(self, key: str, order: ReadingOrder = lambda ids, _: ([ids], [])) -> Iterator[Variant]:
        """The local variants; then, if the caller still wants more, the remote's. Each batch comes oldest first."""
        journal = self._this_process()
        batches: Iterable[list[str]] = ()
        later: list[str] = []
        with journal.tolerate("read the store", key=key):
            batches, later = order(retried(self.local.ids, key), partial(self.local.folder.last_uses, key))
        known = set(later)
        for batch in batches:
            for variant in self._records(key, batch):
                known.add(variant.id)
                yield variant
        batches, remote_later = (), list[str]()
        with journal.tolerate("read the remote", key=key, tier="remote"):
            if remote := self._remote():
                written = remote.ids(key)
                batches, remote_later = order([name for name in written if name not in known], lambda _: written)
        for batch in batches:
            yield from self._remote_records(key, batch)
        yield from self._records(key, later)
        yield from self._remote_records(key, remote_later)

    def _records(self, key: str, ids: list[str]) -> list[Variant]:
        found = []
        for variant_id in ids:
            with self._journal.tolerate("read a variant", key=key):
                if variant := retried(self.local.record, key, variant_id, self._writable):
                    found.append(variant)
        return self._to_offer(found)

    def _remote_records(self, key: str, ids: list[str]) -> list[Variant]:
        with self._journal.tolerate("read the remote", key=key, tier="remote"):
            return self._to_offer(
                self._remote_tier.variants([(key, name) for name in ids]) if self._remote_tier else []
            )
        return []

    def _to_offer(self, variants: list[Variant]) -> list[Variant]:
        wanted = (variant for variant in variants if variant.identity not in self._rejected)
        return sorted(wanted, key=lambda variant: (variant.created, variant.id))

    def has_other_than(self, key: str, ids: frozenset[str]) -> bool:
        """Whether either tier has a variant under `key` that is not among these."""
        with self._this_process().tolerate("read the store", key=key):
            remote = self._remote()
            return not (ids.issuperset(self.local.ids(key)) and ids.issuperset(remote.ids(key) if remote else ()))
        return False

    def read(self, variant: Variant, role: str) -> bytes:
        """The verified content of one of the variant's blobs.

        Raises Damaged only if no tier has a sound copy, and OSError if one could not be asked.
        """
        self._this_process()
        if role not in variant.blobs:
            raise Damaged(f"variant {variant.public_id[:8]} has no blob for {role!r}")
        sha256 = variant.blobs[role]
        try:
            return retried(self.local.blob, sha256)
        except (Damaged, OSError) as error:
            if not (remote := self._remote()):
                raise
            unreadable = error if isinstance(error, OSError) else None
        rest = () if role in _ROLES_TO_JUDGE else variant.blobs.values()
        try:
            return remote.blob(variant, sha256, along=(other for other in rest if not self.local.has_blob(other)))
        except Damaged as error:
            raise unreadable or error from None

    def fetch(self, keys: list[str]) -> dict[str, dict[str, bytes]]:
        """The blobs, by role, of each record whose id is its key. What the local store lacks comes in one batch."""
        journal, found = self._this_process(), {}
        for variant in (variant for key in keys for variant in self._records(key, [key])):
            with suppress(Damaged, OSError):
                found[variant.key] = {role: retried(self.local.blob, blob) for role, blob in variant.blobs.items()}
                self.used(variant)
        with journal.tolerate("read the remote", tier="remote"):
            if len(found) < len(keys) and (remote := self._remote()):
                variants = remote.variants([(key, key) for key in keys if key not in found])
                blobs = remote.blobs(blob for variant in variants for blob in variant.blobs.values())
                for variant in variants:
                    remote.forget(variant)
                    if blobs.keys() >= {*variant.blobs.values()}:
                        found[variant.key] = {role: blobs[blob] for role, blob in variant.blobs.items()}
                        self._keep_copy(variant, blobs)
        return found

    def publish(self, variant: Variant, blobs: Mapping[str, bytes]) -> bool:
        """Store the variant, and start its upload. `blobs`, by id, may leave out what is stored already."""
        journal = self._this_process()
        if not self._writable:
            return False
        self._rejected.discard(variant.identity)
        contents = None
        published = False
        with journal.tolerate(f"store it in {_with_hint(self.settings.dir)}", tag=variant.tag, key=variant.key):
            contents = self._contents(variant, blobs)
            retried(self.local.write, variant, contents)
            published = True
        if contents is not None:
            with journal.tolerate("upload it", tag=variant.tag, key=variant.key, tier="remote"):
                if remote := self._remote():
                    published |= remote.upload(variant, contents)
        return published

    def _contents(self, variant: Variant, given: Mapping[str, bytes]) -> dict[str, bytes]:
        contents = {}
        for role, sha256 in variant.blobs.items():
            if sha256 not in given:
                contents[sha256] = self.read(variant, role)
            elif format.blob_id(given[sha256]) == sha256:
                contents[sha256] = given[sha256]
            else:
                raise ValueError(f"the blob for {role!r} does not have the id that names it")
        return contents

    def reject(self, variant: Variant) -> None:
        """Stop offering a variant to this process. It stays stored, since others may load it."""
        self._this_process()
        self._rejected.add(variant.identity)
        if self._remote_tier:
            self._remote_tier.forget(variant)

    def discard(self, variant: Variant) -> None:
        """Reject a variant that is damaged or outdated, and remove it from the local store."""
        self.reject(variant)
        if self._writable:
            with self._journal.tolerate("discard a variant", tag=variant.tag, key=variant.key):
                self.local.remove(variant)

    def discard_with_graphs(self, frame: Variant) -> None:
        """Also its graphs, under each of their keys."""
        keys = list(frame.details.graphs)
        for key in keys:
            for graph in self.variants(key):
                if graph.blobs.get("graph") in frame.blobs.values():
                    keys += {*graph.details.graphs} - {*keys}
                    self.discard(graph)
        self.discard(frame)

    def used(self, variant: Variant) -> str:
        """Note that the variant was loaded. Returns the tier that served it: `local` or `remote`."""
        journal, remote = self._this_process(), self._remote_tier
        if not (remote and remote.served(variant)):
            if self._writable:
                with journal.tolerate("mark a variant as used", tag=variant.tag, key=variant.key):
                    self.local.folder.touch(format.record_name(variant.key, variant.id))
            return "local"
        self._keep_copy(variant, {})
        remote.forget(variant)
        return "remote"

    def _keep_copy(self, variant: Variant, blobs: Mapping[str, bytes]) -> None:
        if self._writable:
            # A blob that this load did not need may be gone, or the remote may. Either way the load stands.
            action = f"keep a copy in {self.settings.dir}"
            with self._journal.tolerate(action, tag=variant.tag, key=variant.key), suppress(Damaged, Unavailable):
                # No fsync: a copy that a power cut spoils fails its checksum, and is fetched again.
                retried(partial(self.local.write, sync=False), variant, self._contents(variant, blobs))

    def lock(self, key: str, tag: str, max_wait: float = inf, can_stop: Condition = lambda: False) -> Hold:
        """Entering the result waits until no other thread, process or machine holds `key`.

        The wait ends at the lock timeout or `max_wait`. The remote's lease is not waited for once `can_stop` says so,
        as when a new variant has come.
        """
        from magicache.store import locks

        journal, limit = self._this_process(), min(self.settings.lock_timeout, max_wait)

        def acquire(hold: Hold) -> None:
            if not self._writable:
                return
            deadline = time.monotonic() + limit
            for tier in ("local", "remote"):
                with journal.tolerate("take the lock, so others may compile it too", tag=tag, key=key, tier=tier):
                    left = max(0.0, deadline - time.monotonic())
                    try:
                        if tier == "local":
                            self.local.check_trust()
                            locks.acquire(hold, self.local.folder, key, tag, left)
                        elif (remote := self._remote()) and not can_stop():
                            remote.lease(hold, key, tag, left, can_stop)
                    except TimeoutError:
                        bound = "half the timeout of a collective" if limit == max_wait else "MAGICACHE_LOCK_TIMEOUT"
                        message = f"another process has been at it for over {limit:g} s ({bound}); compiling here too"
                        journal.report(Event("timeout", tag, message, cause="lock", key=key), topic="lock")
                        break

        return locks.Hold(acquire, partial(journal.tolerate, "release the lock", tag=tag, key=key))

    @property
    def process(self) -> str:
        return self._this_process().process

    def note(self, event: Event) -> None:
        """Count the event in this process, and write it to the log."""
        self._this_process().note(event)

    def catalog(self, tag: str) -> list[Variant]:
        """The latest local `aot` and `jit` variants with this tag, under any key, newest first."""
        with self._this_process().tolerate("read the store", tag=tag):
            return self.local.catalog(tag)
        return []

    def flush(self) -> None:
        """Finish uploads, within a bound."""
        if self._pid == os.getpid() and self._remote_tier:
            self._remote_tier.link.flush()

    def close(self) -> None:
        """Flush, and stop probing a remote that is down. Happens by itself at exit."""
        if self._pid == os.getpid() and self._remote_tier:
            self._remote_tier.link.close()


def _with_hint(folder: str) -> str:
    """The folder, with a hint if it may be what a shell makes of `$SCRATCH/cache` when SCRATCH is unset."""
    is_missing = not os.path.exists(os.path.join("/", folder.split("/")[1]))
    return f"{folder} (is a variable in MAGICACHE_DIR unset?)" if is_missing else folder


_stores: dict[Settings, Store] = {}


def open_store(settings: Settings) -> Store:
    """This process's store for `settings`. Touches no disk until it is used."""
    settings = settings.replace(aot=False, on_miss="compile", direct_load=True, cpu="")  # no store cares for these
    return _stores.get(settings) or _stores.setdefault(settings, Store(settings))
