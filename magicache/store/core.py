"""The store as the rest of magicache sees it: two tiers, and no fault that reaches the caller."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from magicache.config import Settings
from magicache.errors import Damaged
from magicache.store import format
from magicache.store.journal import Journal
from magicache.store.lifetime import at_exit
from magicache.store.local import Local
from magicache.store.records import Event, Variant


class Store:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.local = Local(settings)
        self._writable = settings.mode != "readonly"
        self._journal = Journal(self.local, writable=self._writable)
        at_exit(self._journal.flush)

    def variants(self, key: str) -> Iterator[Variant]:
        found = []
        with self._journal.tolerate("read the store", key=key):
            for variant_id in self.local.ids(key):
                with self._journal.tolerate("read a variant", key=key):
                    try:
                        if variant := self.local.record(key, variant_id):
                            found.append(variant)
                    except Damaged as error:
                        if self._writable and not isinstance(error, format.Untrusted):
                            with suppress(OSError):
                                self.local.folder.delete(format.record_name(key, variant_id))
                        raise
        yield from sorted(found, key=lambda variant: (variant.created, variant.id))

    def read(self, variant: Variant, role: str) -> bytes:
        try:
            return self.local.blob(variant.blobs[role])
        except (OSError, KeyError) as error:
            raise Damaged(f"{role} cannot be read: {error}") from None

    def publish(self, variant: Variant, blobs: Mapping[str, bytes]) -> bool:
        if self._writable:
            with self._journal.tolerate("store it", tag=variant.tag, key=variant.key):
                self.local.write(
                    variant, {d: blobs[d] if d in blobs else self.local.blob(d) for d in variant.blobs.values()}
                )
                return True
        return False

    def discard(self, variant: Variant) -> None:
        if self._writable:
            with suppress(OSError):
                self.local.folder.delete(format.record_name(variant.key, variant.id))

    def used(self, variant: Variant) -> str:
        if self._writable:
            self.local.folder.touch(format.record_name(variant.key, variant.id))
        return "local"

    @contextmanager
    def lock(self, key: str, tag: str) -> Iterator[None]:
        with ExitStack() as held:
            if self._writable:
                from magicache.store import locks

                with self._journal.tolerate("take the lock", tag=tag, key=key):
                    self.local.check_trust()
                    held.callback(locks.acquire(self.local.folder, key, tag, self.settings.lock_timeout))
            yield

    def note(self, event: Event) -> None:
        self._journal.note(event)

    def catalog(self, tag: str) -> list[Variant]:
        with self._journal.tolerate("read the store", tag=tag):
            return self.local.catalog(tag)
        return []


_stores: dict[Settings, Store] = {}


def open_store(settings: Settings) -> Store:
    """This process's store for `settings`. Touches no disk until it is used."""
    settings = replace(settings, aot=False, on_miss="compile")  # these make no difference to a store
    return _stores.get(settings) or _stores.setdefault(settings, Store(settings))
