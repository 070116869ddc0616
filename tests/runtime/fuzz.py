"""Random blocks that write, alias and depend on sizes, compiled in pieces: cold, and then warm in a new process.

python -m tests.runtime.fuzz [MODELS] [FIRST_SEED] [BACKEND]

Each model is called so that it needs several variants. All that a caller can see must be as in eager, or else as
under torch.compile.
"""

import os
import random
import subprocess
import sys
import tempfile
import types

import torch
from torch.utils import _pytree as pytree

import magicache

STEPS = """x = x + self.linear(x).tanh()
x = self.linear(x) * self.gain
x = (x * 1).add_(self.gain)
x = x.transpose(0, 1).contiguous().transpose(0, 1)
x = x.view(-1, 2, 2).sum(1).repeat(1, 2) if x.is_contiguous() else x * 2
self.total.add_(x.detach().mean(0))
x = x + self.total
cache[self.index % 2].copy_(x.detach()[0])
x = x + cache[0]
cache.mul_(0.5)
extra = x[:, :2]
extra = x.detach()
extra = extra * 2
x = x + extra.sum()
x = x + extra.shape[-1]
kept.append(x)
kept.append(x[0])
kept.append(cache[1])
x = x * x.shape[0]
x = x * scale
x = x / 2 if x.shape[0] > 3 else x + 1
x = torch.cat([x, x])[: x.shape[0]]
x = checkpoint(self.linear, x, use_reentrant=False)
with torch.no_grad(): extra = self.linear(x)
with torch.autocast("cpu", torch.bfloat16): x = x + (x * 2).float()
x = x.unsqueeze(0).expand(2, -1, -1)[1]
x = x.clone(); x[0] = 0
x = x.clone(); kept.append(x[:, 1:]); x.mul_(2)
x = x.as_strided(x.shape, x.stride())
x = self.norm(x)""".splitlines()
BETWEEN = ["pass", "pass", "x = x * 1.5", "x = x.clone().mul_(2)", "kept.append(x)", "x = x[:, :]", "cache.add_(1)"]
SOURCE = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.linear, self.norm, self.gain, self.index = nn.Linear(4, 4), nn.BatchNorm1d(4), 0.5, {index}
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, extra, cache, kept, scale):
        {steps}
        return x, extra

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, range(3)))
        if {is_tied}:
            self.blocks[2].linear.weight = self.blocks[0].linear.weight

    def forward(self, x, cache, scale):
        kept, extra = [], x
        for block in self.blocks:
            x, extra = block(x, extra, cache, kept, scale)
            {between}
        return x, extra, kept
"""
CALLS = [(2, 2.0, 0.5), (5, 2.0, 0.5), (3, 3.0, 0.25), (2, 4.0, 0.25)]  # rows, an argument, and one block's constant


def program(seed):
    chance = random.Random(seed)
    steps = ["x = self.linear(x).sin() + x", *chance.choices(STEPS, k=chance.randint(2, 5))]
    choices = {"index": chance.choice(["0", "index"]), "is_tied": chance.random() < 0.2}
    source = SOURCE.format(steps="\n        ".join(steps), between=chance.choice(BETWEEN), **choices)
    module = sys.modules[f"generated_{seed}"] = types.ModuleType(f"generated_{seed}")
    exec(source, vars(module))
    return module.Net, source, chance.random() < 0.5


def observe(build, trains, compile_):
    """The results, gradients and buffers of each call, and which of the tensors share memory."""
    torch.manual_seed(0)
    model, cache, seen = build(), torch.zeros(2, 4), []
    compiled = compile_(model)
    for rows, scale, gain in CALLS:
        model.blocks[1].gain, x = gain, torch.randn(rows, 4, requires_grad=trains)
        with torch.set_grad_enabled(trains):
            results = pytree.tree_leaves(compiled(x, cache, scale))
        if trains:
            sum(result.square().mean() for result in results).backward()
        places = [tensor.untyped_storage().data_ptr() for tensor in (x, cache, *results)]
        gradients = [tensor.grad for tensor in (x, *model.parameters()) if tensor.grad is not None]
        seen += [tensor.detach().clone() for tensor in (*results, *gradients, *model.buffers(), cache)]
        seen.append(torch.tensor([*map(places.index, places), *(result.requires_grad for result in results)]))
    return seen


def agree(first, second):
    return [each.shape for each in first] == [each.shape for each in second] and all(
        torch.allclose(a, b, rtol=1e-3, atol=1e-3, equal_nan=True) for a, b in zip(first, second, strict=True)
    )


def judge(seed, backend, is_warm):
    build, source, trains = program(seed)
    try:
        eager = observe(build, trains, lambda model: model)
    except RuntimeError:  # such as a write to what its backward needs
        return "invalid"
    before = magicache.stats()
    ours = observe(build, trains, lambda model: magicache.compile(model, backend=backend, aot=True, split_blocks=True))
    counts = {name: count - before[name] for name, count in magicache.stats().items()}
    if not (agree(ours, eager) or agree(ours, observe(build, trains, lambda m: torch.compile(m, backend=backend)))):
        return f"WRONG\n{source}"
    return "FAULT" if counts["errors"] or (is_warm and not counts["hits"]) else "right"


def main(count=100, first=0, backend="aot_eager", stage=None):
    if stage:
        verdicts = {seed: judge(seed, backend, stage == "warm") for seed in range(int(first), int(first) + int(count))}
        faults = [f"{stage}, seed {seed}: {verdict}" for seed, verdict in verdicts.items() if verdict[0].isupper()]
        print(*faults, f"{stage}: {[*verdicts.values()].count('right')} of {count} are valid and right", sep="\n")
        return bool(faults)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, str(count), str(first), backend]
        environment = os.environ | {"MAGICACHE_DIR": folder, "MAGICACHE_LOG": "error"}
        return any(subprocess.run([*command, stage], env=environment).returncode for stage in ("cold", "warm"))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
