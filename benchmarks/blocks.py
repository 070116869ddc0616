"""What `split_blocks` saves in a deep model, beside the whole graph and torch's two ways to compile a block once."""

import statistics
import sys

from benchmarks.edit import LAYERS, Bench
from benchmarks.harness import LONG, Result

SHALLOW, DEEP, DEEPEST = 4, 32, 80
HEADS = ("logits.tanh()", "logits.sin()", "logits.cos()")


def median(bench, tool, change, run, turns=3):
    """The median seconds of `run(turn)`, which are also added to the result as a row."""
    runs = [run(0)]
    runs += [run(turn) for turn in range(1, turns) if runs[0]["seconds"] < LONG]
    row = {"case": bench.case, "tool": tool, "run": change, "runs": len(runs)}
    row["seconds"] = statistics.median(facts["seconds"] for facts in runs)
    row["difference"] = max(facts["difference"] for facts in runs)
    bench.result.rows.append(row)
    print(row, file=sys.stderr, flush=True)
    return row["seconds"]


def cold(bench, tool):
    """Each run has caches and a remote of its own, which are empty."""
    return median(bench, tool, "cold", lambda turn: bench.run(tool, machine=f"cold-{turn}", shares=False))


def after_an_edit(bench, tool):
    def run_with(head):
        bench.source["head"] = head
        return bench.run(tool)

    median(bench, tool, "cold", lambda turn: run_with("logits.relu()"), turns=1)
    return median(bench, tool, "head", lambda turn: run_with(HEADS[turn]), turns=len(HEADS))


def deepest(folder, result, task, model):
    bench = Bench(folder, result, task, DEEPEST, "pieces", model)
    shallow = Bench(folder, result, task, SHALLOW, "pieces", model)
    at_four, ours = cold(shallow, "pieces"), cold(bench, "pieces")
    bench.bar(f"cold, over that at {SHALLOW} layers", ours / at_four, 1.25)
    bench.bar("cold, times faster", cold(bench, "torch") / ours, 8 if task == "training" else 4, at_least=True)
    if model == "llama":
        regions, layers = (cold(bench, tool) for tool in ("torch with regions", "torch by layer"))
        bench.bar("cold, times faster than nested_compile_region", regions / ours, 1.5, at_least=True)
        bench.bar("cold, over a compile of each layer", ours / layers, 1.5)
        bench.later("both", machine="cold-0")


def edited(folder, result, task):
    bench = Bench(folder, result, task, DEEP, "pieces")
    torchs, ours = (after_an_edit(bench, tool) for tool in ("torch", "pieces"))
    bench.bar("op in the head, times faster", torchs / ours, 6, at_least=True)


def main(folder, everything):
    result = Result()
    Bench(folder, result, "inference", 1, "pieces", "two_ops").run("torch")  # torch precompiles its C++ headers once
    for task, model in (("inference", "llama"), ("inference", "cached_llama"), ("training", "llama")):
        deepest(folder, result, task, model)
    for task in ("inference", "training"):
        edited(folder, result, task)
    Bench(folder, result, "training", LAYERS, "pieces", "plain").later("sharded")
    return result
