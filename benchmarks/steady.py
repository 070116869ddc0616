"""The cost of a call once everything is compiled, against torch.compile, in a cold and in a warm process."""

import functools
import json
import sys

from benchmarks.harness import TOLERANCE, Bar, Result, child, summary

REPEATS = {"two_ops": 500, "llama": 3, "plain": 3}


def main(folder, everything):
    result = Result()
    for name in ("two_ops", "llama"):
        for run in ("cold", "warm"):
            compare(result, f"{name}, {run}", name, "inference", folder / name)
    return result


def compare(result, title, name, task, folder, **settings):
    facts = child("steady", name, task, folder=folder, **settings)
    times = {tool: summary([1e6 * s for s in samples]) for tool, samples in facts["samples"].items()}
    result.rows += [{"case": f"{title}, µs", "tool": tool, **figures} for tool, figures in times.items()]
    result.bars.append(Bar(f"{title}: difference from eager", facts["difference"], TOLERANCE))
    rounds = zip(facts["samples"]["magicache"], facts["samples"]["torch_compile"], strict=True)
    ratio = summary([ours / theirs for ours, theirs in rounds])
    undecided = ratio["low"] <= 1 < ratio["high"]
    result.bars.append(Bar(f"{title}: times torch.compile's call", ratio["median"], 1, noisy=undecided))


def measure(name, task):
    import torch

    import magicache
    from benchmarks import models
    from benchmarks.timing import interleaved

    def step(call, model, inputs):
        output = models.tensor_of(call(*inputs))
        if train:
            model.zero_grad()
            output.square().mean().backward()
        return output

    torch.set_grad_enabled(train := task == "training")
    tools = {"magicache": functools.partial(magicache.compile, aot=True), "torch_compile": torch.compile}
    calls = {}
    for tool, wrap in {**tools, "eager": lambda model: model}.items():
        model, inputs = models.build(name, 12, train)
        calls[tool] = functools.partial(step, wrap(model), model, inputs)
    difference = (calls["magicache"]() - calls["eager"]()).abs().cpu().max().item()
    print(json.dumps({"samples": interleaved(calls, 300, REPEATS[name]), "difference": difference}))


if __name__ == "__main__":
    measure(*sys.argv[1:])
