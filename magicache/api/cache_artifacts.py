"""After `install`, make `torch.compiler.save_cache_artifacts` hold a bundle of the frames that this process called."""

from __future__ import annotations

import io

from magicache.config import Settings
from magicache.errors import MagicacheError, warn_once
from magicache.keys.factors import Key
from magicache.policy import Policy
from magicache.runtime.call import searched_keys
from magicache.runtime.limit import key_beside
from magicache.store import open_store
from magicache.store.bundle import import_bundle, write_bundle
from magicache.store.inventory import indexed_inventory


def save() -> bytes:
    """Return a bundle of the variants of each key that this process has searched for, or no bytes if there are none."""
    settings, file = Settings.from_environment(), io.BytesIO()
    keys = {each.digest for key in map(Key, searched_keys.values()) for each in (key, key_beside(key))}
    inventory = indexed_inventory(open_store(settings).local, quick=True)
    if chosen := inventory.with_graphs([entry for entry in inventory.entries if entry.key in keys]):
        write_bundle(settings, [entry.variant for entry in chosen], file)
    return file.getvalue()


def load(bundle: bytes) -> None:
    """Add the variants in a bundle to the store. If that fails, warn and go on."""
    settings = Settings.from_environment()
    try:
        if not Policy.of(settings).may_write:
            raise MagicacheError("the store is read-only")
        import_bundle(settings, io.BytesIO(bundle))
    except (MagicacheError, OSError) as error:
        warn_once(f"load_cache_artifacts added nothing to the store: {error}")
