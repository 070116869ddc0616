"""Ranks and process groups. Nothing here communicates.

Note [Group labels]
torch names a process group by a counter, and a graph holds that name. What is stored holds a label in its place, which
says how the group is laid out and not who is in it. So it means the same on each rank:

    all_reduce(x, "sum", "3")                                     # as rank 0 compiled it, for ranks 0 and 4
    all_reduce(x, "sum", name_of("nccl group of 2, 4 apart"))     # as it is stored; rank 1 gets that of ranks 1 and 5

A rank's groups with the same backend and layout are numbered in the order in which they were made. The fingerprint of a
group or a mesh has its labels, so a load binds the very groups that a fresh trace would take from those objects.
"""

from __future__ import annotations

import collections
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash

_MOST_RANKS_LISTED = 8


class Question(NamedTuple):
    """Something that a compile has asked about this rank. See Note [What tells ranks apart]."""

    group: str  # its label
    size: int | None = None  # of a dim that is split over the group; None asks for this rank's place in it


class _Labels(NamedTuple):
    groups: list[weakref.ref[Any]]
    by_name: dict[str, str]
    names: dict[str, str]  # by label


_known = _Labels([], {}, {})


def has_ranks() -> bool:
    """Say whether this process is a rank of a distributed job."""
    return dist.is_available() and dist.is_initialized()


def rank() -> str:
    """Return this process's rank and the world size, as in "0 of 8", or an empty string outside a job."""
    return f"{dist.get_rank()} of {dist.get_world_size()}" if has_ranks() else ""


def labels() -> dict[str, str]:
    """Return the label of each group that this rank is in, by its name. See Note [Group labels].

    The result is the same object for as long as the groups stay the same.
    """
    global _known
    groups = dist.distributed_c10d._world.pg_names if has_ranks() else {}
    if [group() for group in _known.groups] != list(groups):
        by_name, alike = {}, collections.Counter[str]()
        for group, name in groups.items():
            label = f"{dist.get_backend(group)} group of {_spacing(dist.get_process_group_ranks(group))}"
            alike[label] += 1
            by_name[name] = label if alike[label] == 1 else f"{label} (no. {alike[label]})"
        _known = _Labels([*map(weakref.ref, groups)], by_name, {label: name for name, label in by_name.items()})
    return _known.by_name


def _spacing(ranks: list[int]) -> str:
    """Say how many ranks there are and how far apart, but not where they start."""
    first, step = ranks[0], ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if ranks == list(range(first, first + step * len(ranks), step)):
        return f"{len(ranks)}" if step == 1 else f"{len(ranks)}, {step} apart"
    offsets = str([each - first for each in ranks])
    is_short = len(ranks) <= _MOST_RANKS_LISTED
    return f"{len(ranks)} at {offsets if is_short else '#' + xxhash.xxh3_128_hexdigest(offsets.encode())}"


def name_of(label: str) -> str:
    """Return this process's name for the group with this label. Stored graphs call this."""
    labels()
    return _known.names[label]


def group_of(label: str) -> Any:
    """Return the process group with this label."""
    return dist.distributed_c10d._resolve_process_group(name_of(label))


def labels_for(names: str | list[str]) -> str:
    """Return the label for a group's name, or those for a list of names."""
    return str([*map(labels().get, names)] if isinstance(names, list) else labels().get(names))


def default_label() -> str:
    """Return the label of the group that has all ranks."""
    return next(iter(labels().values()), "none")


def place_in(label: str) -> int:
    """Return this process's rank within the group that has this label."""
    return dist.get_rank(group_of(label))


def answer(label: str, size: int | None) -> int:
    """Answer a Question: return this rank's place in a group, or the length of its shard of a dim of `size`."""
    if size is None:
        return place_in(label)
    longest = -(-size // group_of(label).size())
    return max(0, min(longest, size - longest * place_in(label)))


def job(needed: dict[str, list[str]]) -> dict[str, str]:
    """Return the backend and the size of the job, and this rank's `groups`."""
    return {"default group": default_label()} | groups(needed)


def groups(needed: dict[str, list[str]]) -> dict[str, str]:
    """Return which of the needed `groups` this rank has, and what the needed `names` stand for."""
    known = labels()
    found = {label: "there" if label in known.values() else "missing" for label in needed["groups"]}
    return found | {f"group {name!r}": known.get(name, "missing") for name in needed["names"]}


def all_groups() -> dict[str, str]:
    """Return this process's rank, and the name, the label and the first rank of each of its groups."""
    firsts = {name: dist.get_global_rank(group_of(label), 0) for name, label in labels().items()}
    return {"rank": rank()} | {name: f"{label}, from rank {firsts[name]}" for name, label in labels().items()}


def is_group(value: object) -> bool:
    return dist.is_available() and isinstance(value, dist.ProcessGroup)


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
