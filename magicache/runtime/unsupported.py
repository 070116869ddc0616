"""Leave the work to torch.compile where magicache fails, as on a release of torch that lacks a private name.

Names that a hit needs are found missing when magicache is imported. Those of the compiler are found missing only at a
compile, in the middle of a call, and then torch's own frame callback takes that frame.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from magicache.config import Options
from magicache.errors import CacheMissError, MagicacheError, is_fatal, log, warn_once
from magicache.policy import Policy
from magicache.store.journal import note_left_to_torch
from magicache.torch_compat import torch_compile
from magicache.torch_compat.protocols import Frame

MISSING_NAME = (AttributeError, ImportError)
_said: set[str] = set()


class TorchsError(Exception):
    """Carries an error that torch.compile would raise too, so that the frame is not compiled once more."""


def plain_compile(target: object, options: Options) -> Any:
    """Compile the target with torch's own torch.compile, without the cache."""
    return torch_compile.original(target, **torchs_keywords(options))


def torchs_keywords(options: Options) -> dict[str, Any]:
    """Return the keywords with which torch.compile does what these options ask for."""
    names = ("backend", "mode", "dynamic", "fullgraph", "name", "recompile_limit")
    keywords = {name: getattr(options, name) for name in names}
    guard_filter = {"guard_filter_fn": options.guard_filter} if options.guard_filter else {}
    keywords["options"] = (options.options | guard_filter) or None
    return {name: value for name, value in keywords.items() if value is not None}


def leave_to_torch(why: str, policy: Policy) -> None:
    """Warn, or raise where the settings forbid the compile that is to follow."""
    if not (policy.may_trace or policy.runs_uncompiled):
        raise CacheMissError(f"{why}, so it is not cached, and {policy.on_miss}")
    say_left_to_torch(why)


def say_left_to_torch(why: str, topic: str | None = None) -> None:
    """Say once that torch.compile does the work, in a warning and to `magicache run`."""
    if (topic or why) not in _said:
        _said.add(topic or why)
        note_left_to_torch(why)
    warn_once(f"{why}, so torch.compile works without the cache", topic=topic)


def report(error: BaseException, policy: Policy) -> None:
    """Warn of a failure of ours, or raise where the settings forbid the compile that is to follow."""
    if missing := _missing_name(error):
        message = f"torch {torch.__version__} lacks something that magicache uses ({missing})"
    else:
        cause = getattr(error, "inner_exception", error)
        message = f"magicache failed with {type(cause).__name__}, which MAGICACHE_LOG=debug shows"
        log.debug("magicache failed", exc_info=error)
    if not (policy.may_compile or policy.runs_uncompiled):
        raise CacheMissError(f"{message}, and {policy.on_miss}")
    say_left_to_torch(message, topic="unsupported torch" if missing else None)


def fall_back_to_torch_compile(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the dispatcher's frame callback, so that torch's own takes each frame on which it fails."""

    @functools.wraps(callback)
    def call(dispatcher: Any, frame: Frame, *dynamos_state: object) -> Any:
        try:
            return callback(dispatcher, frame, *dynamos_state)
        except Exception as error:
            failure = error
        if isinstance(failure, TorchsError):
            raise failure.args[0]
        if is_fatal(failure) or isinstance(failure, MagicacheError):
            raise failure
        policy = dispatcher.policy
        if policy.runs_uncompiled:
            from magicache.torch_compat.frame_hook import skip_once

            report(failure, policy)
            return skip_once(under_it_too=True)
        if not policy.may_compile and not _missing_name(failure):
            raise failure  # most likely the program's own, and asking torch may compile
        answer = _ask_torch(dispatcher.options, frame, dynamos_state)  # if the error was the program's, this raises it
        report(failure, policy)
        return answer

    return call


def _ask_torch(options: Options, frame: Frame, dynamos_state: tuple[object, ...]) -> Any:
    context = plain_compile(torch.nn.Identity(), options).dynamo_ctx
    with contextlib.ExitStack() as stack:
        for enter in context.enter_exit_hooks:
            stack.callback(enter())
        return context.callback(frame, *dynamos_state)


def _missing_name(error: BaseException | None) -> BaseException | None:
    """Return the error that says which of torch's names is missing, if there is one. Dynamo may have wrapped it."""
    while error is not None and not _is_about_torch(error):
        error = error.__context__
    return error


def _is_about_torch(error: BaseException) -> bool:
    if isinstance(error, ImportError):
        module = error.name
    elif isinstance(error, AttributeError):
        module = error.obj.__name__ if inspect.ismodule(error.obj) else getattr(error.obj, "__module__", None)
    else:
        return False
    return str(module).partition(".")[0] in ("torch", "triton")
