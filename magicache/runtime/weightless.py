"""Compile for a model whose weights are not there: meta or fake tensors get placeholders for the time of a build.

Note [Placeholders]
A placeholder is an ordinary tensor with the dtype, shape and device of the real one, so it gives the same variant, and
the graph can run and tune its kernels. Only its memory is not its own:

    wq, wk, wv    # each has a storage of its own, and all three lie over one buffer of zeros

The results are therefore meaningless, and a trace that depends on them is an error.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch

from magicache.cpython.heap import tracked_objects
from magicache.errors import ConfigError
from magicache.record import Record
from magicache.torch_compat import private, tensors


class Layout(Record):
    """Describes a plain tensor in full, except for its values."""

    storage: int  # equal for tensors that share one
    storage_bytes: int
    dtype: torch.dtype
    device: torch.device
    geometry: tuple[Any, ...]  # the offset, sizes and strides
    is_parameter: bool
    is_inference: bool
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, device: torch.device) -> Self:
        storage = tensor.untyped_storage()
        geometry = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        flags = (isinstance(tensor, torch.nn.Parameter), tensor.is_inference(), tensor.requires_grad, tensor.is_leaf)
        return cls(tensors.storage_id(tensor), storage.nbytes(), tensor.dtype, device, geometry, *flags)


class Placeholders:
    """Makes tensors that have a real tensor's layout, and share one buffer of zeros. See Note [Placeholders]."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[torch.device, torch.dtype], Any] = {}  # by dtype, so that indices stay valid
        self._storages: dict[int, Any] = {}

    def supply(self, number: int, storage: torch.UntypedStorage) -> None:
        """Give the tensors whose layouts have this storage real values, in place of zeros."""
        self._storages[number] = storage

    def make(self, layout: Layout) -> torch.Tensor:
        place, size = (layout.device, layout.dtype), layout.storage_bytes
        if layout.storage not in self._storages:
            if place not in self._buffers or self._buffers[place].nbytes() < size:
                self._buffers[place] = torch.zeros(size, dtype=torch.uint8, device=layout.device).untyped_storage()
            self._storages[layout.storage] = self._buffers[place][:size]
        with torch.inference_mode(layout.is_inference), torch.enable_grad():
            tensor = torch.empty(0, dtype=layout.dtype, device=layout.device)
            tensor.set_(self._storages[layout.storage], *layout.geometry)
            if layout.is_parameter:
                return torch.nn.Parameter(tensor, layout.requires_grad)
            return tensor.requires_grad_(layout.requires_grad) if layout.is_leaf else tensor.requires_grad_().clone()


class Build:
    """One build without weights. With `is_of_process`, it takes every model that the process has."""

    def __init__(self, device: torch.device | str | None, is_of_process: bool) -> None:
        self._device, self._is_of_process = device, is_of_process
        self._placeholders, self.undo = Placeholders(), contextlib.ExitStack()
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by id of the tensor without values
        self._ids: set[int] = set()  # of the placeholders
        self._given: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()  # real arguments
        self._called: set[int] = set()

    def fill(self, modules: Iterable[torch.nn.Module]) -> None:
        """Put placeholders in place of the meta and fake tensors of these modules, until the build ends."""
        spaces = [vars(module) for root in modules for module in root.modules()]
        tables = [table for space in spaces for table in (space, *(space[name] for name in tensors.MEMBER_TABLES))]
        places = [(table, name, value) for table in tables for name, value in table.items() if has_no_values(value)]
        for table, name, value in sorted(places, key=lambda place: -place[2].numel()):  # so that one buffer will do
            table[name] = self._placeholder(value)
            self.undo.callback(table.__setitem__, name, value)

    def arguments(self, function: Callable[..., Any], args: object, kwargs: object) -> Any:
        """Return the arguments of a compiled call with placeholders in them, and fill the modules that it uses."""
        if private.has_fake_mode() or torch.get_default_device().type == "meta":
            raise ConfigError('without weights, call the model outside `torch.device("meta")` and FakeTensorMode')
        if self._is_of_process and id(function) not in self._called:
            self._called.add(id(function))
            self.fill(each for each in tracked_objects() if is_programs_module(each))
        leaves = private.tree_leaves((args, kwargs))
        self.fill(filter(is_programs_module, (*leaves, getattr(function, "__self__", function))))
        self._given.update({id(leaf): leaf for leaf in leaves if torch.is_tensor(leaf)})
        if not any(map(has_no_values, leaves)):
            return args, kwargs
        return private.tree_map(lambda leaf: self._placeholder(leaf) if has_no_values(leaf) else leaf, (args, kwargs))

    def lacks_values(self, tensor: torch.Tensor, is_local: bool) -> bool:
        """Say whether an input of a graph may lack real values.

        A local variable that the caller did not give may be computed from placeholders.
        """
        return id(tensor) in self._ids or (is_local and id(tensor) not in self._given)

    def has_made(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._ids

    def _placeholder(self, tensor: Any) -> torch.Tensor:
        if id(tensor) not in self._made:
            if private.is_traceable_wrapper_subclass(tensor):
                made = self._of_subclass(tensor)
            else:
                device = tensor.device if tensor.device.type != "meta" else _checked(self._device)
                made = self._placeholders.make(Layout.of(tensor, device))
                vars(made).update(tensors.own_attributes(tensor))
            self._made[id(tensor)] = (tensor, made)
            self._ids.add(id(made))
        return self._made[id(tensor)][1]

    def _of_subclass(self, tensor: Any) -> torch.Tensor:
        parts, context = tensors.flatten_subclass(tensor)
        parts |= {name: self._placeholder(part) for name, part in parts.items() if has_no_values(part)}
        made = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
        return torch.nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else made


def has_no_values(value: object) -> bool:
    return issubclass(type(value), private.FakeTensor) or (issubclass(type(value), torch.Tensor) and value.is_meta)  # type: ignore[attr-defined]


def is_programs_module(value: object) -> bool:
    """Say whether this is a model to fill. Graph modules are left out, as the compiler's own hold fake tensors too."""
    is_module = issubclass(type(value), torch.nn.Module) and not issubclass(type(value), torch.fx.GraphModule)
    return is_module and all(name in vars(value) for name in tensors.MEMBER_TABLES)


builds: list[Build] = []  # those that are going on, the innermost last


@contextlib.contextmanager
def without_weights(*models: torch.nn.Module, device: torch.device | str | None = None) -> Iterator[None]:
    """Inside this block, calls of a model with meta or fake weights compile and store what the real model will load.

    What those calls return is meaningless. After the block, the models have their own tensors again.

    Args:
        models: Those that the compiled code uses. One that is compiled itself, or is an argument, may be left out.
        device: Where the real model has what are meta tensors here. By default the accelerator, or else the CPU.
    """
    if wrong := [type(model).__name__ for model in models if not isinstance(model, torch.nn.Module)]:
        raise ConfigError(f"magicache.without_weights takes modules, and device= by keyword; not a {wrong[0]}")
    build = Build(device, is_of_process=False)
    with build.undo:
        builds.append(build)
        build.undo.callback(builds.remove, build)
        build.fill(models)
        yield


def _checked(device: torch.device | str | None) -> torch.device:
    try:
        probe = torch.empty(0, device=device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if not probe.is_meta:
            return probe.device
        why = "it has no memory"
    except (RuntimeError, AssertionError, TypeError) as error:
        why = str(error).partition("\n")[0]
    raise ConfigError(f"a build without weights needs the device of the real model, and {device!r} will not do: {why}")
