"""Load Inductor's C++ kernels, which are Python extension modules, from their stored bytes."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
from collections.abc import Callable
from typing import Any

from magicache.artifacts.records import kernel_role
from magicache.replay.graph import launchers
from magicache.store import Store, Variant

Kernel = Callable[..., Any]

_loaded: dict[str, Kernel] = {}


def load_cpp_kernel(store: Store, variant: Variant, source: str, entry: str) -> Kernel:
    role = kernel_role(source)
    return load_binary(variant.blobs[role], lambda: store.read(variant, role), entry)


def load_binary(sha: str, read: Callable[[], bytes], entry: str) -> Kernel:
    """Return the function `entry` of a kernel's binary, which is read only if it is not loaded yet."""
    if sha not in _loaded:
        launchers.prepare_cpp_kernels()
        binary, name = read(), f"magicache_{sha}.{entry}"
        module = launchers.load_from_bytes(binary, lambda path: _import_file(name, _spelling_out(sha, path)))
        _loaded.setdefault(sha, getattr(module, entry))
    return _loaded[sha]


def _spelling_out(sha: str, path: str) -> str:
    """Return `path`, spelt so that no other binary is ever loaded under the same spelling.

    Given a path that it has seen, dlopen returns the library it loaded then, and /proc/self/fd/N is reused.
    So the bits of the binary's hash go into the path as `./` and `/`, which do not change where it leads.
    """
    bits = "".join("./" if bit == "1" else "/" for bit in f"{int(sha[:32], 16):0128b}")
    return f"{os.path.dirname(path)}/{bits}{os.path.basename(path)}"


def _import_file(name: str, path: str) -> Any:
    loader = importlib.machinery.ExtensionFileLoader(name, path)
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=path))
    loader.exec_module(module)
    return module
