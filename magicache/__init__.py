"""A compile-artifact cache for PyTorch. Importing it imports no torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from magicache.errors import CacheMissError, ConfigError, MagicacheError, NeedsWeightsError

if TYPE_CHECKING:
    from magicache.api.decorator import compile, magi_compile
    from magicache.api.installer import install
    from magicache.api.warming_up import warm_up
    from magicache.runtime.weightless import without_weights
    from magicache.store.counters import stats
    from magicache.store.prometheus import metrics

__version__ = "0.3.0"
__all__ = ["CacheMissError", "ConfigError", "MagicacheError", "NeedsWeightsError"]
__all__ += ["compile", "install", "magi_compile", "metrics", "stats", "warm_up", "without_weights"]

_HOMES = {"compile": "api.decorator", "magi_compile": "api.decorator", "install": "api.installer"}
_HOMES |= {"stats": "store.counters", "metrics": "store.prometheus", "without_weights": "runtime.weightless"}
_HOMES |= {"warm_up": "api.warming_up"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'magicache' has no attribute {name!r}")
    if not _HOMES[name].startswith("store."):
        # Under `magicache run`, importing torch calls `install`, which must not find our modules half imported.
        importlib.import_module("torch")
    from magicache.cpython.undo import collector_paused

    with collector_paused():
        globals()[name] = getattr(importlib.import_module(f"magicache.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
