"""Sweep a large store, in a process that a writer starts: `python -m magicache.store.sweeper ROOT SHARED MAX_SIZE`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from magicache.store import eviction
from magicache.store.folder import Folder
from magicache.store.index import Index


def main(root: str, shared: str, max_size: str) -> None:
    os.nice(10)
    # After an OSError the sweep is still due, and the next write starts another.
    with suppress(OSError), Index(root, eviction.INDEX_VIEW) as index:
        eviction.sweep(Folder(root, shared=shared == "1"), int(max_size), index=index)


if __name__ == "__main__":
    main(*sys.argv[1:])
