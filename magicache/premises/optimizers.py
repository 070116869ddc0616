"""Dynamo makes an optimizer's state while it traces `step`, and the compiled code takes that state as given."""

import inspect
from typing import Any

import torch

from magicache.errors import Unportable
from magicache.keys.names import functions_in, home


def prepare_state(optimizer: Any, _: None) -> bool:
    """Make the state that is missing, as the step about to run would, whether compiled or eager."""
    initialize = next(functions_in(inspect.getattr_static(optimizer, "_init_group")))
    if not isinstance(optimizer, torch.optim.Optimizer) or not home(initialize).startswith("torch.optim."):
        raise Unportable("its state is made by code that is not torch's")
    if not all(parameter.is_cpu for group in optimizer.param_groups for parameter in group["params"]):
        raise Unportable("Dynamo changes the settings of an optimizer on an accelerator while it traces")
    for group in optimizer.param_groups:
        initialize(optimizer, group, *([] for _ in range(initialize.__code__.co_argcount - 2)))
    return True
