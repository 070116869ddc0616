"""The private parts of autograd that a directly loaded backward uses. None of them needs the compiler."""

from __future__ import annotations

import contextvars

import torch

# From torch 2.13, a backward can get its gradients in a list, and so free each one after its last use.
CAN_BOX_GRADIENTS = hasattr(torch.autograd.Function, "boxed_grads_call")

is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph
_is_in_thread_state, _from_thread_state = torch._C._is_key_in_tls, torch._C._get_obj_in_tls


def context_of_backward_call() -> contextvars.Context | None:
    """The context variables of the thread that called `backward()`. A GPU's backward runs in another thread."""
    return _from_thread_state("context") if _is_in_thread_state("context") else None


def share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata
