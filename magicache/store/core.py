"""Offer the local store and the remote as one store, whose faults do not reach the caller."""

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
from magicache.store import calls, format
from magicache.store.folder import retried
from magicache.store.journal import Journal
from magicache.store.local import Local, Refused
from magicache.store.records import Event, Identity, Unavailable, Variant

if TYPE_CHECKING:
    from magicache.store.locks import Hold
    from magicache.store.remote.tier import Remote

LastUses = Callable[[list[str]], Mapping[str, float]]  # ids -> when each was last used, as far as its tier knows
# Given a tier's ids, returns the batches in which to read them, and the ids to read only after both tiers.
ReadingOrder = Callable[[list[str], LastUses], tuple[Iterable[list[str]], list[str]]]
Condition = Callable[[], bool]

# These blobs are read to check whether a variant fits. Whoever reads any other is loading it, and will want them all.
_ROLES_READ_TO_CHECK = ("checks", "graph premises", "history")


class Store:
    """The local store and the remote together.

    Only `read` raises for a cache fault. Every other method warns, counts an error and goes on.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.local = Local(settings)
        self._writable = Policy.of(settings).may_write
        self._rejected: set[Identity] = set()
        self._set_up_process()

    def _set_up_process(self) -> None:
        """Set up what belongs to one process. A forked child has none of its parent's threads, leases or uploads."""
        self._journal = Journal(self.local, writable=self._writable)
        self._remote_lock = threading.Lock()
        self._remote_tier: Remote | None = None
        self._pid = os.getpid()

    def _current_journal(self) -> Journal:
        """Return this process's journal. Each public method calls this first, to notice a fork."""
        if self._pid != os.getpid():
            self._set_up_process()
        return self._journal

    def _open_remote(self) -> Remote | None:
        """Return the remote, if one is set, and make its client on the first call."""
        if self.settings.remote and not self._remote_tier:
            from magicache.store.remote.tier import Remote

            with self._remote_lock:
                self._remote_tier = self._remote_tier or Remote(self.settings, self._journal)
        if self._remote_tier:
            self._remote_tier.link.exit_hook.arm()
        return self._remote_tier

    def variants(self, key: str, order: ReadingOrder = lambda ids, _: ([ids], [])) -> Iterator[Variant]:
        """Yield the key's local variants and then, if the caller wants more, the remote's.

        `order` divides the ids into batches. Within a batch the oldest variant comes first.
        """
        journal = self._current_journal()
        batches: Iterable[list[str]] = ()
        later: list[str] = []
        with journal.tolerate("read the store", key=key):
            batches, later = order(retried(self.local.ids, key), partial(self.local.folder.last_uses, key))
        known = set(later)
        for batch in batches:
            for variant in self._local_records(key, batch):
                known.add(variant.id)
                yield variant
        batches, remote_later = (), list[str]()
        with journal.tolerate("read the remote", key=key, tier="remote"):
            if remote := self._open_remote():
                written = remote.ids(key)
                batches, remote_later = order([name for name in written if name not in known], lambda _: written)
        for batch in batches:
            yield from self._remote_records(key, batch)
        yield from self._local_records(key, later)
        yield from self._remote_records(key, remote_later)

    def _local_records(self, key: str, ids: list[str]) -> list[Variant]:
        found = []
        for variant_id in ids:
            with self._journal.tolerate("read a variant", key=key):
                if variant := retried(self.local.record, key, variant_id, self._writable):
                    found.append(variant)
        return self._without_rejected(found)

    def _remote_records(self, key: str, ids: list[str]) -> list[Variant]:
        with self._journal.tolerate("read the remote", key=key, tier="remote"):
            if self._remote_tier:
                found = self._remote_tier.variants([(key, variant_id) for variant_id in ids])
                return self._without_rejected(found)
        return []

    def _without_rejected(self, variants: list[Variant]) -> list[Variant]:
        """Drop the variants that this process has rejected, and sort the rest oldest first."""
        wanted = (variant for variant in variants if variant.identity not in self._rejected)
        return sorted(wanted, key=lambda variant: (variant.created, variant.id))

    def has_other_than(self, key: str, ids: frozenset[str]) -> bool:
        """Say whether either tier has a variant under `key` whose id is not in `ids`."""
        with self._current_journal().tolerate("read the store", key=key):
            remote = self._open_remote()
            if not ids.issuperset(self.local.ids(key)):
                return True
            return remote is not None and not ids.issuperset(remote.ids(key))
        return False

    def read(self, variant: Variant, role: str) -> bytes:
        """Return the verified content of one of the variant's blobs.

        Raises Damaged only if no tier has a sound copy, and OSError if one could not be asked.
        """
        self._current_journal()
        if role not in variant.blobs:
            raise Damaged(f"variant {variant.public_id[:8]} has no blob for {role!r}")
        sha256 = variant.blobs[role]
        try:
            return retried(self.local.blob, sha256)
        except (Damaged, OSError) as error:
            if not (remote := self._open_remote()):
                raise
            unreadable = error if isinstance(error, OSError) else None
        wanted_next = () if role in _ROLES_READ_TO_CHECK else variant.blobs.values()
        prefetch = (other for other in wanted_next if not self.local.has_blob(other))
        try:
            return remote.blob(variant, sha256, prefetch)
        except Damaged as error:
            raise unreadable or error from None

    def fetch(self, keys: list[str]) -> dict[str, dict[str, bytes]]:
        """Return the blobs, by role, of the record under each key whose id is that key, as a kernel's is.

        Records that the local store lacks are fetched from the remote in one batch. Missing ones are left out.
        """
        journal = self._current_journal()
        found = {}
        for variant in (variant for key in keys for variant in self._local_records(key, [key])):
            with suppress(Damaged, OSError):
                found[variant.key] = {role: retried(self.local.blob, blob) for role, blob in variant.blobs.items()}
                self.used(variant)
        with journal.tolerate("read the remote", tier="remote"):
            if len(found) < len(keys) and (remote := self._open_remote()):
                variants = remote.variants([(key, key) for key in keys if key not in found])
                blobs = remote.blobs(blob for variant in variants for blob in variant.blobs.values())
                for variant in variants:
                    remote.forget(variant)
                    if blobs.keys() >= {*variant.blobs.values()}:
                        found[variant.key] = {role: blobs[blob] for role, blob in variant.blobs.items()}
                        self._copy_to_local_store(variant, blobs)
        return found

    def publish(self, variant: Variant, blobs: Mapping[str, bytes]) -> bool:
        """Store the variant, start its upload, and say whether either tier took it.

        `blobs` holds the contents by id, and may leave out those that are stored already.
        """
        journal = self._current_journal()
        if not self._writable:
            return False
        self._rejected.discard(variant.identity)
        contents = None
        published = False
        with journal.tolerate(f"store it in {_describe_folder(self.settings.dir)}", tag=variant.tag, key=variant.key):
            contents = self._gather_blobs(variant, blobs)
            retried(self.local.write, variant, contents)
            published = True
        if contents is not None:
            with journal.tolerate("upload it", tag=variant.tag, key=variant.key, tier="remote"):
                if remote := self._open_remote():
                    published |= remote.upload(variant, contents)
        return published

    def _gather_blobs(self, variant: Variant, given: Mapping[str, bytes]) -> dict[str, bytes]:
        """Return the content of each of the variant's blobs, reading those that are not `given`."""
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
        self._current_journal()
        self._rejected.add(variant.identity)
        if self._remote_tier:
            self._remote_tier.forget(variant)

    def discard(self, variant: Variant) -> None:
        """Reject a variant that is damaged or outdated, and remove it from the local store.

        The remote keeps its copy for other machines, unless that copy turned out to lack a blob.
        """
        self._current_journal()
        if self._remote_tier:
            self._remote_tier.delete_if_incomplete(variant)
        self.reject(variant)
        if self._writable:
            with self._journal.tolerate("discard a variant", tag=variant.tag, key=variant.key):
                self.local.remove(variant)

    def discard_with_graphs(self, frame: Variant) -> None:
        """Discard a frame, and the records of its graphs under each of their keys."""
        keys = list(frame.details.graphs)
        for key in keys:
            for graph in self.variants(key):
                if graph.blobs.get("graph") in frame.blobs.values():
                    keys += {*graph.details.graphs} - {*keys}
                    self.discard(graph)
        self.discard(frame)

    def used(self, variant: Variant) -> str:
        """Note that the variant was loaded. Returns the tier that served it: `local` or `remote`."""
        journal, remote = self._current_journal(), self._remote_tier
        if not (remote and remote.served(variant)):
            if self._writable:
                with journal.tolerate("mark a variant as used", tag=variant.tag, key=variant.key):
                    self.local.folder.touch(format.record_name(variant.key, variant.id))
            return "local"
        self._copy_to_local_store(variant, {})
        remote.forget(variant)
        return "remote"

    def _copy_to_local_store(self, variant: Variant, blobs: Mapping[str, bytes]) -> None:
        """Keep a local copy of a variant that came from the remote, if all of its blobs can be had."""
        if self._writable:
            # A blob that this load did not need may be gone, or the remote may. Either way the load stands.
            action = f"keep a copy in {self.settings.dir}"
            with self._journal.tolerate(action, tag=variant.tag, key=variant.key), suppress(Damaged, Unavailable):
                # No fsync: a copy that a power cut spoils fails its checksum, and is fetched again.
                contents = self._gather_blobs(variant, blobs)
                retried(partial(self.local.write, sync=False), variant, contents)

    def lock(self, key: str, tag: str, max_wait: float = inf, can_stop: Condition = lambda: False) -> Hold:
        """Return a context manager that waits until no other thread, process or machine holds `key`.

        The wait ends at the lock timeout or `max_wait`. The remote's lease is not waited for once `can_stop` says so,
        as when a new variant has come.
        """
        from magicache.store import locks

        journal = self._current_journal()
        limit = min(self.settings.lock_timeout, max_wait)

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
                        elif (remote := self._open_remote()) and not can_stop():
                            remote.lease(hold, key, tag, left, can_stop)
                    except TimeoutError:
                        bound = "half the timeout of a collective" if limit == max_wait else "MAGICACHE_LOCK_TIMEOUT"
                        message = f"another process has been at it for over {limit:g} s ({bound}); compiling here too"
                        journal.report(Event("timeout", tag, message, cause="lock", key=key), topic="lock")
                        break

        return locks.Hold(acquire, partial(journal.tolerate, "release the lock", tag=tag, key=key))

    @property
    def process(self) -> str:
        """The random name that this process has in the event log."""
        return self._current_journal().process

    def note(self, event: Event) -> None:
        """Count the event in this process, and write it to the log."""
        self._current_journal().note(event)

    def note_uncompiled_call(self, tag: str) -> None:
        """Count a call that ran uncompiled. This is cheap enough for each call."""
        self._current_journal().note_uncompiled_call(tag)

    def recorded_calls(self, tag: str) -> list[calls.Calls]:
        """Return the calls of an entry point that either tier knows, the most used first."""
        journal, key = self._current_journal(), calls.key_of(tag)
        records = []
        with journal.tolerate("read the store", tag=tag):
            records += self._local_records(key, self.local.ids(key))
        with journal.tolerate("read the remote", tag=tag, tier="remote"):
            if remote := self._open_remote():
                records += self._remote_records(key, list(remote.ids(key)))
        latest = {record.id: record for record in sorted(records, key=lambda record: record.created)}
        return calls.added_up(each for record in latest.values() for each in calls.of_record(record))

    def recorded_signatures(self, own: calls.OwnRecord) -> set[str]:
        """Return the signatures that need not be written again soon. This reads one local record at most."""
        with suppress(OSError, Refused):
            return own.stored_signatures()
        return set()

    def add_calls(self, own: calls.OwnRecord, more: list[calls.Calls], uploads: bool) -> Variant:
        """Add calls to a record, start its upload if `uploads`, and return it. See Note [Recorded calls]."""
        journal, record = self._current_journal(), None
        if self._writable:
            with suppress(OSError, Refused):  # no warning: a store that is read-only serves hits all the same
                record = own.add_in_store(more)
        record = record or own.add_in_memory(more)
        if uploads and Policy.of(self.settings).may_upload_calls:
            with journal.tolerate("upload its calls", tag=record.tag, tier="remote"):
                if remote := self._open_remote():
                    remote.upload_calls(record, calls.MAX_RECORDS)
        return record

    @property
    def has_open_remote(self) -> bool:
        return self._pid == os.getpid() and self._remote_tier is not None

    def forget_calls(self, tag: str) -> None:
        """Remove the records of an entry point's calls from both tiers."""
        key = calls.key_of(tag)
        with self._current_journal().tolerate("remove its calls", tag=tag):
            for record_id in self.local.ids(key):
                self.local.folder.delete(format.record_name(key, record_id))
            if remote := self._open_remote():
                remote.delete(key, remote.ids(key))

    def catalog(self, tag: str) -> list[Variant]:
        """Return the latest local `aot` and `jit` variants with this tag, under any key, newest first."""
        with self._current_journal().tolerate("read the store", tag=tag):
            return self.local.catalog(tag)
        return []

    def flush(self) -> None:
        """Wait for the uploads to finish, for a limited time."""
        if self._pid == os.getpid() and self._remote_tier:
            self._remote_tier.link.flush()

    def close(self) -> None:
        """Flush, and stop probing a remote that is down. This also happens at exit."""
        if self._pid == os.getpid() and self._remote_tier:
            self._remote_tier.link.close()


def _describe_folder(folder: str) -> str:
    """Name the folder, with a hint if it looks like `$SCRATCH/cache` with SCRATCH unset."""
    is_missing = not os.path.exists(os.path.join("/", folder.split("/")[1]))
    return f"{folder} (is a variable in MAGICACHE_DIR unset?)" if is_missing else folder


_stores: dict[Settings, Store] = {}


def open_store(settings: Settings) -> Store:
    """Return this process's store for `settings`. It touches no disk until it is used."""
    # No store cares for these.
    settings = settings.replace(aot=False, on_miss="compile", direct_load=True, cpu="", record_calls=True)
    return _stores.get(settings) or _stores.setdefault(settings, Store(settings))
