"""Load Inductor's C++ kernels, which are Python extension modules, from their stored bytes."""

import contextlib
import importlib.machinery
import importlib.util
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from magicache.artifacts import kernel_role
from magicache.keys.values import digest
from magicache.store import Store, Variant

Kernel = Callable[..., Any]
Build = Callable[[], Callable[[], Kernel]]  # starts a build, and gives a function that waits for it

_loaded: dict[str, Kernel] = {}
_loading = threading.Lock()


def load_cpp_kernel(store: Store, variant: Variant, source: str, entry: str) -> Kernel:
    """The function `entry` of a kernel's binary, which is read only if it is not loaded yet."""
    sha = variant.blobs[kernel_role(source)]
    with _loading:
        if sha not in _loaded:
            # A kernel reads the address of this function of torch's when it is imported.
            pointer = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr
            os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(pointer)
            binary = store.read(variant, kernel_role(source))
            _loaded[sha] = getattr(_import_bytes(f"magicache_{sha}.{entry}", binary), entry)
        return _loaded[sha]


def source_digest(argtypes: Any, code: str, kernel_code: str | None = None) -> str:
    return digest(list(argtypes), code, kernel_code)


@contextlib.contextmanager
def intercept_builds(handle: Callable[[str, Build], Callable[[], Kernel]]) -> Iterator[None]:
    """Send each C++ kernel that a wrapper asks Inductor for to `handle`, by the digest of its source."""
    from unittest import mock

    from torch._dynamo.convert_frame import compile_lock
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    original = CppPythonBindingsCodeCache.load_pybinding_async.__func__

    def load(cls: type, argtypes: Any, main_code: str, *args: Any, **kwargs: Any) -> Callable[[], Kernel]:
        source = source_digest(argtypes, main_code, kwargs.get("kernel_code"))
        return handle(source, lambda: original(cls, argtypes, main_code, *args, **kwargs))

    with compile_lock, mock.patch.object(CppPythonBindingsCodeCache, "load_pybinding_async", classmethod(load)):
        yield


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
