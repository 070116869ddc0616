"""Leave the work to torch.compile on a release of torch that lacks a private name which magicache uses.

Names that a hit needs are found missing when magicache is imported. Those of the compiler are found missing only at a
compile, in the middle of a call, and then torch's own frame callback takes that frame.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from magicache.config import Options
from magicache.errors import CacheMissError, MagicacheError, is_fatal, warn_once
from magicache.policy import Policy
from magicache.torch_compat import torch_compile
from magicache.torch_compat.protocols import Frame

MISSING_NAME = (AttributeError, ImportError)


def plain_compile(target: object, options: Options) -> Any:
    arguments = {name: getattr(options, name) for name in ("backend", "mode", "dynamic", "fullgraph")}
    arguments |= {name: value for name in ("name", "recompile_limit") if (value := getattr(options, name)) is not None}
    inner = options.options | ({"guard_filter_fn": options.guard_filter} if options.guard_filter else {})
    return torch_compile.original(target, options=inner or None, **arguments)


def leave_to_torch(why: str, policy: Policy) -> None:
    """Warn, or raise where the settings forbid the compile that is to follow."""
    if not (policy.may_trace or policy.runs_uncompiled):
        raise CacheMissError(f"{why}, so it is not cached, and {policy.on_miss}")
    warn_once(f"{why}, so torch.compile works without the cache")


def report(missing: BaseException, policy: Policy) -> None:
    """Warn, or raise where the settings forbid the compile that is to follow."""
    message = f"torch {torch.__version__} lacks something that magicache uses ({missing})"
    if not (policy.may_compile or policy.runs_uncompiled):
        raise CacheMissError(f"{message}, and {policy.on_miss}")
    warn_once(f"{message}, so torch.compile works without the cache", topic="unsupported torch")


def or_else_torchs(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates the dispatcher's frame callback."""

    @functools.wraps(callback)
    def call(dispatcher: Any, frame: Frame, *dynamos_state: object) -> Any:
        try:
            return callback(dispatcher, frame, *dynamos_state)
        except Exception as error:
            if is_fatal(error) or isinstance(error, MagicacheError) or (missing := _missing_name(error)) is None:
                raise
        if dispatcher.policy.runs_uncompiled:
            from magicache.torch_compat.frame_hook import skip_once

            report(missing, dispatcher.policy)
            return skip_once(under_it_too=True)
        torchs = plain_compile(torch.nn.Identity(), dispatcher.options).dynamo_ctx
        with contextlib.ExitStack() as stack:
            for enter in torchs.enter_exit_hooks:
                stack.callback(enter())
            answer = torchs.callback(frame, *dynamos_state)  # if the error was the program's own, this raises it
        report(missing, dispatcher.policy)
        return answer

    return call


def _missing_name(error: BaseException | None) -> BaseException | None:
    """Dynamo wraps what is raised while it traces."""
    while error is not None and not isinstance(error, MISSING_NAME):
        error = error.__context__
    return error
