"""Triton kernels choose their launch configuration when they first run, which is after their graph is stored.

torch keeps each choice as a small file next to the kernel's source. Those files are a record of their own,
under a key that follows from the graph, and go back in place before the graph loads.
"""

import json
import re
from pathlib import Path

from magicache.keys.values import digest
from magicache.store import Store

SUFFIX = ".best_config"
_NAME = re.compile(rf"\w+/\w+{re.escape(SUFFIX)}")


def tuning_key(graph_blob: str) -> str:
    return digest("tuning", graph_blob)


def torch_folder() -> Path:
    from torch._inductor.runtime.runtime_utils import cache_dir

    return Path(cache_dir())


def restore_tuning(store: Store, graph_blob: str) -> None:
    for variant in store.variants(tuning_key(graph_blob)):
        for name, text in json.loads(store.read(variant, "tuning")).items():
            path = torch_folder() / name
            if _NAME.fullmatch(name) and not path.exists():
                from torch._inductor.codecache import write_atomic

                write_atomic(str(path), text, make_dirs=True)
        store.used(variant)
        return
