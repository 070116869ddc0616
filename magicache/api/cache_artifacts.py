"""What `torch.compiler.save_cache_artifacts` holds after `install`: a bundle of the frames that this process called."""

from __future__ import annotations

import io

from magicache.config import Settings
from magicache.errors import MagicacheError, warn_once
from magicache.keys.factors import Key
from magicache.policy import Policy
from magicache.runtime.call import searched_keys
from magicache.runtime.limit import key_beside
from magicache.store import Variant, open_store
from magicache.store.bundle import import_bundle, write_bundle


def save() -> bytes:
    settings, file = Settings.from_environment(), io.BytesIO()
    local = open_store(settings).local

    def under(digests: set[str]) -> list[Variant]:
        return [variant for key in digests for name in local.ids(key) if (variant := local.record(key, name, False))]

    keys = [*map(Key, searched_keys.values())]
    frames = under({each.digest for key in keys for each in (key, key_beside(key))})
    if frames:
        write_bundle(settings, frames + under({key for frame in frames for key in frame.details.graphs}), file)
    return file.getvalue()


def load(bundle: bytes) -> None:
    settings = Settings.from_environment()
    try:
        if not Policy.of(settings).may_write:
            raise MagicacheError("the store is read-only")
        import_bundle(settings, io.BytesIO(bundle))
    except (MagicacheError, OSError) as error:
        warn_once(f"load_cache_artifacts added nothing to the store: {error}")
