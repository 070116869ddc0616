"""Describe device meshes in a way that all ranks agree on, and find this rank's mesh for a description.

Note [Stored meshes]
A mesh holds all ranks of the job, and the coordinate of one. Neither is stored. A description has the mesh's shape and
the labels of its groups, and a load takes the mesh with that description from those that its premises have just seen:

    cpu mesh [4, 2] ('dp', 'tp'), groups ['gloo group of 4, 2 apart', 'gloo group of 2'], order #9f3a...

A rank's coordinate is nearly always its place in those groups. Where it is not, the description has the coordinate.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash

from magicache.record import Record
from magicache.state import distributed

# The attributes of a mesh that its description covers, or that are the same for each use. Any other may hold the rank.
_KNOWN = frozenset(
    """_coordinate_on_dim _device_type _dim_group_names _flatten_mapping _flatten_rank_map _hash _layout _mesh_dim_names
    _pg_registry _preserve_rank_order _rank _rank_map _root_mesh _thread_id""".split()
)
# The attributes of a mesh that differ between ranks, and that can be read with no call. `mesh` is so on a fake.
OF_ONE_RANK = ("mesh", "_coordinate_on_dim", "_rank")
GROUP_NAMES, GROUPS_BY_NAME = "_dim_group_names", "_pg_registry"  # the attributes by which a mesh finds its groups


class _Description(Record):
    mesh: weakref.ref[Any]
    groups: list[str]  # the names that it had then
    text: str


class _Seen:
    """The meshes that were described while the process had one set of groups. Equal meshes may differ in groups."""

    def __init__(self, labels: dict[str, str]) -> None:
        self.labels = labels
        self.by_id: dict[int, _Description] = {}
        self.by_text: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


_seen = _Seen({})


class Recipe(NamedTuple):
    """Says how to make a mesh that no premise has seen, such as one that traced code cut out of another."""

    device_type: str
    layout: Any
    dim_names: tuple[str, ...] | None
    ranks: range | tuple[int, ...] | None  # None for those of its root
    labels: list[str]
    root: Any
    attributes: dict[str, Any]


def is_mesh(value: object) -> bool:
    return dist.is_available() and isinstance(value, dist.device_mesh.DeviceMesh)


def real_mesh_or_group(value: object) -> Any:
    """Return the mesh or group that `value` is, or stands for while a graph is traced. Return None for any other."""
    if type(value).__name__ == "FakeScriptObject":
        value = vars(value)["real_obj"]
    return value if is_mesh(value) or distributed.is_group(value) else None


def group_names_of(value: Any) -> list[str]:
    """Return the names of the process groups that the fingerprint of a group, a mesh or a DTensor has labels for."""
    if distributed.is_group(value):
        return [value.group_name]
    mesh = value._spec.mesh if isinstance(value, torch.Tensor) and hasattr(value, "_spec") else value
    if not is_mesh(mesh):
        return []
    root = mesh._get_root_mesh()
    return [name for each in (mesh, root, *root._flatten_mapping.values()) for name in _own_group_names(each)]


def dim_names_of(value: object) -> list[str]:
    """Return the names of dims that the description of a mesh may spell out. Any other value has none."""
    if not is_mesh(mesh := real_mesh_or_group(value)):
        return []
    root = mesh._get_root_mesh()
    return [*(mesh.mesh_dim_names or ()), *(root.mesh_dim_names or ()), *root._flatten_mapping]


def labels_of_dims(mesh: Any) -> list[str] | None:
    """Return the label of each dim's group, or None unless the coordinate is this rank's place in those groups."""
    labels = [distributed.labels().get(name, "") for name in _own_group_names(mesh)]
    if not all(labels) or [*map(distributed.place_in, labels)] != _coordinate(mesh):
        return None
    return labels


def describe(mesh: Any) -> str:
    """Return a mesh's description. It is made once, since each DTensor asks. See Note [Stored meshes]."""
    seen, groups = _seen_now(), group_names_of(mesh)
    known = seen.by_id.get(id(mesh))
    if known is None or known.mesh() is not mesh or known.groups != groups:
        forget = weakref.ref(mesh, functools.partial(seen.by_id.pop, id(mesh)))
        known = seen.by_id[id(mesh)] = _Description(forget, groups, _describe(mesh))
    seen.by_text[known.text] = mesh
    return known.text


