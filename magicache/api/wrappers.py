"""What torch.compile returns after `install`. A program cannot tell these from torch's own, nor can what it saves.

Note [Saving a wrapper]
A wrapper is pickled as the call that made it, so the file opens with torch alone:

    torch.save(torch.compile(model, mode="max-autotune"), path)    # loading calls torch.compile(model, mode=...)

Where `install` has run, that call goes through the cache again. A copy that is sent to a child process stays ours.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch

from magicache.api.arguments import checked_options
from magicache.api.entries import (
    entry_for,
    forwarding_to,
    is_traced_from_the_top,
    name_of,
    original_of,
    without_our_path,
)
from magicache.config import STORED_BACKENDS, Options, Settings
from magicache.runtime.unsupported import plain_compile, torchs_keywords
from magicache.torch_compat import torch_compile

F = TypeVar("F", bound=Callable[..., Any])
Reduced = tuple[Callable[..., Any], tuple[Any, ...]]  # as `__reduce__` returns it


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
        return _wrapper_of(function, self._tagged(tag), needs_frame=not is_first)

    def _tagged(self, tag: str) -> Options:
        return self.options.replace(tag=self.options.name or tag)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "options":
            raise AttributeError(name)
        return getattr(plain_compile(torch.nn.Identity(), self.options).dynamo_ctx, name)


def _traced_by_outer_compiles(method: F) -> F:
    """Keep the name of this file out of an `aot_compile` artifact. The method must use none of our globals."""
    method.__code__ = without_our_path(method.__code__)
    return method


class CompiledModule(torch.nn.Module):  # type: ignore[misc]
    """Acts as torch's OptimizedModule, which cannot be had without importing the compiler.

    The module is its child `_orig_mod`, so that checkpoints keep the keys they have under torch.compile.
    """

    forward: Callable[..., Any]

    def __init__(self, module: torch.nn.Module, options: Options) -> None:
        super().__init__()
        self.__dict__["_modules"]["_orig_mod"] = module
        del self.__dict__["training"]
        # If `forward` is torch's own, the first frame is the whole call. Otherwise each hook is a frame of its own.
        is_torchs = torch_compile.has_torchs_forward(module)
        forward = _wrapper_of(module if is_torchs else module.__call__, options, needs_frame=is_torchs)
        forward = torch_compile.initializing_first(module, forward)
        self.__dict__.update(forward=forward, _options=options, dynamo_ctx=Context(options))
        torch_compile.note_original(self, module.forward)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pose as torch's OptimizedModule, since libraries find a compiled model with isinstance to unwrap it."""
        return torch_compile.optimized_module_class() or CompiledModule

    @_traced_by_outer_compiles
    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Call the module. torch's class defines this method too, and an `aot_compile` artifact guards that it does."""
        return super().__call__(*args, **kwargs)

    @_traced_by_outer_compiles
    def __getattr__(self, name: str) -> Any:
        module = self.__dict__["_modules"]["_orig_mod"]
        return module if name == "_orig_mod" else getattr(module, name)

    def _call_torchs_method(self, name: str, /, *args: object, **kwargs: object) -> Any:
        """Call a method that only torch's own wrapper has, and take over a `forward` that it installs."""
        if "torchs_wrapper" not in self.__dict__:
            self.__dict__["torchs_wrapper"] = plain_compile(self._orig_mod, self._options)
        torchs = self.__dict__["torchs_wrapper"]
        before = torchs.forward
        result = getattr(torchs, name)(*args, **kwargs)
        if torchs.forward is not before:
            self.__dict__["forward"] = torchs.forward
        return result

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

    @_traced_by_outer_compiles
    def __len__(self) -> int:
        return len(self._orig_mod)

    @_traced_by_outer_compiles
    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __reduce__(self) -> Reduced:
        """Pickle as a call of torch.compile. See Note [Saving a wrapper]."""
        return _as_call_of_torch_compile(self._orig_mod, self._options)

    def reduce_for_child_process(self) -> Reduced:
        """Pickle as magicache's own wrapper, so that a child process uses the cache too."""
        return _cached, (self._orig_mod, self._options)


