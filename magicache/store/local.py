"""Read and write variants and blobs in the local folder. Errors are raised here, and `Store` handles them."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from contextlib import suppress

import xxhash

from magicache.config import Settings
from magicache.errors import Damaged, MagicacheError
from magicache.store import format
from magicache.store.folder import Folder
from magicache.store.records import Variant
from magicache.store.trust import other_writers, store_root

_POINTERS_PER_TAG = 16
_COMPRESS_FROM = 1 << 20  # below this, a hit is better off without the decompressor
_HOW_TO_CLOSE = "use an empty folder, or `chmod -R go-w` it (in a pod, also set fsGroupChangePolicy: OnRootMismatch)"
_HOW_TO_TRUST = "set MAGICACHE_SIGNING_KEY, or MAGICACHE_TRUST=1 if you trust everyone who can write there"


class Refused(MagicacheError):
    """Other users can write the store, and nothing says that they are to be trusted."""


class Local:
    """The local tier of a store."""

    def __init__(self, settings: Settings) -> None:
        self._keys = settings.signing_keys
        self._max_size = settings.max_size
        self._shared = settings.trust or bool(settings.signing_keys)
        self.folder = Folder(settings.dir if self._shared else store_root(settings.dir), shared=self._shared)
        self.trust_settings = (self._keys, self._shared)  # all that decides which records this process may use
        self._is_subfolder = self.folder.root != settings.dir

    def check_trust(self) -> None:
        """Raise Refused if other users can write the store and no key or setting says to trust them."""
        if self._shared:
            return
        for path in (self.folder.root, self.folder.top, self.folder.path("variants")):
            try:
                who = other_writers(os.stat(path, follow_symlinks=not self._is_subfolder))  # a link is open to all
            except (FileNotFoundError, NotADirectoryError):
                return
            if who:
                raise Refused(f"{path} {who}, and a store holds code; {_HOW_TO_CLOSE}; or {_HOW_TO_TRUST}")

    def _check_record_owner(self, name: str, status: os.stat_result) -> None:
        # The folders could change hands after check_trust; the open file cannot.
        if not self._shared and (who := other_writers(status)):
            raise format.Untrusted(f"{name} {who}; {_HOW_TO_TRUST}")

    def ids(self, key: str) -> list[str]:
        self.check_trust()
        return self.folder.list(format.key_folder(key), 32)

    def stored(self, name: str) -> bytes | None:
        """Return a record's or a blob's bytes as they are on disk, or None if it is missing."""
        return self.folder.get(name, self._check_record_owner if name.startswith("variants/") else None)

    def record(self, key: str, variant_id: str, repair: bool = False) -> Variant | None:
        """Read and verify a record, or return None if it is missing.

        A damaged record raises Damaged, and with `repair` it is removed too.
        """
        name = format.record_name(key, variant_id)
        try:
            stored = self.stored(name)
            return None if stored is None else format.decode_record(name, stored, self._keys)
        except Damaged as error:
            if repair and format.is_damage(error):
                with suppress(OSError):
                    self.folder.delete(name)
            raise

    def stored_blob(self, sha256: str) -> bytes:
        name = format.blob_name(sha256)
        stored = self.stored(name)
        if stored is None:
            raise Damaged(f"{name} is missing")
        return stored

    def blob(self, sha256: str) -> bytes:
        """Return a blob's verified content. Raises Damaged if it is missing or damaged."""
        return format.decode_blob(sha256, self.stored_blob(sha256), self._keys)

    def check_blob(self, sha256: str) -> None:
        format.check_blob(sha256, self.stored_blob(sha256), self._keys)

    def has_blob(self, sha256: str) -> bool:
        return os.path.exists(self.folder.path(format.blob_name(sha256)))

    def remove(self, variant: Variant) -> None:
        """Remove the variant's record, unless another process has replaced it since it was read."""
        with suppress(Damaged):
            current = self.record(variant.key, variant.id, repair=True)
            if current and current.created == variant.created:
                self.folder.delete(format.record_name(variant.key, variant.id))

    def write(self, variant: Variant, blobs: Mapping[str, bytes], *, sync: bool = True) -> None:
        """Store `variant` with all of its blobs, then evict what no longer fits."""
        from magicache.store import eviction

        self.check_trust()
        name = format.record_name(variant.key, variant.id)
        record = format.encode_record(variant, self._keys)
        encode = functools.partial(format.encode_blob, keys=self._keys, compress_from=_COMPRESS_FROM)
        objects = {format.blob_name(sha256): encode(sha256, data) for sha256, data in blobs.items()}
        size = len(record) + sum(map(len, objects.values()))
        if size > self._max_size:
            raise MagicacheError(f"it takes {size} bytes, and MAGICACHE_MAX_SIZE is {self._max_size}")
        added = len(record)
        try:
            for blob, stored in objects.items():
                if self._has_same_bytes(blob, stored):
                    self.folder.touch(blob)  # tells a sweep that a record is about to need it
                else:
                    self.folder.put(blob, stored, sync=sync)
                    added += len(stored)
            self.folder.put(name, record, sync=sync)
            for blob, stored in objects.items():
                if not os.path.exists(self.folder.path(blob)):  # swept, or deleted with the whole store
                    self.folder.put(blob, stored, sync=sync)
            self.register(variant)
        finally:
            with suppress(OSError):
                eviction.note_write(self.folder, added, self._max_size)

    def write_record(self, record: Variant, most_under_key: int) -> None:
        """Store a small record that has no blobs. This never starts a sweep, so a hit may do it."""
        stored = format.encode_record(record, self._keys)
        self.folder.put(format.record_name(record.key, record.id), stored, sync=False)
        self.folder.keep_newest(format.key_folder(record.key), 32, most_under_key)

    def _has_same_bytes(self, name: str, stored: bytes) -> bool:
        try:
            return self.folder.get(name) == stored
        except (OSError, Damaged):
            return False

    def register(self, variant: Variant) -> None:
        """List a variant that was just written under its tag, and keep its key within the limit of variants."""
        with suppress(OSError):  # the variant is stored all the same
            self.folder.keep_newest(format.key_folder(variant.key), 32, format.MAX_VARIANTS_PER_KEY)
            if variant.is_frame:
                self.folder.put(f"{_tag_folder(variant.tag)}/{variant.key}{variant.id}", b"", sync=False)
                self.folder.keep_newest(_tag_folder(variant.tag), 64, _POINTERS_PER_TAG)

    def catalog(self, tag: str) -> list[Variant]:
        """Return the frames that the tag's pointers lead to, newest first."""
        self.check_trust()
        found = []
        for pointer in self.folder.list(_tag_folder(tag), 64):
            with suppress(Damaged):
                variant = self.record(pointer[:32], pointer[32:])
                if variant and variant.tag == tag and variant.is_frame:
                    found.append(variant)
        found.sort(key=lambda variant: (variant.created, variant.id), reverse=True)
        return found[:_POINTERS_PER_TAG]


def _tag_folder(tag: str) -> str:
    return "tags/" + xxhash.xxh3_128_hexdigest(tag.encode(errors="backslashreplace"))