def _seen_now() -> _Seen:
    global _seen
    if _seen.labels is not (labels := distributed.labels()):
        _seen = _Seen(labels)
    return _seen


def _describe(mesh: Any) -> str:
    root, labels = mesh._get_root_mesh(), distributed.labels()
    names = f" {mesh.mesh_dim_names}" if mesh.mesh_dim_names else ""
    text = f"{mesh.device_type} mesh {list(mesh.shape)}{names}, groups {[*map(labels.get, _own_group_names(mesh))]}"
    if root is not mesh:
        text += f", part {_digest(mesh._layout, describe(root))}"
    else:
        text += f", order {_digest(mesh._layout, _ranks(mesh), getattr(mesh, '_preserve_rank_order', False))}"
    # A redistribution over several dims is one collective if they were flattened.
    flattened = {name: [*map(labels.get, _own_group_names(flat))] for name, flat in root._flatten_mapping.items()}
    if flattened and root is mesh:
        text += f", flattened to {dict(sorted(flattened.items()))}"
    if mesh.device_type == "cuda":  # DTensor picks the cheapest collectives, and those within a host cost less
        text += f", {torch.cuda.device_count()} GPUs to a host"
    if type(mesh) is not dist.device_mesh.DeviceMesh or not vars(mesh).keys() <= _KNOWN:
        text += f", on rank {distributed.rank()}"
    return text if labels_of_dims(mesh) else f"{text}, at {_coordinate(mesh)}"


def _digest(*parts: object) -> str:
    return f"#{xxhash.xxh3_128_hexdigest(repr(parts).encode())}"


def _own_group_names(mesh: Any) -> list[str]:
    return getattr(mesh, GROUP_NAMES, [])


def _coordinate(mesh: Any) -> list[int] | None:
    coordinate = vars(mesh)["_coordinate_on_dim"]  # not by `get_coordinate`, which a compile watches
    return None if coordinate is None else list(coordinate)


def _ranks(mesh: Any) -> range | tuple[int, ...]:
    ranks = mesh._flatten_rank_map
    return range(len(ranks)) if ranks == tuple(range(len(ranks))) else ranks


def recipe_for(mesh: Any) -> Recipe:
    """Return what `find` needs if the process that loads it has no such mesh."""
    labels = [distributed.labels()[name] for name in _own_group_names(mesh)]
    root = mesh._root_mesh
    ranks = _ranks(mesh) if root is None else None
    attributes = {name: value for name, value in vars(mesh).items() if name == "_preserve_rank_order"}
    return Recipe(mesh.device_type, mesh._layout, mesh.mesh_dim_names, ranks, labels, root, attributes)


def find(description: str, recipe: Recipe) -> Any:
    """Return this rank's mesh with a description. Stored graphs call this. See Note [Stored meshes]."""
    if (mesh := _seen_now().by_text.get(description)) is not None:
        return mesh
    with torch.utils._python_dispatch._disable_current_modes():
        root = recipe.root
        ranks = torch.tensor(recipe.ranks, dtype=torch.int, device="cpu") if root is None else root._rank_map
        parts = {"_layout": recipe.layout, "_rank_map": ranks, "_root_mesh": root, "_init_backend": False}
        mesh = dist.device_mesh.DeviceMesh(recipe.device_type, mesh_dim_names=recipe.dim_names, **parts)
    vars(mesh).update(recipe.attributes, _dim_group_names=[*map(distributed.name_of, recipe.labels)])
    mesh._pg_registry.update({distributed.name_of(label): distributed.group_of(label) for label in recipe.labels})
    if describe(mesh) != description:
        raise LookupError(f"this process has no {description}")
    return mesh
