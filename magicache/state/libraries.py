"""Tell which installed packages some code belongs to, and their versions. They only serve to explain and to select."""

from __future__ import annotations

import functools
import importlib.metadata
import sys
from collections.abc import Iterable

from magicache.state.owners import Owner, owner_of_module


def versions_of(names: Iterable[str]) -> dict[str, str]:
    """Return the version of each installed package that one of these modules, or names in a module, is in."""
    packages = sorted({name.partition(".")[0] for name in names} & sys.modules.keys())
    versions = {name: _version(name) for name in packages if owner_of_module(name) in (Owner.PACKAGE, Owner.USER)}
    return {name: version for name, version in versions.items() if version}


def upgrades(before: dict[str, str]) -> str:
    """Say which of these packages have another version now, as in `transformers 5.26.0 → 5.27.1`."""
    now = versions_of(before)
    return ", ".join(f"{name} {before[name]} → {now[name]}" for name in now if now[name] != before[name])


@functools.cache
def _version(package: str) -> str:
    if isinstance(version := getattr(sys.modules[package], "__dict__", {}).get("__version__"), str):
        return version.strip().partition("\n")[0]
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""
