"""Edit or patch a random piece of a random model between two processes. The second must agree with eager."""

import random

import pytest

MODELS = 24
FUNCTIONS = ["sin", "cos", "tanh", "sigmoid", "relu", "abs"]
# Each piece is a module whose result depends on {f}, a function, or on {k}, a number, in another way.
PIECES = [
    "class {m}(nn.Module):\n def forward(self, x): return x.{f}() * {k}",
    "def {m}_help(x): return x.{f}() + {k}\nclass {m}(nn.Module):\n def forward(self, x): return {m}_help(x)",
    "{m}_K = {k}\n{m}_F = torch.{f}\nclass {m}(nn.Module):\n def forward(self, x): return {m}_F(x) * {m}_K",
    "class {m}(nn.Module):\n k = {k}\n @property\n def f(self): return torch.{f}\n"
    " def forward(self, x): return self.f(x) - self.k",
    "class {m}(nn.Module):\n def __init__(self):\n  super().__init__(); self.c = dict(k={k}, f='{f}')\n"
    " def forward(self, x): return getattr(x, self.c['f'])() * self.c['k']",
    "class {m}_B(nn.Linear):\n def forward(self, x, k={k}): return super().forward(x).{f}() * k\n"
    "class {m}({m}_B):\n def __init__(self): super().__init__(3, 3)\n def forward(self, x): return super().forward(x)",
    "def {m}_D(g):\n @functools.wraps(g)\n def w(*a): return g(*a) * {k}\n return w\n"
    "class {m}(nn.Module):\n @{m}_D\n def forward(self, x): return x.{f}()",
    "class {m}_P:\n def __call__(self, x): return self.f(x) * {k}\n @staticmethod\n def f(x): return x.{f}()\n"
    "class {m}(nn.Module):\n p = {m}_P()\n def forward(self, x): return self.p(x)",
    "class {m}(nn.Identity):\n def __init__(self):\n  super().__init__()\n"
    "  self.register_forward_hook(lambda m, a, y: y.{f}() * {k})",
    "class {m}_F(torch.autograd.Function):\n @staticmethod\n def forward(ctx, x): return x.{f}()\n"
    " @staticmethod\n def backward(ctx, g): return g * {k}\n"
    "class {m}(nn.Module):\n def forward(self, x): return {m}_F.apply(x)",
    "class {m}(nn.Module):\n def forward(self, x):\n  x = x.{f}()\n  print(end='')\n  return x * {k}",
    "{m}_p = functools.partial(torch.add, other={k})\n@functools.lru_cache\ndef {m}_c(): return torch.{f}\n"
    "class {m}(nn.Module):\n def forward(self, x): return {m}_p({m}_c()(x))",
    "@dataclasses.dataclass\nclass {m}_C:\n k: int = {k}\n def f(self, x): return x.{f}()\n"
    "class {m}(nn.Module):\n def forward(self, x): return {m}_C().f(x) * {m}_C().k",
    "class {m}_E(enum.Enum):\n K = {k}\n def f(self, x): return x.{f}() * self.value\n"
    "class {m}(nn.Module):\n def forward(self, x): return {m}_E.K.f(x)",
    "class {m}_N(typing.NamedTuple):\n x: object\n k: int = {k}\n def f(self): return self.x.{f}() * self.k\n"
    "class {m}(nn.Module):\n def forward(self, x): return {m}_N(x).f()",
    "@contextlib.contextmanager\ndef {m}_c(): yield {k}\ndef {m}_g(x): yield x.{f}()\n"
    "class {m}(nn.Module):\n def forward(self, x):\n  with {m}_c() as k: return sum({m}_g(x)) * k",
]
PATCHES = [
    "{m}.forward = lambda self, x: x.{f}() * {k}",
    "{m}.__call__ = lambda self, x: x.{f}() * {k}",
    "model[{i}].forward = lambda x: x.{f}() * {k}",
    "model[{i}].register_forward_pre_hook(lambda m, a: (a[0].{f}() * {k},))",
    "model[{i}] = nn.Sequential(model[{i}], nn.Softplus({k}))",
]
HEAD = """import contextlib, dataclasses, enum, functools, typing, torch, magicache
from torch import nn
from tests.support.inside import report, traced

def judge(model, name):
    if "torch._dynamo" in __import__("sys").modules:
        torch.compiler.reset()
    x, before = torch.randn(2, 3, requires_grad=True), traced()
    outputs = model(x), magicache.compile(model, backend="aot_eager")(x)
    results = [(y, *torch.autograd.grad(y.sum(), x)) for y in outputs]
    report(right=all(torch.allclose(a, b, atol=1e-5) for a, b in zip(*results)), traced=traced() > before)
"""


def scripts(seed):
    chance = random.Random(seed)
    before, after = [HEAD], [HEAD]
    for number in range(MODELS):
        kinds = [PIECES[(seed + number) % len(PIECES)], *chance.choices(PIECES, k=chance.randint(0, 2))]
        pieces = [
            {"m": f"M{number}_{i}", "f": chance.choice(FUNCTIONS), "k": chance.randint(2, 5)} for i in range(len(kinds))
        ]
        edited, index, patch = [dict(piece) for piece in pieces], 0, ""
        if number >= len(PIECES):
            index = chance.randrange(len(pieces))
            patch = chance.choice(PATCHES).format(**pieces[index] | {"i": index, "k": 7})
        elif chance.random() < 0.5:
            edited[index]["k"] += 4
        else:
            edited[index]["f"] = chance.choice([f for f in FUNCTIONS if f != pieces[index]["f"]])
        for script, chosen, last in ((before, pieces, ""), (after, edited, patch)):
            script += [kind.format(**piece) for kind, piece in zip(kinds, chosen, strict=True)]
            script += [f"class Root{number}(nn.Sequential): pass"]
            script += [
                f"model = Root{number}({', '.join(p['m'] + '()' for p in chosen)})",
                last,
                f"judge(model, {number})",
            ]
    return "\n".join(before), "\n".join(after)


@pytest.mark.parametrize(
    "seed", [pytest.param(0, marks=pytest.mark.slow), *(pytest.param(n, marks=pytest.mark.long) for n in (1, 2, 3))]
)
def test_a_random_edit_or_patch_is_never_served_stale(project, seed):
    runs = []
    before, after = scripts(seed)
    for text in (before, after, before):
        (project.folder / "main.py").write_text(text)
        runs.append(project.run("main.py").reports)
    assert [[number for number, report in enumerate(run) if not report["right"]] for run in runs] == [[], [], []]
    assert [len(run) for run in runs] == [MODELS] * 3
    assert [number for number, report in enumerate(runs[2]) if report["traced"]] == []
