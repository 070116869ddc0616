"""The cost of a call once everything is compiled, against torch.compile, in a cold and in a warm process."""

import functools
import json
import sys

from benchmarks.harness import TOLERANCE, Bar, Result, child, summary

REPEATS = {"two_ops": 500, "llama": 3}


def main(folder, everything):
    result = Result()
    for name in REPEATS:
        for run in ("cold", "warm"):
            facts = child("steady", name, folder=folder / name)
            times = {tool: summary([1e6 * s for s in samples]) for tool, samples in facts["samples"].items()}
            result.rows += [{"case": f"{name}, {run}, µs", "tool": tool, **figures} for tool, figures in times.items()]
            result.bars.append(Bar(f"{name}, {run}: difference from eager", facts["difference"], TOLERANCE))
            rounds = zip(facts["samples"]["magicache"], facts["samples"]["torch_compile"], strict=True)
            ratio = summary([ours / theirs for ours, theirs in rounds])
            undecided = ratio["low"] <= 1 < ratio["high"]
            result.bars.append(Bar(f"{name}, {run}: times torch.compile's call", ratio["median"], 1, noisy=undecided))
    return result


def measure(name):
    import torch

    import magicache
    from benchmarks import models
    from benchmarks.timing import interleaved

    torch.set_grad_enabled(False)
    tools = {"magicache": functools.partial(magicache.compile, aot=True), "torch_compile": torch.compile}
    calls = {}
    for tool, wrap in {**tools, "eager": lambda model: model}.items():
        model, inputs = models.build(name, 12)
        calls[tool] = functools.partial(wrap(model), *inputs)
    difference = (models.tensor_of(calls["magicache"]()) - models.tensor_of(calls["eager"]())).abs().max().item()
    print(json.dumps({"samples": interleaved(calls, 300, REPEATS[name]), "difference": difference}))


if __name__ == "__main__":
    measure(sys.argv[1])
