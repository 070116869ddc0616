"""Keep records and blobs on disk and in a remote. Nothing in this package imports torch."""

from __future__ import annotations

from magicache.store.core import Store, open_store
from magicache.store.format import blob_id, by_id
from magicache.store.records import Event, Variant

__all__ = ["Event", "Store", "Variant", "blob_id", "by_id", "open_store"]
