"""Run one rank of a job alone: torchrun starts only that rank, and its process groups communicate nothing."""

from __future__ import annotations

import functools
import importlib
import inspect
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from magicache.startup.import_hook import after_import
from magicache.torch_compat.protocols import Function

_LAUNCHER = "torch.distributed.launcher.api"


@functools.cache
def stand_for_one_rank(on_group: Callable[[list[int]], None]) -> None:
    """Make this process the rank that RANK and WORLD_SIZE name. `on_group` gets the ranks of each of its groups."""
    c10d = dist.distributed_c10d
    c10d.rendezvous = _meet_nobody
    c10d._store_based_barrier = lambda *args, **kwargs: None
    c10d._new_process_group_helper = functools.partial(_new_fake_group, c10d._new_process_group_helper, on_group)
    dist.ProcessGroup.name = dist.ProcessGroup._get_backend_name = _name_of_real_backend
    _keep_ddp_from_reducing()
    if _LAUNCHER in sys.modules:
        _replace_agent()
    else:
        after_import(_LAUNCHER, _replace_agent)


def _meet_nobody(url: str, rank: int = -1, world_size: int = -1, **unused: object) -> Iterator[tuple[Any, int, int]]:
    rank = rank if rank >= 0 else int(os.environ["RANK"])
    yield dist.HashStore(), rank, world_size if world_size > 0 else int(os.environ["WORLD_SIZE"])


def _new_fake_group(new_group: Function, on_group: Callable[[list[int]], None], *args: Any, **kwargs: Any) -> Any:
    """Make a fake group that has the name of the backend that was asked for, so that the program sees the real job."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # this registers the backend
    asked = inspect.signature(new_group).bind(*args, **kwargs).arguments
    group, store = new_group(**asked | {"backend": dist.Backend.FAKE, "backend_options": None, "device_id": None})
    if store is not None:  # else this rank is not in the group
        world = dist.distributed_c10d._world
        world.pg_map[group] = (asked["backend"], store)
        world.pg_backend_config[group] = str(dist.BackendConfig(asked["backend"]))
        on_group(asked["global_ranks_in_group"])
    return group, store


def _name_of_real_backend(group: Any) -> str:
    """Return what the real group would call its backend, which compiled code may take for a constant."""
    backends = set(dist.BackendConfig(dist.get_backend(group)).get_device_backend_map().values())
    if len(backends) > 1:
        return "nccl" if "nccl" in backends else "gloo"
    return str(dist.Backend.backend_type_map[backends.pop()].name.lower())


def _keep_ddp_from_reducing() -> None:
    """Have DDP keep each rank's own gradients, since it fails on what a fake group returns for an all-reduce."""
    ddp = torch.nn.parallel.DistributedDataParallel
    initialize, register = ddp.__init__, ddp.register_comm_hook

    @functools.wraps(initialize)
    def initialize_with_hook(self: Any, *args: Any, **kwargs: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

        initialize(self, *args, **kwargs)
        register(self, None, noop_hook)

    ddp.__init__ = initialize_with_hook
    ddp.register_comm_hook = lambda self, state, hook: None  # DDP takes only one


def _replace_agent() -> None:
    sys.modules[_LAUNCHER].launch_agent = _start_one_rank  # type: ignore[attr-defined]


def _start_one_rank(config: Any, program: Any, arguments: list[Any], **unused: object) -> dict[int, Any]:
    """Take the place of torchrun's agent, which would wait for the job's other nodes."""
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    node, local_rank = divmod(rank, config.nproc_per_node)
    variables = {
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": config.nproc_per_node,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": math.ceil(world_size / config.nproc_per_node),
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "ROLE_NAME": config.role,
        "TORCHELASTIC_RUN_ID": config.run_id or "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    if callable(program):
        return {local_rank: program(*arguments)}
    words = [str(word).replace("${local_rank}", str(local_rank)) for word in arguments]
    if code := subprocess.call([program, *words]):
        sys.exit(code if code > 0 else 128 - code)
    return {}
