"""Store each kernel by its content, so that a graph which is compiled builds only what nobody has built.

Note [Kernel records]
A kernel's record is under the hash of its source and of all else that went into its machine code. Its kind is `graph`,
as an earlier release that shares the store would remove a record of a new kind. It names the same blob as the graphs
that use the kernel, so it takes no room of its own, and is exported and removed with them.

A Triton kernel's record has the files that Triton made of each candidate. Once the kernel is tuned, a record with only
the winner replaces it. Triton's own hash names the folder of those files, so Triton uses none that do not fit.
"""

from __future__ import annotations

import pickle
import re
import time
from typing import Any

import torch

from magicache.artifacts.records import kernel_role
from magicache.fingerprint.values import digest
from magicache.keys import cpu, machine
from magicache.keys.factors import ARTIFACT_VERSION
from magicache.store import Store, Variant, blob_id, by_id

BINARY, FILES, CHOICE = kernel_role("binary"), "triton files", "choice"
_GPU = re.compile(r"DeviceProperties\(type='cuda', index=(\d+),")


def toolchain(command: list[str]) -> str:
    """Hash all that a C++ kernel's binary depends on, except its source.

    `command` has the compiler's version and its flags.
    """
    libraries = machine.host(["C libraries"])
    is_native = any("native" in word for word in command)
    host = [libraries, cpu.native() if is_native else ""]
    return digest(ARTIFACT_VERSION, command, host, machine.python_build(), machine.torch_build())


def gpu_of(triton_source: str) -> int | None:
    """Return the index of the CUDA device that a Triton kernel's source names, if it names one."""
    return int(found[1]) if (found := _GPU.search(triton_source)) else None


def triton_key(source: str) -> str | None:
    """Return the key of a Triton kernel, or None if it is not for CUDA.

    The source itself spells out the GPU's traits and Triton's version.
    """
    if (gpu := gpu_of(source)) is None:
        return None
    software = (machine.torch_build(), machine.triton_tools())
    return digest(ARTIFACT_VERSION, _GPU.sub("", source), torch.cuda.get_device_name(gpu), software)


def publish(store: Store, graph: Variant, key: str, contents: dict[str, bytes]) -> None:
    """Store the record of one kernel, with the tag and the frame of the graph that uses it."""
    roles, blobs = by_id(contents)
    store.publish(Variant(key, key, "graph", graph.tag, graph.frame, time.time(), {}, roles), blobs)


def publish_triton(store: Store, graph: Variant, source: str, tuner: Any, is_tuned: bool, *caches: str) -> None:
    """Store the files that Triton made for a kernel, and the autotuner's choice if it `is_tuned`."""
    from magicache.artifacts.triton_tuners import cached_files

    if (key := triton_key(source)) and (files := cached_files(tuner, *caches)):
        cubins = {name: files.pop(name) for name in list(files) if name.endswith(".cubin")}
        contents = {kernel_role(blob_id(cubin)): cubin for cubin in cubins.values()}
        contents[FILES] = pickle.dumps((files, {name: blob_id(cubin) for name, cubin in cubins.items()}))
        if is_tuned:
            contents[CHOICE] = pickle.dumps(tuner.launchers[0].config)
        publish(store, graph, key, contents)


def triton_files(contents: dict[str, bytes]) -> dict[str, bytes]:
    """Return the files in a Triton kernel's record, by their path in Triton's cache."""
    files, cubins = pickle.loads(contents[FILES])
    return files | {name: contents[kernel_role(cubin)] for name, cubin in cubins.items()}