def _wrapper_of(target: Callable[..., Any], options: Options, needs_frame: bool) -> Any:
    call = _Call(entry_for(target, options, Settings.from_environment(), needs_frame, recipe=_recipe(target, options)))
    call.target, call.options = target, options
    wrapper = functools.update_wrapper(forwarding_to(call), call.func)
    vars(wrapper)["__wrapped__"] = target
    for name in ("get_compiler_config", "aot_compile"):
        vars(wrapper)[name] = _MethodOfTorchsWrapper(call, name)
    torch_compile.note_original(wrapper, target)
    torch_compile.inline_in_outer_compiles(wrapper, _calling(target) if needs_frame else target)
    return wrapper


def _recipe(target: object, options: Options) -> dict[str, Any] | None:
    """Return, as JSON, how a module was given to torch.compile, or None if that cannot be told without user's text."""
    is_method = isinstance(getattr(target, "__self__", None), torch.nn.Module)
    name = getattr(target, "__name__", "") if is_method else ""
    is_plain = all(isinstance(value, int | float) for value in options.options.values()) and not options.guard_filter
    if not (is_method or isinstance(target, torch.nn.Module)) or not is_plain or options.backend not in STORED_BACKENDS:
        return None
    method = "__call__" if name in torch_compile.CALLS_OF_A_MODULE else name
    return None if options.name else {"method": method, "keywords": torchs_keywords(options)}


def compiled_by_recipe(module: torch.nn.Module, recipe: dict[str, Any]) -> Callable[..., Any]:
    """Compile a module as it was compiled when its calls were recorded."""
    target = getattr(module, recipe["method"]) if recipe["method"] else module
    return Context(checked_options(**recipe["keywords"]))(target)


def _calling(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a callable as torch does, so that the guards of an `aot_compile` artifact hold for torch's wrapper too."""

    @_traced_by_outer_compiles
    def inner(*args: object, **kwargs: object) -> Any:
        return fn(*args, **kwargs)

    return inner


def _cached(target: object, options: Options) -> Any:
    return Context(options)(target)


class _TorchCompile:
    """Pickles as whatever `torch.compile` is in the process that loads it. Here that may be a library's wrapper."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return torch.compile(*args, **kwargs)

    def __reduce__(self) -> Reduced:
        return pkgutil.resolve_name, ("torch:compile",)


def _as_call_of_torch_compile(target: object, options: Options) -> Reduced:
    return functools.partial(_TorchCompile(), **torchs_keywords(options)), (target,)


class _Call(functools.partial[Any]):
    """Calls the entry point of a function. It is all that the function's wrapper holds."""

    target: Callable[..., Any]
    options: Options

    def __reduce__(self) -> Reduced:
        return _as_call_of_torch_compile(self.target, self.options)

    def reduce_for_child_process(self) -> Reduced:
        return _cached, (self.target, self.options)


class _MethodOfTorchsWrapper:
    """Stands for an attribute that only torch's own wrapper of the function can provide."""

    def __init__(self, call: _Call, name: str) -> None:
        self._call, self._name = call, name

    def __call__(self, *args: object, **kwargs: object) -> Any:
        torchs = plain_compile(self._call.target, self._call.options)
        return getattr(torchs, self._name)(*args, **kwargs)

    def __reduce__(self) -> Reduced:
        return getattr, (self._call, self._name, None)


for _name in torch_compile.METHODS_OF_WRAPPER:
    setattr(CompiledModule, _name, functools.partialmethod(CompiledModule._call_torchs_method, _name))
# Libraries also know a compiled model by the name of its class.
CompiledModule.__module__ = torch_compile.WRAPPER_MODULE
CompiledModule.__name__ = CompiledModule.__qualname__ = torch_compile.WRAPPER_CLASS
ForkingPickler.register(CompiledModule, CompiledModule.reduce_for_child_process)
