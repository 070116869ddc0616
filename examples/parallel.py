"""Ways to spread the model over ranks. Each takes the model and the device type, and gives a Layout."""

from dataclasses import dataclass

import torch.distributed as dist
from llama import Experts
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils.parametrize import register_parametrization


@dataclass
class Layout:
    model: nn.Module
    data: DeviceMesh | None  # the ranks that see different data; None if all see the same
    averages: bool = False  # gradients are averaged over those ranks, not summed
    dtensor_inputs: bool = False
    hooks: bool = False  # parameters are gathered by hooks, which break a graph, so blocks are compiled


class Gather(nn.Module):
    """SimpleFSDP: reading a parameter gathers it, inside the graph, and its backward reduces the gradient."""

    def __init__(self, local):
        super().__init__()
        self.local = local

    def forward(self, shard):
        dims = shard.device_mesh.ndim
        whole = shard.redistribute(placements=[Replicate()] * dims)
        return whole.to_local(grad_placements=[Partial()] * dims) if self.local else whole


def _line(device):
    return init_device_mesh(device, (dist.get_world_size(),))


def _grid(device, names):
    return init_device_mesh(device, (dist.get_world_size() // 2, 2), mesh_dim_names=names)


def _spread(model, mesh, placements, local=True):
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            is_expert = isinstance(module, Experts)
            spread = distribute_tensor(parameter.detach(), mesh, [Shard(0)] if is_expert else placements)
            setattr(module, name, nn.Parameter(spread))
            if not is_expert:
                register_parametrization(module, name, Gather(local), unsafe=True)
    return model


def _fully_shard(model, mesh):
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _split_layers(model, mesh):
    plan = {f"attention.{name}": ColwiseParallel() for name in ("wq", "wk", "wv")}
    plan |= {f"feed_forward.{name}": ColwiseParallel() for name in ("gate", "up")}
    plan |= {"attention.wo": RowwiseParallel(), "feed_forward.down": RowwiseParallel()}
    for block in model.blocks:
        parallelize_module(block, mesh, plan)
    return model


def simple_fsdp(model, device):
    return Layout(_spread(model, mesh := _line(device), [Shard(0)]), mesh)


def simple_replicate(model, device):
    return Layout(_spread(model, mesh := _line(device), [Replicate()]), mesh)


def simple_hsdp(model, device):
    return Layout(_spread(model, _grid(device, ("replicate", "shard")), [Replicate(), Shard(0)]), _line(device))


def full_dtensor(model, device):
    mesh = _line(device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, distribute_tensor(buffer, mesh, [Replicate()]))
    return Layout(_spread(model, mesh, [Shard(0)], local=False), mesh, dtensor_inputs=True)


def ddp(model, device):
    return Layout(nn.parallel.DistributedDataParallel(model), _line(device), averages=True)


def fsdp2(model, device):
    return Layout(_fully_shard(model, mesh := _line(device)), mesh, averages=True, hooks=True)


def fsdp2_hsdp(model, device):
    return Layout(_fully_shard(model, _grid(device, ("replicate", "shard"))), _line(device), averages=True, hooks=True)


def tensor(model, device):
    return Layout(_split_layers(model, _line(device)), None)


def tensor_fsdp2(model, device):
    mesh = _grid(device, ("data", "tensor"))
    model = _fully_shard(_split_layers(model, mesh["tensor"]), mesh["data"])
    return Layout(model, mesh["data"], averages=True, hooks=True)


def expert(model, device):
    mesh = _line(device)
    for block in model.blocks:
        block.feed_forward.mesh = mesh
    return Layout(_spread(model, mesh, [Replicate()]), mesh)


_ALL = (simple_fsdp, simple_replicate, simple_hsdp, full_dtensor, ddp, fsdp2, fsdp2_hsdp, tensor, tensor_fsdp2, expert)
MODES = {mode.__name__.replace("_", "-"): mode for mode in _ALL}
