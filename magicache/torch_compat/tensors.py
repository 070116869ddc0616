"""What tensors, modules and optimizers keep in private attributes."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

ALIGNMENT = 16  # bytes, which a GPU kernel may assume of a pointer

MEMBER_TABLES = ("_modules", "_parameters", "_buffers")
_DIM_MARKS = ("dynamic", "weak_dynamic", "unbacked", "strict_unbacked", "static")
_NO_HINTS = ("_indices", "_static_input_type", "_marked_static")  # the marks themselves, and what Dynamo sets
HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Mark a dim as dynamic with the weak mark, which lets Dynamo specialize sizes 0 and 1. This imports Dynamo."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def dim_marks(tensor: torch.Tensor) -> dict[str, list[int]]:
    """Return the dims that are marked on a tensor, by the kind of mark."""
    marks = {mark: getattr(tensor, f"_dynamo_{mark}_indices", None) for mark in _DIM_MARKS}
    return {mark: sorted(dims) for mark, dims in marks.items() if dims}


def dim_hints(tensor: torch.Tensor) -> dict[str, str]:
    """Return whatever else marking a dim leaves on a tensor: its bounds, its hint for tuning, and the like."""
    hints = {}
    for name, value in vars(tensor).items():
        if name.startswith(("_dynamo_", "_specialize_on")) and not name.endswith(_NO_HINTS):
            if isinstance(value, dict):
                items: Iterable[object] = value.items()
            else:
                items = value if isinstance(value, set) else [value]
            # Marking a dim and saying no more leaves empty entries.
            texts = sorted(text for text in map(repr, items) if not text.endswith(("min=None, max=None)", " [])")))
            if texts:
                hints[name] = ", ".join(texts)
    return hints


def marks_within(tensor: torch.Tensor, traced: dict[str, list[int]]) -> bool:
    """Say whether each dim that is marked on the tensor had the same mark when the frame was traced."""
    return all(set(dims) <= set(traced.get(mark, ())) for mark, dims in dim_marks(tensor).items())


def hook_layout(module: torch.nn.Module) -> list[list[int]]:
    """Return which forward hooks have which flags, by position, since their ids are counters of the process."""
    # Dynamo's sources count hooks in the order they were added, which `prepend` does not change.
    added = (*dict.keys(module._forward_pre_hooks), *dict.keys(module._forward_hooks))
    position = {key: index for index, key in enumerate(added)}
    return [[position.get(key, -1) for key in getattr(module, table)] for table in HOOK_TABLES]


def shared_storage(tensors: Any, mutated: list[int]) -> list[list[int]]:
    """Return which inputs lie in the storage of an input that the graph writes to, and how far from it."""
    owners: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors if mutated else ()):
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
            owners.setdefault(storage_id(tensor), []).append(index)
    groups = [group for group in owners.values() if len(group) > 1 and not set(mutated).isdisjoint(group)]
    offsets = {index: tensors[index].storage_offset() for group in groups for index in group}
    return [[part for index in group for part in (index, offsets[index] - offsets[group[0]])] for group in groups]


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Return a tensor's instance attributes. Of a fake tensor, return only those that Dynamo's marks have put there."""
    is_fake = isinstance(tensor, torch._subclasses.FakeTensor)
    return {name: value for name, value in vars(tensor).items() if not is_fake or "_dynamo_" in name}


def words_of_marks(attributes: dict[str, Any]) -> list[object]:
    """Return the names and values that Dynamo's marks have put among a tensor's attributes."""
    return [word for name, value in attributes.items() if "_dynamo_" in name for word in (name, value)]


def version_of(tensor: torch.Tensor) -> int:
    """Return the number that each write to a tensor raises. An inference tensor has none, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def leaf_of_class(cls: type[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """Return a leaf of a tensor subclass over the same memory, without running the constructor of that class."""
    return torch.Tensor._make_subclass(cls, tensor.detach(), tensor.requires_grad)


def storage_offsets(values: list[object]) -> list[int | None]:
    return [value.storage_offset() if isinstance(value, torch.Tensor) else None for value in values]


def dispatch_keys(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def hiding_attributes(tensor: torch.Tensor) -> list[str]:
    """Return a tensor's own attributes that hide those of its class, or make it count as a parameter."""
    return [own for own in vars(tensor) if own == "_is_param" or hasattr(torch.Tensor, own)]


def state_initializer(optimizer: object) -> Any:
    """Return the method with which an optimizer makes its state at the first step."""
    return inspect.getattr_static(optimizer, "_init_group")


def is_static_input(tensor: torch.Tensor) -> bool:
    """Say whether Dynamo has marked a tensor, such as a weight, as one whose alignment no call needs to check."""
    return isinstance(tensor, torch.nn.Parameter) or "_dynamo_static_input_type" in vars(tensor)


def is_misaligned(tensor: Any) -> bool | list[Any]:
    """Say whether a tensor starts at an offset for which Inductor makes slower GPU kernels.

    For a wrapper subclass, return a list with the answer for each tensor that it holds.
    """
    if parts := inner_tensors(tensor):
        return [*map(is_misaligned, parts.values())]
    offset = 0 if tensor.is_cpu else tensor.storage_offset()
    return type(offset) is not int or offset * tensor.element_size() % ALIGNMENT != 0


def flatten_subclass(tensor: Any) -> tuple[dict[str, Any], Any]:
    """Return what a wrapper subclass holds, by attribute, and the context with which it is built again."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """Return the tensors that a wrapper subclass such as DTensor holds, by attribute. Any other value has none."""
    if not is_traceable_wrapper_subclass(tensor):
        return {}
    parts, _ = flatten_subclass(tensor)
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def with_inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return a tensor, and after it those that it holds at any depth."""
    return [tensor, *(each for part in inner_tensors(tensor).values() for each in with_inner_tensors(part))]
