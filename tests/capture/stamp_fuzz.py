"""Random blocks and loops that share state. Stamping them out must give the graph and the premises of a whole trace.

python -m tests.capture.stamp_fuzz [MODELS] [FIRST_SEED]
"""

import collections
import os
import random
import sys
import tempfile
import types

import torch

from tests.capture.stamps import compare

# What a block, or a method that it calls, does. Most lines of a model are harmless, so that blocks do get stamped out.
HARMLESS = """x = x + self.linear(x).tanh()
x = x * self.gain + self.total
x = x * shared.gain
x = x + mask
x = x + own.bias
x = x + shared.linear(x)
x = x.t().contiguous().t()
x = torch.cat(x.chunk(2, -1)[::-1], -1)
x = x / x.shape[0]
x = x * 2 if self.training else x
x = x * 2 if x.requires_grad else x
x = x * len(self.sizes) + self.sizes[0]
x = self.activation(x)
x = x + cache.update(x, self.index).sum(0)
x = checkpoint(self.linear, x, use_reentrant=False)
with torch.no_grad(): self.total.add_(x.mean(0))
x = sum(part(x) for part in self.parts)""".splitlines()
TRICKY = """x = x * self.index
x = x * 2 if self.index == 3 else x
x = x + cache.layers[self.index].keys.sum(0)
x = x + cache.layers[0].keys.sum(0)
x = x + cache.get(self.index).sum(0)
x = x + shared.first
x = x + shared.weight
x = x * 2 if self is shared.chosen else x
x = x * 2 if x is shared.first else x
x = x * len(shared.seen)
shared.seen.append(x)
shared.gain += 1
shared.first = x
shared.is_on = True; x = x * 2 if cache.asks(shared, self.index) else x; shared.is_on = False
self.gain = 3
own.bias = x
x = x * GAIN
x = x * Shared.factor
x = x.clone(); x.unsqueeze_(0); x = x[0]
with torch.autocast("cpu", torch.bfloat16): x = self.linear(x).float()
x = x * mask.dim()
x = x + shared.later()""".splitlines()
BETWEEN = """shared.gain = 3
shared.first = x
shared.seen.append(x)
shared.chosen = block
shared.weight = block.linear.bias
shared.is_on = True
block.gain = 2
block.sizes.append(1)
GAIN = 5
mask = mask * 2
mask = x
mask.unsqueeze_(0); mask.squeeze_(0)
x = x.detach()
x = x.t().contiguous().t()
cache.layers[4].keys = x
captured = x""".splitlines()
CHANGES = """blocks[3].gain = 0.25
blocks[2].eval()
blocks[3].linear.weight = blocks[1].linear.weight
blocks[2].activation = torch.cos
blocks[4].sizes = [2]
blocks[1].requires_grad_(False)
blocks[2].parts = blocks[0].parts
shared.linear = blocks[0].linear
shared.linear = blocks[3].linear
shared.chosen = blocks[2]
shared.weight = blocks[0].linear.bias
shared.weight = blocks[3].linear.bias
owns[3] = owns[0]
owns[2].bias = shared.weight
cache.layers[2].keys = torch.randn(5, 4)""".splitlines()
SOURCE = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from tests.cases.stamps import Holder

GAIN = 2

class Shared(Holder):
    factor = 3

class Cache(Holder):
    def update(self, new, index):
        self.layers[index].keys = torch.cat([self.layers[index].keys, new.view(-1, 4)])
        return self.layers[index].keys

    def get(self, index):
        return self.layers[index].keys

    def asks(self, shared, index):
        return index == 3 and shared.is_on

class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.linear, self.gain, self.index, self.sizes = nn.Linear(4, 4), 0.5, index, [1]
        self.activation, self.parts = torch.sin, nn.ModuleList([nn.Tanh(), nn.Linear(4, 4)])
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, mask, own, shared, cache):
        {outer}
        return self.inner(x, mask, own, shared, cache).sin()

    def inner(self, x, mask, own, shared, cache):
        {inner}
        return x

class Net(nn.Module):
    def forward(self, x, owns, shared, cache):
        global GAIN
        x = captured = shared.first = self.first(x).sin()
        mask, shared.later = x.detach().cos(), lambda: captured
        for index, (block, own) in enumerate(zip(self.blocks, owns)):
            if index == {when}:
                {between}
            x = block(x, mask, own, shared, cache)
        GAIN, shared.later = 2, None
        return x

def program(compile):
    model = Net()
    model.first, model.blocks = nn.Linear(4, 4), (blocks := nn.ModuleList(map(Block, range(5))))
    owns = [Holder(bias=torch.randn(4)) for _ in blocks]
    shared = Shared(gain=2, linear=nn.Linear(4, 4), weight=torch.randn(4), chosen=model, seen=[], is_on=False)
    cache = Cache(layers=[Holder(keys=torch.randn(2, 4)) for _ in blocks])
    {change}
    with torch.set_grad_enabled({is_training}):
        return compile(model)(torch.randn(3, 4), owns, shared, cache)
"""


def program(seed):
    chance = random.Random(seed)

    def lines(count):
        picked = (chance.choice(TRICKY if chance.random() < 0.25 else HARMLESS) for _ in range(count))
        return "\n        ".join(picked)

    source = SOURCE.format(
        outer=lines(chance.randint(1, 2)),
        inner=lines(chance.randint(1, 3)),
        when=chance.randrange(5),
        between=chance.choice(BETWEEN) if chance.random() < 0.7 else "pass",
        change=chance.choice(CHANGES) if chance.random() < 0.7 else "pass",
        is_training=chance.random() < 0.5,
    )
    module = sys.modules[f"generated_{seed}"] = types.ModuleType(f"generated_{seed}")
    exec(source, vars(module))
    return module.program, source


def judge(seed):
    function, source = program(seed)
    try:
        function(lambda model: model)
    except RuntimeError:
        return "invalid"
    found = compare(f"seed {seed}", function)
    if faults := found["faults"]:
        return f"WRONG\n{faults}\n{source[source.index('    def forward') :]}"
    return "right, with stamps" if found["stamped"] else "right"


def main(count=300, first=0):
    verdicts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"MAGICACHE_DIR": folder, "MAGICACHE_LOG": "error"}
        torch._dynamo.config.accumulated_recompile_limit = sys.maxsize
        for seed in range(int(first), int(first) + int(count)):
            verdict = judge(seed)
            verdicts[verdict.partition("\n")[0]] += 1
            if verdict[0].isupper():
                print(f"seed {seed}: {verdict}", flush=True)
    print(dict(verdicts))
    return "WRONG" in verdicts or "right, with stamps" not in verdicts


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
