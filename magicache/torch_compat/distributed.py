"""The timeouts of a job's process groups, and the store by which its ranks met."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def timeouts() -> dict[Any, timedelta]:
    """Return the time after which each backend of this rank's groups gives up on a collective."""
    groups = list(dist.distributed_c10d._world.pg_names) if dist.is_available() and dist.is_initialized() else ()
    backends = (group._get_backend(device) for group in groups for device in group._device_types)
    return {each: limit for each in backends if (limit := getattr(getattr(each, "options", None), "_timeout", None))}


def set_timeout(backend_or_store: Any, limit: timedelta) -> None:
    (getattr(backend_or_store, "set_timeout", None) or backend_or_store._set_default_timeout)(limit)


def default_store() -> Any:
    """Return the store by which the ranks met. Each group's store is a view of it, with the same timeout."""
    return dist.distributed_c10d._get_default_store()


def host_of(store: Any) -> tuple[str, int] | None:
    """Return the address of the server behind a store, or None if it has none."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, dist.TCPStore) else None
