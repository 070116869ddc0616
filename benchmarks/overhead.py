"""What storing adds to a cold compile that has many small frames, or a custom backend that must be watched."""

import json
import statistics
import sys
import time

import torch
from torch import nn

from benchmarks import first_result, harness, models
from benchmarks.harness import Bar, Result

BREAKS, BREAKS_IN_A_STAGE, WIDTH, LAYERS, RUNS = 120, 10, 16, 4, 3
TOOLS = ("torch.compile", "magicache")
STEP = """
    x = self.steps[{index}](x)
    torch._dynamo.graph_break()
"""


def stage(first):
    """A module with a graph break after each step, and code of its own.

    Dynamo's time for a function grows with the square of its breaks, which would hide ours. So there are several.
    """
    steps = [STEP.format(index=index) for index in range(BREAKS_IN_A_STAGE)]
    scope = {"torch": torch, "__name__": __name__}
    exec("".join([f"def stage_{first}(self, x):", *steps, "    return x"]), scope)
    module = type(f"Stage{first}", (nn.Module,), {"forward": scope[f"stage_{first}"]})()
    widths = range(WIDTH + first, WIDTH + first + BREAKS_IN_A_STAGE)
    module.steps = nn.ModuleList(
        nn.Sequential(nn.Linear(WIDTH, width), nn.Linear(width, WIDTH), nn.LayerNorm(WIDTH)) for width in widths
    )
    return module


class Stages(nn.ModuleList):
    def forward(self, x):
        for module in self:
            x = module(x)
        return x


def with_graph_breaks():
    """All graphs differ, so that no tool reuses one. They share their kernel, so that C++ does not hide our time."""
    torch.manual_seed(0)
    model = Stages(stage(first) for first in range(0, BREAKS, BREAKS_IN_A_STAGE))
    return model, [torch.randn(4, WIDTH)], "inductor"


def without_dropout(graph, inputs):
    """A backend of the usual kind: a pass of its own, and then Inductor."""
    from torch._inductor.compile_fx import compile_fx

    for node in graph.graph.find_nodes(op="call_function", target=nn.functional.dropout):
        node.replace_all_uses_with(node.args[0])
        graph.graph.erase_node(node)
    graph.recompile()
    return compile_fx(graph, inputs)


def with_a_custom_backend():
    return *models.build("llama", LAYERS), without_dropout


CASES = {f"{BREAKS} graph breaks": with_graph_breaks, "a custom backend": with_a_custom_backend}


def compiled(tool, model, backend):
    if tool == "torch.compile":
        return torch.compile(model, backend=backend)
    import magicache

    return magicache.compile(model, backend=backend, aot=True)


def first(case, tool):
    """The facts of this process's first result."""
    torch.set_grad_enabled(False)
    model, inputs, backend = CASES[case]()
    started = time.perf_counter()
    (got,) = first_result.step(compiled(tool, model, backend), model, inputs, train=False)
    seconds = time.perf_counter() - started
    model, inputs, _ = CASES[case]()  # magicache has compiled the first one in place
    (want,) = first_result.step(model, model, inputs, train=False)
    dynamo = sys.modules.get("torch._dynamo.utils")
    traced = bool(dynamo and dynamo.counters["stats"]["calls_captured"])
    return {"seconds": seconds, "traced": traced, "difference": (got - want).abs().max().item()}


def run(folder, case, tool):
    facts = harness.child("overhead", case, tool, folder=folder)
    if not facts["difference"] <= harness.TOLERANCE:  # a NaN fails too
        raise harness.Failed(f"{case}: {tool} differs from eager by {facts['difference']}")
    return facts


def main(folder, everything):
    """The tools take turns, each time from empty caches."""
    result = Result()
    for number, case in enumerate(CASES):
        seconds = {tool: [] for tool in TOOLS}
        for turn in range(RUNS):
            places = {tool: folder / f"overhead-{number}-{turn}-{tool}" for tool in TOOLS}
            for tool, place in places.items():
                seconds[tool].append(run(place, case, tool)["seconds"])
            if max(samples[0] for samples in seconds.values()) > harness.LONG:
                break
        medians = {tool: statistics.median(samples) for tool, samples in seconds.items()}
        result.rows += [{"case": case, "tool": tool, "run": "cold", "seconds": medians[tool]} for tool in TOOLS]
        ratio = medians["magicache"] / medians["torch.compile"]
        result.bars.append(Bar(f"{case}: cold, over torch's time", ratio, 1.1))
        warm = run(places["magicache"], case, "magicache")  # a compile that stored nothing would be quick too
        result.bars.append(Bar(f"{case}: the next start, traces", warm["traced"], 0))
    return result


if __name__ == "__main__":
    print("\n" + json.dumps(first(*sys.argv[1:])))
