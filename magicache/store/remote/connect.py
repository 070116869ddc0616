"""Choose the backend for a remote's URL."""

from __future__ import annotations

from magicache.config import Settings
from magicache.store.remote.backend import RemoteBackend


def connect(settings: Settings) -> RemoteBackend:
    """Make the client for MAGICACHE_REMOTE, without sending anything yet."""
    scheme = settings.remote.partition(":")[0]
    if scheme in ("redis", "rediss"):
        from magicache.store.remote.redis import RedisBackend

        return RedisBackend(settings)
    if scheme == "file":
        from magicache.store.remote.shared_folder import FolderBackend

        return FolderBackend(settings)
    from magicache.store.remote.objects import ObjectBackend

    return ObjectBackend(settings)
