"""Store what Triton's autotuner chose for a graph, once the graph has run."""

import atexit
import json
import re
import time
from collections.abc import Callable
from typing import Any

from magicache.lookup import faults_caught
from magicache.replay.tuning import SUFFIX, torch_folder, tuning_key
from magicache.store import Store, Variant, digest


def kernel_folders(entry: Any) -> list[str]:
    """Where torch keeps the Triton kernels of a bundled entry, relative to its cache folder."""
    sources = [getattr(part.result, "source_code", "") for part in (entry.compiled_fw, entry.compiled_bw) if part]
    return sorted({folder for source in sources for folder in re.findall(r"# kernel path: .*/(\w+)/\w+\.py", source)})


def saving_tuning(run: Callable[..., Any], store: Store, graph: Variant, folders: list[str]) -> Callable[..., Any]:
    """Save at the second call, when the first has been through its backward, or else at exit."""
    calls = 0

    def save() -> None:
        atexit.unregister(save)
        with faults_caught(store, None, graph.tag):
            paths = (path for folder in folders for path in sorted((torch_folder() / folder).glob(f"*{SUFFIX}")))
            if chosen := {f"{path.parent.name}/{path.name}": path.read_text() for path in paths}:
                content, key = json.dumps(chosen).encode(), tuning_key(graph.blobs["graph"])
                variant = Variant(
                    key, key, "graph", graph.tag, graph.frame, time.time(), blobs={"tuning": digest(content)}
                )
                store.publish(variant, {digest(content): content})

    def counting(*inputs: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls == 2:
            save()
        return run(*inputs)

    atexit.register(save)
    return counting
