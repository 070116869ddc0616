"""Ranks, process groups, meshes and placements. Nothing here communicates or imports DTensor."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

_DEEPEST_ARGUMENT = 4
_SPMD = ("_local_type", "_partition_spec")
SAME_SPEC = "{v}._check_equals({c}, skip_shapes=True)"  # compares two DTensorSpecs


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> str:
    return f"{dist.get_rank()} of {dist.get_world_size()}" if has_ranks() else ""


def groups() -> str:
    """Which ranks each group name stands for: graphs hold the names, which are only creation counters."""
    if not has_ranks():
        return ""
    return "; ".join(sorted(map(_describe_group, dist.distributed_c10d._world.pg_names)))


def ranks_of(group_name: object) -> list[int] | None:
    named = (group for group, name in dist.distributed_c10d._world.pg_names.items() if name == group_name)
    return next(map(dist.get_process_group_ranks, named), None)


def group_named(name: str) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)


def ddp_bucket_bytes() -> int | None:
    """The bucket size of the DDP wrapper whose forward is running, if one is."""
    return getattr(torch.nn.parallel.DistributedDataParallel._get_active_ddp_module(), "bucket_bytes_cap", None)


def describe(value: Any) -> str | None:
    """Fingerprint one of torch.distributed's values, or give None for any other."""
    if not dist.is_available():
        return None
    if isinstance(value, dist.ProcessGroup):
        return f"group {_describe_group(value)}"
    if isinstance(value, dist.device_mesh.DeviceMesh):
        return _describe_mesh(value)
    if isinstance(value, dist.ReduceOp):
        return f"ReduceOp {value.op}" if value.op != dist.ReduceOp.PREMUL_SUM else None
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


def has_spmd_types(tensor: torch.Tensor) -> bool:
    return not vars(tensor).keys().isdisjoint(_SPMD)


def may_have_layouts() -> bool:
    return "torch.distributed.tensor" in sys.modules or "spmd_types" in sys.modules or has_ranks()


def tensors_in(value: object, name: str, depth: int = _DEEPEST_ARGUMENT) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in an argument, by name: itself, a module's parameters and buffers, a container's items."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, torch.nn.Module):
        prefix = "" if name == "self" else name
        for path, module in torch.nn.Module.named_modules(value, prefix=prefix) if "_modules" in vars(value) else ():
            for leaf, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    yield f"{path}.{leaf}".lstrip("."), tensor
    elif depth and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{name}[{index}]", depth - 1)
    elif depth and isinstance(value, dict):
        for index, (key, item) in enumerate(dict.items(value)):
            yield from tensors_in(item, f"{name}[{key if isinstance(key, str) else index!r}]", depth - 1)


def _describe_group(group: Any) -> str:
    return f"{group.group_name}: {dist.get_backend(group)} {dist.get_process_group_ranks(group)}"


def _describe_mesh(mesh: Any) -> str:
    with torch.utils._python_dispatch._disable_current_modes():
        ranks = mesh.mesh.tolist() if mesh.get_coordinate() is not None else mesh._rank_map.tolist()
    names = f" {mesh.mesh_dim_names}" if mesh.mesh_dim_names else ""
    group_names = list(getattr(mesh, "_dim_group_names", ()))
    coordinate = None if mesh.get_coordinate() is None else list(mesh.get_coordinate())
    return f"{mesh.device_type} mesh {ranks}{names} at {coordinate}, groups {group_names}"


def _describe_spec(spec: Any) -> str:
    placements = ", ".join(map(repr, spec.placements))
    order = getattr(spec, "shard_order", None)
    usual = order is None or order == type(spec).compute_default_shard_order(spec.placements)
    return f"{placements}{'' if usual else f' in order {order}'} on {_describe_mesh(spec.mesh)}"


def _describe_spmd(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{_describe_spmd(k)}: {_describe_spmd(v)}" for k, v in value.items())) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(_describe_spmd, value)) + ")"
    # An axis prints as a name that the process chose for it; its layout says which ranks it spans.
    return describe(value) or repr(getattr(value, "layout", value))
