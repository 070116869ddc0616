"""A compile-artifact cache for PyTorch. Importing it imports no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from magicache.collector import collector_paused
from magicache.errors import CacheMissError, ConfigError, MagicacheError

if TYPE_CHECKING:
    from magicache.decorator import compile
    from magicache.decorator import compile as magi_compile
    from magicache.installer import install
    from magicache.report import stats

__all__ = ["CacheMissError", "ConfigError", "MagicacheError", "compile", "install", "magi_compile", "stats"]

_HOMES = {
    "compile": ("decorator", "compile"),
    "magi_compile": ("decorator", "compile"),
    "install": ("installer", "install"),
    "stats": ("report", "stats"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'magicache' has no attribute {name!r}")
    module, attribute = _HOMES[name]
    with collector_paused():
        globals()[name] = getattr(importlib.import_module(f"magicache.{module}"), attribute)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
