"""Ranks, process groups, meshes and placements. Nothing here communicates or imports DTensor.

Note [Group labels]
torch names a process group by a counter, and a graph holds that name. What is stored holds a label in its place:

    all_reduce(x, "sum", "3")                        # as it was compiled
    all_reduce(x, "sum", name_of("nccl [0, 2]"))     # as it is stored; in the next process that may be "4"

Groups with the same backend and ranks are numbered in the order in which they were made.
"""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_SPMD = ("_local_type", "_partition_spec")
_labelled: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_ranks_of_meshes: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()  # as each rank sees it
_labels: list[dict[str, str]] = [{}]


def has_ranks() -> bool:
    """Say whether this process is a rank of a distributed job."""
    return dist.is_available() and dist.is_initialized()


def rank() -> str:
    """Return this process's rank and the world size, as in "0 of 8", or an empty string outside a job."""
    return f"{dist.get_rank()} of {dist.get_world_size()}" if has_ranks() else ""


def labels() -> dict[str, str]:
    """Return the label of each group that this rank is in, by its name. See Note [Group labels]."""
    groups = dist.distributed_c10d._world.pg_names if has_ranks() else {}
    if _labelled and list(_labelled.items()) == list(groups.items()):  # each DTensor asks, and a job has thousands
        return _labels[0]
    found: dict[str, str] = {}
    for group, name in groups.items():
        ranks = dist.get_process_group_ranks(group)
        is_long_range = len(ranks) > 8 and ranks == list(range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0]))
        members = f"[{ranks[0]}, {ranks[1]}, ..., {ranks[-1]}]" if is_long_range else ranks
        label = f"{dist.get_backend(group)} {members}"
        alike = sum(other.startswith(label) for other in found.values())
        found[name] = f"{label} no. {alike + 1}" if alike else label
    _labels[0] = found
    _labelled.clear()
    _labelled.update(groups)
    return found


def name_of(label: str) -> str:
    """Return this process's name for the group with this label. Stored graphs call this."""
    return {label: name for name, label in labels().items()}[label]


def group_of(label: str) -> Any:
    """Return the process group with this label."""
    return dist.distributed_c10d._resolve_process_group(name_of(label))


def place(needed: dict[str, list[str]]) -> dict[str, str]:
    """Return this rank's place in the job, and its `groups`."""
    return {"rank": rank() or "none", "default group": next(iter(labels().values()), "none")} | groups(needed)


def groups(needed: dict[str, list[str]]) -> dict[str, str]:
    """Return which of the needed `groups` this rank has, and what the needed `names` stand for."""
    known = labels()
    found = {f"group {label}": "there" if label in known.values() else "missing" for label in needed["groups"]}
    return found | {f"group {name!r}": known.get(name, "missing") for name in needed["names"]}


def timeouts() -> dict[Any, timedelta]:
    """Return the time after which each backend of this rank's groups gives up on a collective."""
    groups = list(dist.distributed_c10d._world.pg_names) if has_ranks() else ()
    backends = (group._get_backend(device) for group in groups for device in group._device_types)
    return {each: limit for each in backends if (limit := getattr(getattr(each, "options", None), "_timeout", None))}


def set_timeout(backend: Any, limit: timedelta) -> None:
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(limit)


def add_to_counter(name: str, amount: int) -> int:
    """Add to a counter that all ranks share, and return its new value.

    The counter is in the store by which the ranks met, so this needs no collective.
    """
    return dist.distributed_c10d._get_default_store().add(f"magicache/{name}", amount)


def is_group(value: object) -> bool:
    return dist.is_available() and isinstance(value, dist.ProcessGroup)


def is_mesh(value: object) -> bool:
    return dist.is_available() and isinstance(value, dist.device_mesh.DeviceMesh)


def group_names_of(value: Any) -> list[str]:
    """Return the names of the process groups of a group, a mesh or a DTensor."""
    mesh = value._spec.mesh if isinstance(value, torch.Tensor) and hasattr(value, "_spec") else value
    if is_group(value):
        return [value.group_name]
    return [*getattr(mesh, "_dim_group_names", ())] if is_mesh(mesh) else []


def portable_mesh_state(mesh_state: dict[str, Any], convert: Callable[[str], object]) -> dict[str, Any]:
    """Return a mesh's state for a pickle, with `convert` applied to the name of each group.

    The cached hash is dropped, as each process has its own.
    """
    mesh_state = mesh_state | {"_hash": None}
    names = mesh_state.get("_dim_group_names")
    return mesh_state if names is None else mesh_state | {"_dim_group_names": [*map(convert, names)]}


def real_mesh_or_group(value: object) -> Any:
    """Return the mesh or group that `value` is, or stands for while a graph is traced. Return None for any other."""
    value = getattr(value, "__dict__", {}).get("real_obj", value)
    return value if is_mesh(value) or is_group(value) else None


def knows_ranks(module: str) -> bool:
    """Say whether code of this module may ask for the rank or for a group."""
    is_distributed = module.startswith(("torch.distributed", "torch._C._distributed", "torch._dynamo.variables.distr"))
    return is_distributed and not module.endswith(".checkpoint_wrapper")


def ranks_of(group_name: object) -> list[int] | None:
    """Return the ranks in the group with this name, or None if there is no such group."""
    named = (group for group, name in dist.distributed_c10d._world.pg_names.items() if name == group_name)
    return next(map(dist.get_process_group_ranks, named), None)


def ddp_bucket_bytes() -> int | None:
    """Return the bucket size of the DDP wrapper whose forward is running, if one is."""
    return getattr(torch.nn.parallel.DistributedDataParallel._get_active_ddp_module(), "bucket_bytes_cap", None)


def describe(value: object) -> str | None:
    """Fingerprint one of torch.distributed's values, or return None for any other."""
    if not dist.is_available():
        return None
    if isinstance(value, dist.ProcessGroup):
        return f"group {labels().get(value.group_name)}"
    if isinstance(value, dist.device_mesh.DeviceMesh):
        return _describe_mesh(value)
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
    return not vars(tensor).keys().isdisjoint(_SPMD)


def may_have_layouts() -> bool:
    """Say whether any tensor in this process can have DTensor placements or SPMD types."""
    return "torch.distributed.tensor" in sys.modules or "spmd_types" in sys.modules or has_ranks()


def _describe_mesh(mesh: Any) -> str:
    names = f" {mesh.mesh_dim_names}" if mesh.mesh_dim_names else ""
    groups = [*map(labels().get, group_names_of(mesh))]
    coordinate = None if mesh.get_coordinate() is None else list(mesh.get_coordinate())
    text = f"{mesh.device_type} mesh {_ranks_in(mesh)}{names} at {coordinate}, groups {groups}"
    # A redistribution over several dims is one collective if they were flattened.
    flattened = mesh._get_root_mesh()._flatten_mapping.values() if mesh.ndim > 1 else ()
    if labelled := sorted(str(labels().get(name)) for flat in flattened for name in group_names_of(flat)):
        text += f", flattened to {labelled}"
    if mesh.device_type == "cuda":  # DTensor picks the cheapest collectives, and those within a host cost less
        text += f", {torch.cuda.device_count()} GPUs to a host"
    return text


def _ranks_in(mesh: Any) -> str:
    """Return the ranks in a mesh as text. This takes tensor ops, so it is done once for all DTensors on the mesh."""
    known, own = _ranks_of_meshes.setdefault(mesh, {}), f"{rank()} at {mesh.get_coordinate()}"
    if own not in known:
        with torch.utils._python_dispatch._disable_current_modes():
            ranks = mesh.mesh if mesh.get_coordinate() is not None else mesh._rank_map
            known[own] = str(ranks.tolist())
    return known[own]


def _describe_spec(spec: Any) -> str:
    placements = ", ".join(map(repr, spec.placements))
    order = getattr(spec, "shard_order", None)
    usual = order is None or order == type(spec).compute_default_shard_order(spec.placements)
    return f"{placements}{'' if usual else f' in order {order}'} on {_describe_mesh(spec.mesh)}"


def _describe_spmd(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{_describe_spmd(k)}: {_describe_spmd(v)}" for k, v in value.items())) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(_describe_spmd, value)) + ")"
    # An axis prints as a name that the process chose for it; its layout says which ranks it spans.
    return describe(value) or repr(getattr(value, "layout", value))
