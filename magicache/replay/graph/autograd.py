"""The private parts of autograd that a directly loaded backward uses. None of them needs the compiler."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch

from magicache.errors import warn_once
from magicache.state.demands import is_compiled_autograd_on
from magicache.torch_compat import frame_hook

is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph
_is_in_thread_state, _from_thread_state = torch._C._is_key_in_tls, torch._C._get_obj_in_tls


class BoxedUnlessCompiled:
    """From torch 2.13, a backward can get its gradients in a list, and so free each one after its last use.

    This is the value for its `boxed_grads_call`, which compiled autograd refuses.
    """

    def __get__(self, instance: object, owner: type) -> bool:
        return not is_compiled_autograd_on()


def before_compiled_autograd(function: Any, action: Callable[[], None]) -> None:
    """Call `action` whenever compiled autograd meets a node of this autograd function, before it traces anything."""
    key_of = function._compiled_autograd_key

    def act_and_give_key(ctx: object) -> Any:
        action()
        return key_of(ctx)

    function._compiled_autograd_key = staticmethod(act_and_give_key)


@functools.cache
def keep_compiled_autograd_off() -> None:
    """Run each later backward pass without compiled autograd. See Note [Compiled autograd]."""
    run_backward = torch.autograd._engine_run_backward

    def run_without(*args: object, **kwargs: object) -> Any:
        if not is_compiled_autograd_on():
            return run_backward(*args, **kwargs)
        warn_once(
            "backward passes run without compiled autograd, which cannot trace a backward that was loaded; "
            "turn it on around the forward too"
        )
        with torch._dynamo.compiled_autograd._disable():
            return run_backward(*args, **kwargs)

    frame_hook.skip_only(run_without.__code__)
    torch.autograd._engine_run_backward = functools.wraps(run_backward)(run_without)


def context_of_backward_call() -> contextvars.Context | None:
    """Return the context variables of the thread that called `backward()`. A GPU's backward runs in another thread."""
    return _from_thread_state("context") if _is_in_thread_state("context") else None
