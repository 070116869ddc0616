"""Describe how a tensor is spread over ranks, and the other values of torch.distributed. Nothing imports DTensor."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from magicache.state import distributed, meshes

_SPMD = ("_local_type", "_partition_spec")
_SPMD_NAMES = frozenset(_SPMD)


def describe(value: object) -> str | None:
    """Fingerprint one of torch.distributed's values, or return None for any other."""
    if not dist.is_available():
        return None
    if isinstance(value, dist.ProcessGroup):
        return distributed.labels().get(value.group_name, "a group that is gone")
    if meshes.is_mesh(value):
        return meshes.describe(value)
    if isinstance(value, dist.ReduceOp):
        op = getattr(value, "op", value)  # `ReduceOp.SUM` passes for a ReduceOp, and is only its kind
        return f"ReduceOp {op}" if op is value or op != dist.ReduceOp.PREMUL_SUM else None
    if type(value).__name__ in ("_MeshLayout", "_FlatLayout") and type(value).__module__.startswith("torch."):
        return repr(value)
    tensors = sys.modules.get("torch.distributed.tensor")
    if tensors is None:
        return None
    if isinstance(value, tensors.Placement) and type(value).__module__.startswith("torch."):
        return repr(value)  # holds the dim, the split factor or the reduce op
    if isinstance(value, tensors._dtensor_spec.DTensorSpec):
        return _describe_spec(value)
    return None


def layout(tensor: torch.Tensor) -> str:
    """Return how a tensor is spread over ranks: its DTensor placements, its SPMD types, or an empty string."""
    tensors = sys.modules.get("torch.distributed.tensor")
    if tensors is not None and isinstance(tensor, tensors.DTensor):
        return _describe_spec(tensor._spec)
    return " ".join(_describe_spmd(vars(tensor).get(name)) for name in _SPMD) if has_spmd_types(tensor) else ""


def same_spec(spec: object) -> Callable[[Any], bool]:
    """Return a function that compares other DTensorSpecs with this one as it is now."""
    kept = copy.copy(spec)
    return lambda other: other._check_equals(kept, skip_shapes=True)


def has_spmd_types(tensor: torch.Tensor) -> bool:
    return not _SPMD_NAMES.isdisjoint(vars(tensor))


def may_have_layouts() -> bool:
    """Say whether any tensor in this process can have DTensor placements or SPMD types."""
    return "torch.distributed.tensor" in sys.modules or "spmd_types" in sys.modules or distributed.has_ranks()


def _describe_spec(spec: Any) -> str:
    placements = ", ".join(map(repr, spec.placements))
    order = getattr(spec, "shard_order", None)
    usual = order is None or order == type(spec).compute_default_shard_order(spec.placements)
    return f"{placements}{'' if usual else f' in order {order}'} on {meshes.describe(spec.mesh)}"


def _describe_spmd(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{_describe_spmd(k)}: {_describe_spmd(v)}" for k, v in value.items())) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(_describe_spmd, value)) + ")"
    # An axis prints as a name that the process chose for it; its layout says which ranks it spans.
    return describe(value) or repr(getattr(value, "layout", value))
