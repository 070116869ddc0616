"""Load Inductor's C++ kernels, which are Python extension modules, from their stored bytes."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from magicache.artifacts.records import kernel_role
from magicache.store import Store, Variant
from magicache.torch_compat import launchers

Kernel = Callable[..., Any]

_loaded: dict[str, Kernel] = {}
_loading = threading.Lock()


def load_cpp_kernel(store: Store, variant: Variant, source: str, entry: str) -> Kernel:
    """The function `entry` of a kernel's binary, which is read only if it is not loaded yet."""
    sha = variant.blobs[kernel_role(source)]
    with _loading:
        if sha not in _loaded:
            launchers.prepare_cpp_kernels()
            binary = store.read(variant, kernel_role(source))
            _loaded[sha] = getattr(_import_bytes(f"magicache_{sha}.{entry}", binary), entry)
        return _loaded[sha]


def _import_bytes(name: str, binary: bytes) -> Any:
    """Import the very bytes that were verified, from a file that nobody else can change."""
    try:
        with open(os.memfd_create("kernel"), "wb") as file:
            file.write(binary)
            file.flush()
            return _import_file(name, _unused_path(file.fileno()))
    except (AttributeError, OSError, ImportError):  # no memfd, no /proc, or a policy against running from them
        with tempfile.TemporaryDirectory(prefix="magicache-") as folder:
            path = os.path.join(folder, f"{name}.so")
            with open(path, "wb") as file:
                file.write(binary)
            return _import_file(name, path)


def _unused_path(descriptor: int) -> str:
    """dlopen takes a path it has seen for the library it had then, and descriptors are reused.

    So each path spells a count, in binary, with separators that do not change where it leads.
    """
    count = "".join("./" if bit == "1" else "/" for bit in f"{len(_loaded):b}")
    return f"/proc/self/fd/{count}{descriptor}"


def _import_file(name: str, path: str) -> Any:
    loader = importlib.machinery.ExtensionFileLoader(name, path)
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=path))
    loader.exec_module(module)
    return module
