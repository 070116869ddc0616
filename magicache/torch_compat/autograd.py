"""The private parts of autograd that a directly loaded backward uses. None of them needs the compiler."""

from __future__ import annotations

import contextvars
import sys

import torch

_UNDER_COMPILED_AUTOGRAD = (
    "magicache has loaded this backward as compiled code, which compiled autograd cannot trace into. "
    "For one graph, turn compiled autograd on around the forward too."
)
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph
_is_in_thread_state, _from_thread_state = torch._C._is_key_in_tls, torch._C._get_obj_in_tls


def is_compiled_autograd_on() -> bool:
    state = getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "__dict__", {})
    return bool(state.get("compiled_autograd_enabled") or state.get("in_compiled_autograd_region"))


class BoxedUnlessCompiled:
    """From torch 2.13, a backward can get its gradients in a list, and so free each one after its last use.

    This is the value for its `boxed_grads_call`, which compiled autograd refuses.
    """

    def __get__(self, instance: object, owner: type) -> bool:
        return not is_compiled_autograd_on()


def stay_out_of_compiled_autograd() -> None:
    """The caller then runs between two of its graphs."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=_UNDER_COMPILED_AUTOGRAD)


def context_of_backward_call() -> contextvars.Context | None:
    """The context variables of the thread that called `backward()`. A GPU's backward runs in another thread."""
    return _from_thread_state("context") if _is_in_thread_state("context") else None
