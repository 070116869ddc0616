"""Everything in a local store, for the command line. Writes nothing."""

from dataclasses import dataclass

from magicache.errors import Damaged
from magicache.store.local import Local
from magicache.store.records import Variant


@dataclass(frozen=True)
class Entry:
    variant: Variant
    record_bytes: int
    last_used: float


@dataclass(frozen=True)
class Inventory:
    entries: list[Entry]
    blob_bytes: dict[str, int]  # SHA-256 -> size on disk
    unreadable: list[str]  # why each record that is left out was

    def size(self, entries: list[Entry]) -> int:
        """The bytes that `entries` need, with each blob counted once."""
        blobs = {sha256 for entry in entries for sha256 in entry.variant.blobs.values()}
        return sum(entry.record_bytes for entry in entries) + sum(self.blob_bytes.get(blob, 0) for blob in blobs)


def take_inventory(local: Local) -> Inventory:
    local.check_trust()
    entries, unreadable = [], []
    for name, status in local.folder.records():
        _, key, variant_id = name.split("/")
        try:
            if variant := local.record(key, variant_id):
                entries.append(Entry(variant, status.st_size, status.st_mtime))
        except (Damaged, OSError) as error:
            unreadable.append(str(error))
    blob_bytes = {name.rpartition("/")[2]: status.st_size for name, status in local.folder.blobs()}
    return Inventory(entries, blob_bytes, unreadable)
