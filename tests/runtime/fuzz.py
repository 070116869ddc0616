"""Random blocks that write, alias, detach and depend on sizes, compiled in pieces: cold, then warm in a new process.

python -m tests.runtime.fuzz [MODELS] [FIRST_SEED] [BACKEND]

Each model is called so that it needs several variants. All that a caller can see must be as under torch.compile, down
to which gradients are None. Where torch.compile's numbers or aliases differ from eager's, eager's are right too.
"""

import collections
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
x = self.norm(x)
x = F.gelu(x - self.total)
x = F.gelu(x * cache[1])
with torch.no_grad(): self.total[:2].lerp_(x[0, :2], 0.5)
self.total.data.mul_(0.5).add_(1)
x = F.batch_norm(x, cache[0], torch.ones(4), training=True)
cache[0].copy_(x[0])
kept.append(self.side(x))
x = x + Blind.apply(x, self.side(x))
x = x + torch.func.vmap(torch.sin)(x)
x = x + torch.func.grad(lambda y: y.sin().sum())(x)""".splitlines()
# What a block hands on beside its result. The backward of some gives NaN for a gradient of zeros.
SIDES = """self.side(x)
self.side(x).relu().mul(0).sqrt()
torch.special.entr(self.side(x).masked_fill(x > x.mean(), -1e9).softmax(-1))
checkpoint(self.side, x, use_reentrant=False)
Blind.apply(self.side(x), x)
self.side(x).t().t()
x.view(x.shape)
x""".splitlines()
# What becomes of it outside the block.
USES = """pass
kept.append(side)
kept.append(side.detach())
kept.append(side.data * 2)
kept.append(side.argmin(-1))
kept.append(side.long())
kept.append(side[0])
x = x + (side > 0.5)
x = x + torch.zeros_like(side)
x = x + side.new_ones(side.shape)
x = x.type_as(side).expand_as(side) * 2
x = x + side.sign()
x = x + side.detach() * side
x = x + Blind.apply(x, side)
x = x + blind(x, side)
x = x + checkpoint(lambda a, b: a * b.detach(), x, side, use_reentrant=False)
with torch.no_grad(): kept.append(side * 2)
with torch.no_grad(): cache[1].lerp_(side.mean(0), 0.1)""".splitlines()
BETWEEN = ["pass", "pass", "x = x * 1.5", "x = x.clone().mul_(2)", "kept.append(x)", "x = x[:, :]", "cache.add_(1)"]
BEFORE = ["pass", "pass", "x = F.gelu(self.first(x) - self.mean)", "x = F.gelu(self.first(x) - self.mean.view(1, 4))"]
AFTER = ["pass", "x = self.last(x)", "with torch.no_grad(): self.mean.lerp_(x.mean(0), 0.1)", "self.mean[1:].add_(1)"]
SOURCE = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.nn import functional as F
from tests.cases.cuts import Blind, blind

class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.linear, self.norm, self.gain, self.index = nn.Linear(4, 4), nn.BatchNorm1d(4), 0.5, {index}
        self.side = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, extra, cache, kept, scale):
        {steps}
        return x, extra, {side}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, range(3)))
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("mean", torch.zeros(4))
        if {is_tied}:
            self.blocks[2].linear.weight = self.blocks[0].linear.weight

    def forward(self, x, cache, scale):
        kept, extra = [], x
        {before}
        for block in self.blocks:
            x, extra, side = block(x, extra, cache, kept, scale)
            {use}
            {between}
        {last_use}
        {after}
        return x, extra, kept
"""
CALLS = [(2, 2.0, 0.5), (5, 2.0, 0.5), (3, 3.0, 0.25), (2, 4.0, 0.25)]  # rows, an argument, and one block's constant


