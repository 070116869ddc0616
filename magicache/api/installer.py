"""`install`: send every later torch.compile through the cache."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from magicache.api.arguments import checked_options
from magicache.api.decorator import magi_compile
from magicache.api.entries import TORCH_COMPILE, compiled_call
from magicache.config import STORED_BACKENDS, Options, Settings
from magicache.errors import warn_once
from magicache.torch_compat import private

_CACHED_KEYWORDS = ("backend", "mode", "options", "dynamic", "fullgraph")


def install() -> None:
    """Cache every later `torch.compile` and `Module.compile` call, those inside libraries too."""
    Settings.from_environment()  # a wrong setting is reported here, not from inside a library
    torch.compile = _compile


@functools.wraps(TORCH_COMPILE)
def _compile(model: Any = None, **keywords: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or private.compiles_for_itself(sys._getframe(1)):
        return TORCH_COMPILE(model, **keywords)
    if model is None:
        return functools.partial(_compile, **keywords)
    settings = Settings.from_environment()
    if settings.mode == "off" or keywords.get("disable"):
        return TORCH_COMPILE(model, **keywords)
    given = {name: value for name, value in keywords.items() if name != "disable" and value is not None}
    uncached = [name for name, value in given.items() if name not in _CACHED_KEYWORDS and value is not False]
    if uncached or given.get("backend", "inductor") not in STORED_BACKENDS:
        warn_once(f"torch.compile with this {(uncached or ['backend'])[0]} is not cached")
        return TORCH_COMPILE(model, **keywords)
    chosen = {name: given[name] for name in _CACHED_KEYWORDS if name in given}
    is_module_compile = isinstance(model, types.MethodType) and model.__name__ == private.MODULE_CALL
    if not is_module_compile and not isinstance(model, torch.nn.Module):
        # A callable object is wrapped, since torch.compile leaves it as it was.
        is_object = not isinstance(model, type | types.FunctionType | types.MethodType | functools.partial)
        return magi_compile(functools.partial(model) if is_object else model, **chosen)
    module = model.__self__ if is_module_compile else model._orig_mod if type(model) is CompiledModule else model
    options = checked_options(**chosen, model_tag=type(module).__qualname__)
    return compiled_call(model, module, options, settings) if is_module_compile else CompiledModule(module, options)


_compile._magicache_original = TORCH_COMPILE  # type: ignore[attr-defined]


class CompiledModule(torch.nn.Module):  # type: ignore[misc]
    """Acts as torch's OptimizedModule, which cannot be had without importing the compiler.

    The module is its child `_orig_mod`, so that checkpoints keep the keys they have under torch.compile.
    """

    forward: Callable[..., Any]

    def __init__(self, module: torch.nn.Module, options: Options) -> None:
        super().__init__()
        private.children(self)["_orig_mod"] = module
        del self.__dict__["training"]
        self.__dict__.update(
            forward=compiled_call(module, module, options, Settings.from_environment()), _options=options
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries find a compiled model with isinstance, in order to unwrap it."""
        return private.optimized_module_class() or CompiledModule

    def __getattr__(self, name: str) -> Any:
        module = private.children(self)["_orig_mod"]
        return module if name == "_orig_mod" else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_orig_mod":
            CompiledModule.__init__(self, value, self._options)
        elif name in self.__dict__ or hasattr(CompiledModule, name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self._orig_mod, self._options)
