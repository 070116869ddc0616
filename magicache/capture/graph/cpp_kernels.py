"""Take the binaries of the C++ kernels that Inductor builds."""

import ast
import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from magicache.errors import Unportable
from magicache.fingerprint.values import digest
from magicache.torch_compat.compiler.inductor import CPP_ENTRY_POINT, cpp_source


class CppKernel:
    """One C++ kernel of a wrapper. While it is being built, this object can stand in for its function."""

    def __init__(self, wait: Callable[[], Any], binary: bytes | None = None) -> None:
        """`wait` returns the kernel's function once it is built. A kernel from the store comes with its `binary`."""
        self._wait, self._binary = wait, binary
        self.entry_point = CPP_ENTRY_POINT

    def __call__(self, *args: object) -> Any:
        return self.function()(*args)

    def function(self) -> Any:
        """Wait for the build, and return the kernel's function. Raise Inductor's error if the build failed."""
        function = self._wait()
        self.entry_point = function.__name__
        if self._binary is None:
            with contextlib.suppress(OSError):  # this is no reason to fail the compile; storing the graph reports it
                self._binary = Path(inspect.getfile(function.__self__)).read_bytes()
        return function

    def binary(self) -> bytes:
        """Return the binary of a kernel that has been waited for."""
        if self._binary is None:
            raise Unportable("a kernel binary could not be read from torch's cache folder")
        return self._binary


Built = dict[str, CppKernel]  # by the digest of the source


def defined_by(builder: str, call: ast.Call) -> str | None:
    """Return the digest of the kernel that this call in a wrapper builds, or None if it is no C++ kernel."""
    is_cpp = builder == "async_compile.cpp_pybinding" and not call.keywords
    return digest(cpp_source(*map(ast.literal_eval, call.args))) if is_cpp else None
