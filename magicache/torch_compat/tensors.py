"""What tensors, modules and optimizers keep in private attributes."""

from __future__ import annotations

import inspect
from typing import Any

import torch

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
    """The weak mark, which lets Dynamo specialize sizes 0 and 1. Imports Dynamo."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def dim_marks(tensor: torch.Tensor) -> dict[str, list[int]]:
    marks = {mark: getattr(tensor, f"_dynamo_{mark}_indices", None) for mark in _DIM_MARKS}
    return {mark: sorted(dims) for mark, dims in marks.items() if dims}


def dim_hints(tensor: torch.Tensor) -> dict[str, str]:
    """Whatever else marking a dim leaves on a tensor: its bounds, its hint for tuning, and the like."""
    hints = {}
    for name, value in vars(tensor).items():
        if name.startswith(("_dynamo_", "_specialize_on")) and not name.endswith(_NO_HINTS):
            items = value.items() if isinstance(value, dict) else value if isinstance(value, set) else [value]
            # Marking a dim and saying no more leaves empty entries.
            if said := sorted(text for text in map(repr, items) if not text.endswith(("min=None, max=None)", " [])"))):
                hints[name] = ", ".join(said)
    return hints


def marks_within(tensor: torch.Tensor, traced: dict[str, list[int]]) -> bool:
    return all(set(dims) <= set(traced.get(mark, ())) for mark, dims in dim_marks(tensor).items())


def hook_layout(module: torch.nn.Module) -> list[list[int]]:
    """Which hooks have which flags, by position: their ids are counters of the process."""
    # Dynamo's sources count hooks in the order they were added, which `prepend` does not change.
    added = (*dict.keys(module._forward_pre_hooks), *dict.keys(module._forward_hooks))
    position = {key: index for index, key in enumerate(added)}
    return [[position.get(key, -1) for key in getattr(module, table)] for table in HOOK_TABLES]


def shared_storage(tensors: Any, mutated: list[int]) -> list[list[int]]:
    """Which inputs lie in the storage of an input that the graph writes to, and how far from it."""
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
    """Of a fake tensor, only those that Dynamo's marks have put there."""
    is_fake = isinstance(tensor, torch._subclasses.FakeTensor)
    return {name: value for name, value in vars(tensor).items() if not is_fake or "_dynamo_" in name}


def storage_offsets(values: list[object]) -> list[int | None]:
    return [value.storage_offset() if isinstance(value, torch.Tensor) else None for value in values]


def dispatch_keys(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def hiding_attributes(tensor: torch.Tensor) -> list[str]:
    """A tensor's own attributes that hide those of its class, or make it count as a parameter."""
    return [own for own in vars(tensor) if own == "_is_param" or hasattr(torch.Tensor, own)]


def state_initializer(optimizer: object) -> Any:
    return inspect.getattr_static(optimizer, "_init_group")
