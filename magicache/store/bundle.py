"""Write and read bundles, which carry variants and their blobs to another store in one file:

    magicache-bundle/1
    NAME SIZE               for each object: this line, then its bytes as they are stored
    end CHECKSUM            xxh3-128 of all that comes before

Records come first, so that a reader knows which blobs belong.
"""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import BinaryIO

import xxhash

from magicache.config import Settings
from magicache.errors import Damaged, MagicacheError
from magicache.store import eviction, format
from magicache.store.entries import ShowProgress, without_progress
from magicache.store.folder import Folder
from magicache.store.local import Local
from magicache.store.records import Variant

_MAGIC = b"magicache-bundle/1\n"
_OBJECT_HEADER = re.compile(rf"({format.OBJECT_NAME}) (\d{{1,12}})\n".encode())
_READ_BYTES = 1 << 24
_MAX_EXPANSION = 1000  # times its size; kernels expand about fivefold
_FREE_EXPANSION_BYTES = 256 << 20


def write_bundle(
    settings: Settings, variants: Iterable[Variant], file: BinaryIO, progress: ShowProgress = without_progress
) -> None:
    """Write `variants` of the local store to `file`. Raises Damaged if one is no longer whole."""
    local = Local(settings)
    local.check_trust()
    checksum = xxhash.xxh3_128()

    def write(data: bytes) -> None:
        checksum.update(data)
        file.write(data)

    def copy(name: str) -> bytes:
        stored = local.stored(name)
        if stored is None:
            raise Damaged(f"{name} is missing")
        write(b"%s %d\n" % (name.encode(), len(stored)))
        write(stored)
        return stored

    write(_MAGIC)
    blobs: set[str] = set()
    for name in sorted({format.record_name(variant.key, variant.id) for variant in variants}):
        blobs.update(format.decode_record(name, copy(name), settings.signing_keys).blobs.values())
    for sha256 in progress(sorted(blobs), "Exporting"):
        format.check_blob(sha256, copy(format.blob_name(sha256)), settings.signing_keys)
    file.write(b"end %s\n" % checksum.hexdigest().encode())


def is_bundle(file: BinaryIO) -> bool:
    return file.read(len(_MAGIC)) == _MAGIC


def import_bundle(settings: Settings, file: BinaryIO, progress: ShowProgress = without_progress) -> list[Variant]:
    """Add all of a bundle to the local store, or none of it. Raises Damaged for a bad bundle."""
    local = Local(settings)
    local.check_trust()
    variants: dict[str, Variant] = {}
    needed: set[str] = set()
    staged: dict[str, str] = {}
    size = expanded = 0
    with ExitStack() as files:
        for name, length, read in _read_objects(file):
            is_record = name.startswith("variants/")
            if name in staged:
                raise Damaged(f"the bundle holds {name} twice")
            if not is_record and name not in needed:
                raise Damaged(f"the bundle holds {name}, which none of its variants needs")
            size += length
            if size > settings.max_size:
                raise MagicacheError(f"the bundle is larger than MAGICACHE_MAX_SIZE ({settings.max_size} bytes)")
            stored = read()
            if is_record:
                variants[name] = format.decode_record(name, stored, settings.signing_keys)
                needed.update(map(format.blob_name, variants[name].blobs.values()))
            else:
                expanded += format.content_size(name, stored, settings.signing_keys)
            if expanded > min(settings.max_size, _FREE_EXPANSION_BYTES + _MAX_EXPANSION * size):
                limits = f"({settings.max_size} bytes), or {_MAX_EXPANSION} times its size and 256 MiB"
                raise MagicacheError(f"the bundle expands to more than MAGICACHE_MAX_SIZE {limits}")
            staged[name] = files.enter_context(local.folder.staged(stored))
        if missing := needed - staged.keys():
            raise Damaged(f"the bundle lacks {min(missing)}")
        for name in progress(needed, "Verifying"):
            with open(staged[name], "rb") as blob:
                format.check_blob(name.rpartition("/")[2], blob.read(), settings.signing_keys)
        _commit(local.folder, staged)
    for variant in variants.values():
        local.register(variant)
    with suppress(OSError):
        eviction.note_write(local.folder, size, settings.max_size)
    return list(variants.values())


def _read_objects(file: BinaryIO) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    """Yield each object's name and size, and a function that reads it, so that the caller can refuse it unread."""
    if not is_bundle(file):
        raise Damaged("this is not a magicache bundle of version 1")
    checksum = xxhash.xxh3_128(_MAGIC)

    def read(size: int) -> bytes:
        buffer = io.BytesIO()
        while left := size - buffer.tell():  # in steps, so that a false size claims no memory
            part = file.read(min(left, _READ_BYTES))
            if not part:
                raise Damaged("the bundle is cut short")
            checksum.update(part)
            buffer.write(part)
        return buffer.getvalue()

    while header := _OBJECT_HEADER.fullmatch(line := file.readline(128)):
        name, size = header[1].decode(), int(header[2])
        if size > format.size_limit(name):
            raise Damaged(f"{name} is over the size limit")
        checksum.update(line)
        yield name, size, partial(read, size)
    if line != b"end %s\n" % checksum.hexdigest().encode() or file.read(1):
        raise Damaged("the bundle is cut short or fails its checksum")


def _commit(folder: Folder, staged: dict[str, str]) -> None:
    """Move the objects into place, blobs first. If one fails, take the others back."""
    added: list[str] = []
    replaced: dict[str, bytes] = {}
    try:
        for name in sorted(staged):
            if not os.path.lexists(folder.path(name)):
                added.append(name)
            elif name.startswith("variants/"):
                with suppress(Damaged):
                    replaced[name] = folder.get(name) or b""
            os.utime(staged[name])  # a sweep spares young blobs until their record has come
            folder.commit(staged[name], name)
    except BaseException:
        for name in reversed(added):
            with suppress(OSError):
                folder.delete(name)
        for name, stored in replaced.items():
            with suppress(OSError):
                folder.put(name, stored)
        raise
