"""Add a kind of artifact to `torch.compiler.save_cache_artifacts` and `load_cache_artifacts`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager


@functools.cache
def add_kind(name: str, save: Callable[[], bytes], load: Callable[[bytes], None]) -> None:
    """Register a kind of artifact. `save` returns its content, or no bytes if there is none; `load` takes that."""
    members = {"type": staticmethod(lambda: name), "populate_cache": lambda self: load(self.content)}
    CacheArtifactFactory.register(type("Artifact", (CacheArtifact,), members))
    serialize = CacheArtifactManager.serialize

    def with_ours() -> Any:
        if content := save():
            CacheArtifactManager.record_artifact(name, name, content)
        return serialize()

    CacheArtifactManager.serialize = staticmethod(with_ours)