def program(seed):
    """The model's class, its source, and how it is trained: not at all, or which results of how many calls count."""
    chance = random.Random(seed)
    steps = ["x = self.linear(x).sin() + x", *chance.choices(STEPS, k=chance.randint(1, 4))]
    options = {"side": SIDES, "use": USES, "last_use": USES, "between": BETWEEN, "before": BEFORE, "after": AFTER}
    choices = {name: chance.choice(lines) for name, lines in options.items()}
    choices |= {"index": chance.choice(["0", "index"]), "is_tied": chance.random() < 0.2}
    source = SOURCE.format(steps="\n        ".join(steps), **choices)
    module = sys.modules[f"generated_{seed}"] = types.ModuleType(f"generated_{seed}")
    exec(source, vars(module))
    training = (chance.choice([slice(None), slice(1), slice(2, 3)]), chance.choice([1, 1, 2]))
    return module.Net, source, training if chance.random() < 0.75 else None


def observe(build, training, compile_):
    """The results, gradients and buffers of each step, and which of the tensors share memory."""
    torch.manual_seed(0)
    model, cache, seen = build(), torch.zeros(2, 4), []
    compiled, (counted, calls) = compile_(model), training or (None, 1)
    for rows, scale, gain in CALLS:
        model.blocks[1].gain, x = gain, torch.randn(rows, 4, requires_grad=bool(training))
        cache, losses = cache.detach(), []
        model.zero_grad()
        for _ in range(calls):
            with torch.set_grad_enabled(bool(training)):
                results = pytree.tree_leaves(compiled(x, cache, scale))
            if training:
                losses += [result.square().mean() for result in results[counted] or results if result.requires_grad]
        if losses:
            sum(losses).backward()
        places = [tensor.untyped_storage().data_ptr() for tensor in (x, cache, *results)]
        seen += [tensor.detach().clone() for tensor in (*results, *model.buffers(), cache)]
        seen += [tensor.grad for tensor in (x, *model.parameters())]
        seen.append(torch.tensor([*map(places.index, places), *(result.requires_grad for result in results)]))
    return seen


def observe_or_none(*arguments):
    try:
        return observe(*arguments)
    except RuntimeError:  # such as a write to what its backward needs
        return None


def is_close(a, b):
    if a is None or b is None:
        return all(each is None or not each.any() for each in (a, b))
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-3, equal_nan=True)


def agree(first, second):
    """A gradient of zeros counts as None here."""
    return second is not None and len(first) == len(second) and all(map(is_close, first, second))


def judge(seed, backend, is_warm):
    build, source, training = program(seed)
    whole = observe_or_none(build, training, lambda model: torch.compile(model, backend=backend))
    torch.compiler.reset()
    if whole is None:
        return "invalid"
    before = magicache.stats()
    ours = observe_or_none(
        build, training, lambda m: magicache.compile(m, backend=backend, aot=True, split_blocks=True)
    )
    counts = {name: count - before[name] for name, count in magicache.stats().items()}
    if ours is None:
        return f"RAISES, trained as {training}\n{source}"
    has_same_nones = [each is None for each in ours] == [each is None for each in whole]
    if not (has_same_nones and (agree(ours, whole) or agree(ours, observe_or_none(build, training, lambda m: m)))):
        return f"WRONG, trained as {training}\n{source}"
    if counts["errors"] or (is_warm and not counts["hits"]):
        return f"FAULT\n{source}"
    return "right, in pieces" if counts["graph_misses"] + counts["graph_hits"] > counts["misses"] else "right"


def main(count=100, first=0, backend="aot_eager", stage=None):
    if stage:
        verdicts = collections.Counter()
        for seed in range(int(first), int(first) + int(count)):
            verdict = judge(seed, backend, stage == "warm")
            verdicts[verdict.partition("\n")[0].partition(", trained")[0]] += 1
            if verdict[0].isupper():
                print(f"{stage}, seed {seed}: {verdict}", flush=True)
        print(f"{stage}: {dict(verdicts)}")
        return any(verdict[0].isupper() for verdict in verdicts)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, str(count), str(first), backend]
        environment = os.environ | {"MAGICACHE_DIR": folder, "MAGICACHE_LOG": "error"}
        codes = [subprocess.run([*command, stage], env=environment).returncode for stage in ("cold", "warm")]
        return any(codes)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
