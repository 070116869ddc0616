"""Prints the graphs that Dynamo makes of every combination of model, wrapper, hook and way of compiling."""

import functools
import itertools
import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import magicache


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).sin()


class Breaking(nn.Linear):
    def forward(self, x):
        x = super().forward(x).cos()
        print(end="")
        return x * 2


class Decorated(nn.Linear):
    @torch.enable_grad()
    def forward(self, x):
        return super().forward(x).tanh()


def replaced_forward():
    model = Block(2, 2)
    model.forward = functools.partial(Block.forward, model)
    return model


def hooked(model):
    model.register_forward_pre_hook(lambda module, args: (args[0].exp(),))
    model.register_forward_hook(lambda module, args, output: output.neg())
    return model


def sharded(model):
    fully_shard(getattr(model, "_orig_mod", model), mesh=init_device_mesh("cpu", (1,)))
    return model


def in_place(model, **keywords):
    model.compile(**keywords)
    return model


def of_forward(model, **keywords):
    model.forward = torch.compile(model.forward, **keywords)
    return model


def of_call(model, **keywords):
    return torch.compile(model.__call__, **keywords)


MODELS = {cls.__name__: functools.partial(cls, 2, 2) for cls in (Block, Breaking, Decorated, nn.Linear)}
MODELS |= {"Sequential": lambda: nn.Sequential(Block(2, 2), nn.ReLU()), "replaced": replaced_forward}
STEPS = {"nothing": lambda model: model, "hooked": hooked, "checkpointed": checkpoint_wrapper, "sharded": sharded}
WAYS = {"wrapper": lambda model, **keywords: torch.compile(model, **keywords), "in place": in_place}
WAYS |= {"forward": of_forward, "call": of_call}
COMBINATIONS = [
    (model, before, way, after)
    for model, before, way, after in itertools.product(MODELS, STEPS, WAYS, ("nothing", "hooked", "sharded"))
    if after == "nothing" or (way != "call" and before != after)
]


def graphs_of(model, before, way, after):
    seen = []

    def backend(graph, inputs):
        calls = (node.target for node in graph.graph.nodes if node.op.startswith("call"))
        seen.append([getattr(target, "__name__", str(target)) for target in calls])
        return graph.forward

    torch.compiler.reset()
    try:
        STEPS[after](WAYS[way](STEPS[before](MODELS[model]()), backend=backend))(torch.ones(1, 2, requires_grad=True))
    except Exception as error:
        seen.append(type(error).__name__)
    return seen


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if sys.argv[1] == "magicache":
        magicache.install()
    chosen = COMBINATIONS[:: int(sys.argv[2])]
    print(json.dumps({" ".join(names): graphs_of(*names) for names in chosen}))
    dist.destroy_process_group()
