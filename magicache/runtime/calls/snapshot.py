"""Put back what calls of a model change: its attributes, its tensors and their gradients, and the random state."""

from __future__ import annotations

import contextlib
import operator
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import psutil
import torch

from magicache.errors import MagicacheError
from magicache.runtime.weightless import builds, has_no_values
from magicache.state.owners import is_programs
from magicache.torch_compat import private, tensors

_SHARE_OF_FREE_MEMORY = 0.5  # that the copies of parameters may take


class Snapshot:
    """The state of some models and optimizers, with the containers and the program's objects that they hold."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._tensors: list[torch.Tensor] = []
        with private.DisableTorchFunction():
            self._collect(roots)
            self._without_gradient = [each for each in self._tensors if each.is_leaf and each.grad is None]
            parts = [part for each in self._tensors for part in _parts(each)]
            self._buffers = [(part, _copy(part)) for part, is_parameter in parts if not is_parameter]
            parameters = [part for part, is_parameter in parts if is_parameter]
            fits = sum(each.nbytes for each in parameters) < _SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available
            self._parameters = [(part, _copy(part)) for part in parameters] if fits else []
            self._versions = [] if fits else [(part, tensors.version_of(part)) for part in parameters]

    def _collect(self, roots: Iterable[object]) -> None:
        pending, seen = list(roots), {}
        while pending:
            value: Any = pending.pop()
            cls = type(value)
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(cls, torch.Tensor):
                self._tensors.append(value)
                if value.is_leaf and value.grad is not None:
                    self._gradients.append((value, value.grad))
                    pending.append(value.grad)
            elif issubclass(cls, torch.Generator):
                self._generators.append((value, value.get_state()))
            elif issubclass(cls, dict | list | set):
                self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
                pending += dict.values(value) if isinstance(value, dict) else value
            elif issubclass(cls, tuple):
                pending += value
            elif issubclass(cls, torch.nn.Module | torch.optim.Optimizer) or (is_programs(cls) and not callable(value)):
                pending.append(getattr(value, "__dict__", None))

    def restore(self) -> None:
        """Put back all but the values of parameters."""
        for container, before in self._containers:
            if _differs(container, before):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)
        with private.DisableTorchFunction():
            for tensor in self._without_gradient:
                tensor.grad = None
            for tensor, gradient in self._gradients:
                tensor.grad = gradient
            _put_back(self._buffers)
        for generator, state in self._generators:
            generator.set_state(state)

    def has_changed_attributes(self) -> bool:
        return any(_differs(container, before) for container, before in self._containers)

    def restore_parameters(self) -> None:
        """Put back the values of parameters. Raise if one has changed that there was no room to copy."""
        with private.DisableTorchFunction():
            _put_back(self._parameters)
            if any(tensors.version_of(parameter) != version for parameter, version in self._versions):
                raise MagicacheError("warm_up: a call changed weights that were too large to copy; load them again")


def _parts(tensor: torch.Tensor) -> list[tuple[torch.Tensor, bool]]:
    """Return the plain tensors that hold a tensor's values, each with whether it belongs to a parameter."""
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        return []
    plain = (part for part in tensors.with_inner_tensors(tensor) if not private.is_traceable_wrapper_subclass(part))
    with_values = (part for part in plain if part.layout == torch.strided and not has_no_values(part))
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    if is_parameter and builds and builds[-1].has_made(tensor):
        return []
    return [(part, is_parameter) for part in with_values if not part.is_nested]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _put_back(copies: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for tensor, before in copies:
        if tensor.shape != before.shape:
            tensor.data = before.to(tensor.device, copy=True)
        elif not torch.equal(tensor.detach().cpu(), before):
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(before)


def _differs(container: Any, before: Any) -> bool:
    if len(container) != len(before):
        return True
    if isinstance(container, dict):
        return any(map(operator.is_not, (*container, *container.values()), (*before, *before.values())))
    return any(map(operator.is_not, container, before))


@contextlib.contextmanager
def random_state_restored() -> Iterator[None]:
    """Put back the state of torch's, Python's and numpy's generators after the block."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield
