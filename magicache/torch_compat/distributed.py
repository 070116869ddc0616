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
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_DEEPEST_ARGUMENT = 4
_SPMD = ("_local_type", "_partition_spec")
_labelled: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_labels: list[dict[str, str]] = [{}]


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> str:
    return f"{dist.get_rank()} of {dist.get_world_size()}" if has_ranks() else ""


def labels() -> dict[str, str]:
    """The label of each group that this rank is in, by its name. See Note [Group labels]."""
    groups = dist.distributed_c10d._world.pg_names if has_ranks() else {}
    if _labelled and list(_labelled.items()) == list(groups.items()):  # each DTensor asks, and a job has thousands
        return _labels[0]
    found: dict[str, str] = {}
    for group, name in groups.items():
        ranks = dist.get_process_group_ranks(group)
        is_run = len(ranks) > 8 and ranks == list(range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0]))
        label = f"{dist.get_backend(group)} {f'[{ranks[0]}, {ranks[1]}, ..., {ranks[-1]}]' if is_run else ranks}"
        alike = sum(other.startswith(label) for other in found.values())
        found[name] = f"{label} no. {alike + 1}" if alike else label
    _labels[0] = found
    _labelled.clear()
    _labelled.update(groups)
    return found


def name_of(label: str) -> str:
    """What this process calls the group. Stored graphs call this."""
    return {label: name for name, label in labels().items()}[label]


def group_of(label: str) -> Any:
    return dist.distributed_c10d._resolve_process_group(name_of(label))


def place(needed: dict[str, list[str]]) -> dict[str, str]:
    """This rank's place in the job, and its `groups`."""
    return {"rank": rank() or "none", "default group": next(iter(labels().values()), "none")} | groups(needed)


def groups(needed: dict[str, list[str]]) -> dict[str, str]:
    """Which of the needed `groups` this rank has, and what the needed `names` stand for."""
    known = labels()
    found = {f"group {label}": "there" if label in known.values() else "missing" for label in needed["groups"]}
    return found | {f"group {name!r}": known.get(name, "missing") for name in needed["names"]}


def timeouts() -> dict[Any, timedelta]:
    """After which each backend of this rank's groups gives up on a collective."""
    groups = list(dist.distributed_c10d._world.pg_names) if has_ranks() else ()
    backends = (group._get_backend(device) for group in groups for device in group._device_types)
    return {each: limit for each in backends if (limit := getattr(getattr(each, "options", None), "_timeout", None))}


def set_timeout(backend: Any, limit: timedelta) -> None:
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(limit)


def add_to_counter(name: str, amount: int) -> int:
    """A counter that all ranks share, in the store by which they met. It needs no collective."""
    return dist.distributed_c10d._get_default_store().add(f"magicache/{name}", amount)


def is_group(value: object) -> bool:
    return dist.is_available() and isinstance(value, dist.ProcessGroup)


def is_mesh(value: object) -> bool:
    return dist.is_available() and isinstance(value, dist.device_mesh.DeviceMesh)


def group_names_of(value: Any) -> list[str]:
    """Of a group, a mesh or a DTensor."""
    mesh = value._spec.mesh if isinstance(value, torch.Tensor) and hasattr(value, "_spec") else value
    return [value.group_name] if is_group(value) else [*getattr(mesh, "_dim_group_names", ())] if is_mesh(mesh) else []


def with_group_names(mesh_state: dict[str, Any], convert: Callable[[str], object]) -> dict[str, Any]:
    names = mesh_state.get("_dim_group_names")
    return mesh_state if names is None else mesh_state | {"_dim_group_names": [*map(convert, names)]}


def knows_ranks(module: str) -> bool:
    """Whether code of this module may ask for the rank or for a group."""
    is_distributed = module.startswith(("torch.distributed", "torch._C._distributed", "torch._dynamo.variables.distr"))
    return is_distributed and not module.endswith(".checkpoint_wrapper")


def ranks_of(group_name: object) -> list[int] | None:
    named = (group for group, name in dist.distributed_c10d._world.pg_names.items() if name == group_name)
    return next(map(dist.get_process_group_ranks, named), None)


def ddp_bucket_bytes() -> int | None:
    """The bucket size of the DDP wrapper whose forward is running, if one is."""
    return getattr(torch.nn.parallel.DistributedDataParallel._get_active_ddp_module(), "bucket_bytes_cap", None)


def describe(value: object) -> str | None:
    """Fingerprint one of torch.distributed's values, or give None for any other."""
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
    """How a tensor is spread over ranks: its DTensor placements or its SPMD types. Empty for neither."""
    tensors = sys.modules.get("torch.distributed.tensor")
    if tensors is not None and isinstance(tensor, tensors.DTensor):
        return _describe_spec(tensor._spec)
    return " ".join(_describe_spmd(vars(tensor).get(name)) for name in _SPMD) if has_spmd_types(tensor) else ""


def same_spec(spec: object) -> Callable[[Any], bool]:
    """Compares other DTensorSpecs with this one as it is now."""
    kept = copy.copy(spec)
    return lambda other: other._check_equals(kept, skip_shapes=True)


def has_spmd_types(tensor: torch.Tensor) -> bool:
    return not vars(tensor).keys().isdisjoint(_SPMD)


def may_have_layouts() -> bool:
    return "torch.distributed.tensor" in sys.modules or "spmd_types" in sys.modules or has_ranks()


def tensors_in(value: object, name: str, depth: int = _DEEPEST_ARGUMENT) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in an argument, by name: itself, a module's parameters and buffers, a container's items."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, torch.nn.Module) and "_modules" in vars(value):
        prefix = "" if name == "self" else name
        for path, module in torch.nn.Module.named_modules(value, prefix=prefix):
            for leaf, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    yield f"{path}.{leaf}".lstrip("."), tensor
    elif depth and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{name}[{index}]", depth - 1)
    elif depth and isinstance(value, dict):
        for index, (key, item) in enumerate(dict.items(value)):
            yield from tensors_in(item, f"{name}[{key if isinstance(key, str) else index!r}]", depth - 1)


def _describe_mesh(mesh: Any) -> str:
    with torch.utils._python_dispatch._disable_current_modes():
        ranks = mesh.mesh.tolist() if mesh.get_coordinate() is not None else mesh._rank_map.tolist()
    names = f" {mesh.mesh_dim_names}" if mesh.mesh_dim_names else ""
    groups = [*map(labels().get, group_names_of(mesh))]
    coordinate = None if mesh.get_coordinate() is None else list(mesh.get_coordinate())
    return f"{mesh.device_type} mesh {ranks}{names} at {coordinate}, groups {groups}"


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
