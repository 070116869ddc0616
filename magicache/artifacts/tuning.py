"""Store which configuration each Triton kernel has settled on.

Note [Tuning records]
A kernel with several configurations picks one when it first runs, which is after its graph was stored:

    loss = model(x)    # stores the graph, runs it, and stores what the forward's kernels chose
    loss.backward()    # stores what the backward's kernels chose

So the choices are records of their own, under a key that follows from the graph. A kernel that no
process has run yet is tuned by the first one that does, and that process stores the choice. It also goes into
the kernel's own record, for other graphs: see Note [Kernel records].

A backward runs in a thread whose current GPU is the one that its tensors are on, whatever the program's is. So the
functions here are given the `gpu` that was current when the graph was compiled or loaded, and never ask for it.
"""

from __future__ import annotations

import pickle
import time
from typing import Any

from magicache.artifacts import kernel_records, pickling
from magicache.artifacts.faults import faults_caught
from magicache.artifacts.records import Choice, Launch, kernel_role
from magicache.errors import Unportable
from magicache.fingerprint.values import digest
from magicache.store import Store, Variant, blob_id, by_id

Tuners = dict[str, Any]  # Inductor's autotuners, by the source of their kernels


def tuning_key(graph: Variant) -> str:
    return digest("tuning", graph.blobs["graph"])


def first_choice(tuner: Any, cubins: dict[str, bytes], gpu: int | None, *caches: str) -> tuple[Choice, str]:
    """Return an autotuner's first candidate, and the reason if only Triton can launch it.

    The candidate's cubin is added to `cubins`.
    """
    from magicache.artifacts.triton_tuners import launch_of

    config = pickle.dumps(tuner.launchers[0].config)
    try:
        cubin, how = launch_of(tuner, *caches)
    except Unportable as error:
        return Choice(config, None), str(error)
    if how["device"] == gpu:
        how["device"] = None
    cubins[kernel_role(blob_id(cubin))] = cubin
    return Choice(config, Launch(blob_id(cubin), **how)), ""


def save_choices(tuners: Tuners, store: Store, graph: Variant, gpu: int | None, *caches: str) -> None:
    """Store what the autotuners have chosen, and remove those from `tuners`.

    One whose kernel is in a branch that was not taken has not chosen yet, and stays.
    """
    done = {source: tuner for source, tuner in list(tuners.items()) if len(tuner.launchers) == 1}
    if not done:
        return
    for source in done:
        tuners.pop(source, None)
    with faults_caught(store, None, graph.tag):
        contents: dict[str, bytes] = {}
        choices = {digest(source): first_choice(tuner, contents, gpu, *caches)[0] for source, tuner in done.items()}
        contents["choices"] = pickling.dumps(choices)
        roles, blobs = by_id(contents)
        roles["graph"] = graph.blobs["graph"]  # so that it is exported and removed with its graph
        name = digest(sorted(choices))
        store.publish(Variant(tuning_key(graph), name, "graph", graph.tag, graph.frame, time.time(), {}, roles), blobs)
        for source, tuner in done.items():
            kernel_records.publish_triton(store, graph, source, tuner, True, *caches)
