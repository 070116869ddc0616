"""`install`: send every later torch.compile through the cache. Dynamo gets the frames that torch would give it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from magicache.api import entries
from magicache.api.arguments import checked_options
from magicache.api.entries import entry_for, is_traced_from_the_top, name_of, original_of
from magicache.config import WITHOUT_WEIGHTS_VARIABLE, Options, Settings
from magicache.errors import warn_once
from magicache.policy import Policy
from magicache.runtime.unsupported import MISSING_NAME, leave_to_torch, plain_compile, report
from magicache.torch_compat import demands, torch_compile

_CACHED_KEYWORDS = ("backend", "mode", "options", "dynamic", "fullgraph", "name", "recompile_limit")


def install() -> None:
    """Cache every later `torch.compile` and `Module.compile` call, those inside libraries too."""
    policy = Policy.of(Settings.from_environment())  # a wrong setting is reported here, not from inside a library
    if entries.missing_from_torch and policy.is_compiled:
        report(entries.missing_from_torch, policy)
    else:
        torch_compile.take_its_place(_compile)
        if device := os.environ.get(WITHOUT_WEIGHTS_VARIABLE):
            from magicache.runtime import weightless

            weightless.builds[:] = weightless.builds or [weightless.Build(device, is_of_process=True)]
        if policy.is_cached:
            with contextlib.suppress(*MISSING_NAME):
                from magicache.torch_compat.cache_artifacts import add_kind

                add_kind("magicache", _save_artifact, _load_artifact)


def _save_artifact() -> bytes:
    from magicache.api.cache_artifacts import save

    return save()


def _load_artifact(content: bytes) -> None:
    from magicache.api.cache_artifacts import load

    load(content)


def _compile(model: Callable[..., Any] | None = None, **keywords: object) -> Any:
    """`keywords` are those of torch.compile, which has more of them with each release."""
    if torch.compiler.is_dynamo_compiling():
        return torch_compile.original(model, **keywords)
    if caller := torch_compile.caller_in_torch():
        if feature := torch_compile.feature_called(caller):
            why = "torch compiles that for itself at each start; inside a compiled function it is stored with the rest"
            warn_once(f"{feature} was called outside compiled code, and is not cached: {why}")
        return torch_compile.original(model, **keywords)
    if model is None:
        return functools.partial(torch.compile, **keywords)
    policy = Policy.of(Settings.from_environment())
    if (policy.is_compiled and not policy.is_cached) or keywords.get("disable"):
        return torch_compile.original(model, **keywords)
    given = {name: value for name, value in keywords.items() if value is not None}
    given.setdefault("backend", torch_compile.default_backend())
    given["fullgraph"] = bool(given.get("fullgraph"))  # torch takes the 0 or 1 of a command line too
    if why := _uncached(given) or (demands.of_torchs_wrapper() if policy.is_cached else ""):
        leave_to_torch(why, policy)
        return torch_compile.original(model, **keywords)
    return Context(checked_options(**{name: given[name] for name in _CACHED_KEYWORDS if name in given}))(model)


def _uncached(keywords: dict[str, Any]) -> str:
    """A keyword that this release of torch lacks counts too, so that torch says so."""
    cached = torch_compile.KEYWORDS.intersection(_CACHED_KEYWORDS)
    names = [name for name, value in keywords.items() if name not in cached and value is not False]
    names += ["use_aoti"] if isinstance(options := keywords.get("options"), dict) and "use_aoti" in options else []
    return f"{names[0]} is given" if names else ""


class Context:
    """Stands for torch's `dynamo_ctx`, with which Lightning compiles further methods of a compiled model."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def __call__(self, target: object) -> Any:
        if isinstance(target, torch.nn.Module):
            module = target._orig_mod if type(target) is CompiledModule else target
            return CompiledModule(module, self._tagged(type(module).__qualname__))
        if isinstance(target, type):
            is_module = issubclass(target, torch.nn.Module)
            for name in ("__call__", torch_compile.MODULE_CALL) if is_module else ("__call__",):
                setattr(target, name, self._function(getattr(target, name), target.__qualname__))
            return target
        if not callable(target):
            raise RuntimeError(f"torch.compile needs something to call, not a {type(target).__qualname__}")
        return self._function(original_of(target), name_of(original_of(target)))

    def _function(self, function: Callable[..., Any], tag: str) -> Any:
        is_first = is_traced_from_the_top(function) or torch_compile.starts_under(function)
        options = self._tagged(tag)
        entry = entry_for(function, options, Settings.from_environment(), needs_frame=not is_first)
        entry.get_compiler_config = lambda: plain_compile(function, options).get_compiler_config()
        entry.aot_compile = lambda *args, **kwargs: plain_compile(function, options).aot_compile(*args, **kwargs)
        torch_compile.note_original(entry, function)
        return entry

    def _tagged(self, tag: str) -> Options:
        return self.options.replace(tag=self.options.name or tag)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "options":
            raise AttributeError(name)
        return getattr(plain_compile(torch.nn.Identity(), self.options).dynamo_ctx, name)


class CompiledModule(torch.nn.Module):  # type: ignore[misc]
    """Acts as torch's OptimizedModule, which cannot be had without importing the compiler.

    The module is its child `_orig_mod`, so that checkpoints keep the keys they have under torch.compile.
    """

    forward: Callable[..., Any]

    def __init__(self, module: torch.nn.Module, options: Options) -> None:
        super().__init__()
        torch_compile.children(self)["_orig_mod"] = module
        del self.__dict__["training"]
        # Around a `forward` of torch's own, the first frame is the whole call. Else each hook is a frame of its own.
        forward, settings = module.forward, Settings.from_environment()
        is_torchs = torch_compile.has_torchs_forward(module)
        call = entry_for(module if is_torchs else module.__call__, options, settings, needs_frame=is_torchs)
        self.__dict__.update(forward=call, _options=options, dynamo_ctx=Context(options))
        torch_compile.note_original(self, forward)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        torch_compile.initialize_if_lazy(self._orig_mod, args, kwargs)
        return super().__call__(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries find a compiled model with isinstance, in order to unwrap it."""
        return torch_compile.optimized_module_class() or CompiledModule

    def __getattr__(self, name: str) -> Any:
        module = torch_compile.children(self)["_orig_mod"]
        if torch_compile.is_only_of_torchs_wrapper(name):
            module = plain_compile(module, self._options)
        return module if name == "_orig_mod" else getattr(module, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "_orig_mod":
            CompiledModule.__init__(self, value, self._options)
        elif name in self.__dict__ or hasattr(CompiledModule, name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._orig_mod), *super().__dir__()})

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self._orig_mod, self._options)
