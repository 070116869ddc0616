"""The store as the rest of magicache sees it: two tiers, and no fault that reaches the caller."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from typing import TYPE_CHECKING

from magicache.config import Settings
from magicache.errors import Damaged
from magicache.policy import Policy
from magicache.store import format
from magicache.store.journal import Journal
from magicache.store.local import Local
from magicache.store.records import Event, Variant

if TYPE_CHECKING:
    from magicache.store.remote.tier import Remote

Split = Callable[[list[str]], tuple[list[str], list[str]]]  # variant ids -> those to try first, and those to try last
Condition = Callable[[], bool]


class Store:
    """Only `read` raises for a cache fault. Every other method warns, counts an error and goes on."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.local = Local(settings)
        self._writable = Policy.of(settings).may_write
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

    def variants(self, key: str, split: Split = lambda ids: (ids, [])) -> Iterator[Variant]:
        """The local variants, oldest first; then, if the caller still wants more, the remote's.

        `split` sorts a tier's ids into those to give in that order, and those to give only after both tiers.
        """
        journal = self._this_process()
        later: list[str] = []
        remote_later: list[str] = []
        local: list[Variant] = []
        with journal.tolerate("read the store", key=key):
            first, later = split(self.local.ids(key))
            local = self._records(key, first)
        yield from local
        others: list[Variant] = []
        with journal.tolerate("read the remote", key=key, tier="remote"):
            if remote := self._remote():
                known = {*later, *(variant.id for variant in local)}
                first, remote_later = ([name for name in ids if name not in known] for ids in split(remote.ids(key)))
                others = remote.variants(key, first)
        yield from _oldest_first(others)
        yield from self._records(key, later)
        if remote_later and self._remote_tier:
            yield from _oldest_first(self._remote_tier.variants(key, remote_later))

    def _records(self, key: str, ids: list[str]) -> list[Variant]:
        found = []
        for variant_id in ids:
            with self._journal.tolerate("read a variant", key=key):
                if variant := self.local.record(key, variant_id, repair=self._writable):
                    found.append(variant)
        return _oldest_first(found)

    def has_other_than(self, key: str, ids: frozenset[str]) -> bool:
        """Whether either tier has a variant under `key` that is not among these."""
        with self._this_process().tolerate("read the store", key=key):
            remote = self._remote()
            return not (ids.issuperset(self.local.ids(key)) and (not remote or ids.issuperset(remote.ids(key))))
        return False

    def read(self, variant: Variant, role: str) -> bytes:
        """The verified content of one of the variant's blobs. Raises Damaged."""
        self._this_process()
        if role not in variant.blobs:
            raise Damaged(f"variant {variant.id} has no blob for {role!r}")
        try:
            return self.local.blob(variant.blobs[role])
        except Damaged:
            if not (remote := self._remote()):
                raise
        return remote.blob(variant, variant.blobs[role], is_local=self.local.has_blob)

    def publish(self, variant: Variant, blobs: Mapping[str, bytes]) -> bool:
        """Store the variant, and start its upload. `blobs`, by id, may leave out what is stored already."""
        journal = self._this_process()
        if not self._writable:
            return False
        contents = None
        published = False
        with journal.tolerate(f"store it in {_with_hint(self.settings.dir)}", tag=variant.tag, key=variant.key):
            contents = self._contents(variant, blobs)
            self.local.write(variant, contents)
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

    def discard(self, variant: Variant) -> None:
        """Stop offering a variant that failed to load. The remote keeps it, since others may load it."""
        with self._this_process().tolerate("discard a variant", tag=variant.tag, key=variant.key):
            if self._remote_tier:
                self._remote_tier.reject(variant)
            if self._writable:
                self.local.remove(variant)

    def used(self, variant: Variant) -> str:
        """Note that the variant was loaded. Returns the tier that served it: `local` or `remote`."""
        journal, remote = self._this_process(), self._remote_tier
        if not (remote and remote.served(variant)):
            if self._writable:
                with journal.tolerate("mark a variant as used", tag=variant.tag, key=variant.key):
                    self.local.folder.touch(format.record_name(variant.key, variant.id))
            return "local"
        if self._writable:
            # Damaged: a blob that this load did not need is gone, or the remote is. Either way the load stands.
            action = f"keep a copy in {self.settings.dir}"
            with journal.tolerate(action, tag=variant.tag, key=variant.key), suppress(Damaged):
                # No fsync: a copy that a power cut spoils fails its checksum, and is fetched again.
                self.local.write(variant, self._contents(variant, {}), sync=False)
        remote.forget(variant)
        return "remote"

    @contextmanager
    def lock(self, key: str, tag: str, max_wait: float = inf, can_stop: Condition = lambda: False) -> Iterator[None]:
        """Wait until no other thread, process or machine holds `key`, or until the lock timeout or `max_wait` ends.

        The remote's lease is not waited for once `can_stop` says so, as when a new variant has come.
        """
        journal, limit = self._this_process(), min(self.settings.lock_timeout, max_wait)
        deadline = time.monotonic() + limit

        def release(action: Callable[[], None]) -> None:
            with journal.tolerate("release the lock", tag=tag, key=key):
                action()

        with ExitStack() as held:
            for tier in ("local", "remote") if self._writable else ():
                with journal.tolerate("take the lock, so others may compile it too", tag=tag, key=key, tier=tier):
                    try:
                        if unlock := self._acquire(tier, key, tag, max(0.0, deadline - time.monotonic()), can_stop):
                            held.callback(release, unlock)
                    except TimeoutError:
                        bound = "half the timeout of a collective" if limit == max_wait else "MAGICACHE_LOCK_TIMEOUT"
                        message = f"another process has been at it for over {limit:g} s ({bound}); compiling here too"
                        journal.report(Event("timeout", tag, message, cause="lock", key=key), topic="lock")
                        break
            yield

    def _acquire(self, tier: str, key: str, tag: str, timeout: float, can_stop: Condition) -> Callable[[], None] | None:
        if tier == "remote":
            remote = self._remote()
            return remote.lease(key, tag, timeout, can_stop) if remote and not can_stop() else None
        from magicache.store import locks

        self.local.check_trust()
        return locks.acquire(self.local.folder, key, tag, timeout)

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


def _oldest_first(variants: Iterable[Variant]) -> list[Variant]:
    return sorted(variants, key=lambda variant: (variant.created, variant.id))


_stores: dict[Settings, Store] = {}


def open_store(settings: Settings) -> Store:
    """This process's store for `settings`. Touches no disk until it is used."""
    settings = settings.replace(aot=False, on_miss="compile", direct_load=True, cpu="")  # no store cares for these
    return _stores.get(settings) or _stores.setdefault(settings, Store(settings))
