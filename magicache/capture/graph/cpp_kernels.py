"""Take the binaries of the C++ kernels that Inductor builds."""

import ast
import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from magicache.fingerprint.values import digest
from magicache.torch_compat.compiler.inductor import StartBuild, cpp_source, intercepting_builds

Built = dict[str, tuple[str, bytes]]  # digest of the source -> entry point, binary


def keeping(built: Built, find: Callable[[str], tuple[Any, bytes] | None]) -> contextlib.AbstractContextManager[None]:
    """Add each kernel that the block asks for to `built`. It is built unless `find` gives it and its binary."""

    def keep(source: object, build: StartBuild) -> Callable[[], Any]:
        if found := find(digest(source)):
            built[digest(source)] = (found[0].__name__, found[1])
            return lambda: found[0]
        wait = build()

        def finish() -> Any:
            kernel = wait()
            # An unreadable binary is no reason to fail the compile; storing the graph then reports it.
            with contextlib.suppress(OSError):
                if (name := digest(source)) not in built:
                    built[name] = (kernel.__name__, Path(inspect.getfile(kernel.__self__)).read_bytes())
            return kernel

        return finish

    return intercepting_builds(keep)


def defined_by(builder: str, call: ast.Call) -> str | None:
    """Return the digest of the kernel that this call in a wrapper builds, or None if it is no C++ kernel."""
    is_cpp = builder == "async_compile.cpp_pybinding" and not call.keywords
    return digest(cpp_source(*map(ast.literal_eval, call.args))) if is_cpp else None
