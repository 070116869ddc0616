"""The cost of a call once everything is compiled, against torch.compile, in a cold and in a warm process."""

import functools
import json
import sys

from benchmarks.harness import IS_DOUBLE, TOLERANCE, Bar, Result, child, summary

REPEATS = {"two_ops": 500, "llama": 3, "plain": 3, "decoder": 3, "many_shapes": 1, "big_dict": 50}
SHAPES, ITEMS = 200, 10_000


def main(folder, everything):
    result = Result()
    for name in ("two_ops", "llama", "many_shapes", "big_dict"):
        for run in ("cold", "warm"):
            compare(result, f"{name}, {run}", name, "inference", folder / name)
    return result


def compare(result, title, name, task, folder, **settings):
    facts = child("steady", name, task, folder=folder, **settings)
    times = {tool: summary([1e6 * s for s in samples]) for tool, samples in facts["samples"].items()}
    result.rows += [{"case": f"{title}, µs", "tool": tool, **figures} for tool, figures in times.items()]
    if not IS_DOUBLE:  # which computes no numbers
        result.bars.append(Bar(f"{title}: difference from eager", facts["difference"], TOLERANCE))
    rounds = zip(facts["samples"]["magicache"], facts["samples"]["torch_compile"], strict=True)
    ratio = summary([ours / theirs for ours, theirs in rounds])
    undecided = ratio["low"] <= 1 < ratio["high"]
    result.bars.append(Bar(f"{title}: times torch.compile's call", ratio["median"], 1, noisy=undecided))


def many_shapes(wrap):
    """A sample is one call for each shape."""
    import torch._dynamo

    torch._dynamo.config.recompile_limit = SHAPES
    function, inputs = wrap(_copy(lambda x: x + 1)), [torch.ones(size) for size in range(1, SHAPES + 1)]
    return lambda: [function(x) for x in inputs][-1]


def big_dict(wrap):
    import torch

    function = wrap(_copy(lambda x, table: x + 1 if table else x))
    return functools.partial(function, torch.ones(8), {f"item {n}": n for n in range(ITEMS)})


def _copy(function):
    """torch keeps variants on the code, so each tool gets its own."""
    function.__code__ = function.__code__.replace()
    return function


CHECKS = {"many_shapes": many_shapes, "big_dict": big_dict}  # they time the checks, and compile no kernel


def measure(name, task):
    import torch

    import magicache
    from benchmarks import models
    from benchmarks.timing import interleaved

    def step(call, model, inputs):
        if train:
            model.zero_grad()
        output = models.tensor_of(call(*inputs))
        if train:
            output.square().mean().backward()
        return output

    torch.set_grad_enabled(train := task == "training")
    tools = {"magicache": functools.partial(magicache.compile, aot=True), "torch_compile": torch.compile}
    calls = {}
    for tool, wrap in {**tools, "eager": lambda model, **_: model}.items():
        if name in CHECKS:
            calls[tool] = CHECKS[name](functools.partial(wrap, backend="eager", dynamic=False))
            continue
        model, inputs = models.build(name, 12, train)
        calls[tool] = functools.partial(step, wrap(model, mode=models.mode_of(model)), model, inputs)
    difference = (calls["magicache"]() - calls["eager"]()).abs().cpu().max().item()
    print(json.dumps({"samples": interleaved(calls, 300, REPEATS[name]), "difference": difference}))


if __name__ == "__main__":
    measure(*sys.argv[1:])
