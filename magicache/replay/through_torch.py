"""Load a graph as torch's bundled AOTAutograd entry: for tensor subclasses, accelerators and the like."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch._inductor.output_code import OutputCode

from magicache.keys.values import digest

Kernel = Callable[..., Any]
Build = Callable[[], Callable[[], Kernel]]  # starts a build, and gives a function that waits for it


@dataclasses.dataclass
class FxOutput(OutputCode):  # type: ignore[misc]
    """An aot_eager graph, in the shape that a bundled entry wants. Our pickler stores the module as it is."""

    module: torch.fx.GraphModule

    def __post_init__(self) -> None:
        self._boxed_call = True

    def __call__(self, inputs: list[Any]) -> Any:
        return self.module.forward(inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FxOutput":
        return self

    def prepare_for_serialization(self) -> None:
        """The module holds nothing of this process."""

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        """The module is ready to run."""


def source_digest(argtypes: Any, code: str, kernel_code: str | None = None) -> str:
    return digest(list(argtypes), code, kernel_code)


@contextlib.contextmanager
def intercept_builds(handle: Callable[[str, Build], Callable[[], Kernel]]) -> Iterator[None]:
    """Send each C++ kernel that a wrapper asks for to `handle`, by the digest of its source."""
    original = CppPythonBindingsCodeCache.load_pybinding_async.__func__

    def load(cls: type, argtypes: Any, main_code: str, *args: Any, **kwargs: Any) -> Callable[[], Kernel]:
        source = source_digest(argtypes, main_code, kwargs.get("kernel_code"))
        return handle(source, lambda: original(cls, argtypes, main_code, *args, **kwargs))

    with compile_lock, mock.patch.object(CppPythonBindingsCodeCache, "load_pybinding_async", classmethod(load)):
        yield


def load(entry: Any, cudagraphs: bool, tag: str, kernels: dict[str, Kernel]) -> Callable[..., Any]:
    def stored(source: str, build: Build) -> Callable[[], Kernel]:
        return (lambda: kernels[source]) if source in kernels else build()

    with (
        intercept_builds(stored),
        torch._inductor.config.patch({"triton.cudagraphs": cudagraphs}),
        torch.compiler.config.patch(cache_key_tag=tag),
    ):
        return deserialize_bundled_cache_entry(entry)
