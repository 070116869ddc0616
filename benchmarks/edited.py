"""One process of the edit suite. The model is `net.py` in the working folder, which the suite rewrites."""

import importlib
import json
import statistics
import sys
import time
from pathlib import Path

import torch

from benchmarks import first_result, models, timing

ARTIFACTS = Path("artifacts")


def compiled(tool, model):
    if not tool.startswith("torch"):
        import magicache

        return magicache.compile(model, aot=True, split_blocks=tool == "pieces")
    if tool == "torch with artifacts":
        torch.compiler.load_cache_artifacts(ARTIFACTS.read_bytes())
    return torch.compile(model)


def build(name, layers, train):
    model, inputs = models.build(name, layers, train)
    return importlib.import_module("net").Net(model), inputs


def first(tool, name, layers, train, batches):
    model, inputs = build(name, layers, train)
    started = time.perf_counter()
    call = compiled(tool, model)
    for batch in batches:
        given = [torch.cat([tensor] * batch) for tensor in inputs]
        model.zero_grad()
        got = first_result.step(call, model, given, train)
    facts = {"seconds": time.perf_counter() - started, "imported": "torch._dynamo" in sys.modules}
    dynamo, metrics = (sys.modules.get(name) for name in ("torch._dynamo.utils", "torch._inductor.metrics"))
    facts["traced"] = bool(dynamo and dynamo.counters["stats"]["calls_captured"])
    facts["generated"] = bool(metrics and metrics.generated_kernel_count)
    if tool == "torch" and not ARTIFACTS.exists():
        ARTIFACTS.write_bytes(torch.compiler.save_cache_artifacts()[0])
    model, _ = build(name, layers, train)
    pairs = zip(got, first_result.step(model, model, given, train), strict=True)
    return facts | {"difference": max(((a - b).abs().max() / b.abs().max().clamp(min=1)).item() for a, b in pairs)}


def later(name, layers, train):
    """The ratio of a call's time in pieces to torch's, and the peak of the tensors' memory in a call of each."""
    model, inputs = build(name, layers, train)

    def stepping(call):
        return lambda: (model.zero_grad(), first_result.step(call, model, inputs, train))

    calls = {tool: stepping(compiled(tool, model)) for tool in ("torch", "pieces")}
    samples = timing.interleaved(calls, rounds=60)
    ratio = statistics.median(ours / torchs for torchs, ours in zip(*samples.values(), strict=True))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    peaks = {}
    for tool, call in calls.items():
        model.zero_grad()
        peaks[tool] = weights + _peak_bytes(call)
    return {"time": ratio, "memory": peaks["pieces"] / peaks["torch"]}


def _peak_bytes(call):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        peak = max(peak, held := held + event.nbytes())
    return peak


def main(tool, name, layers, task, *batches):
    torch.set_grad_enabled(train := task == "training")
    sys.path.insert(0, "")
    arguments = (name, int(layers), train)
    facts = later(*arguments) if tool == "both" else first(tool, *arguments, [*map(int, batches)] or [1])
    print("\n" + json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
