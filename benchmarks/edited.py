"""One process of the edit suite. The model is `net.py` in the working folder, which the suite rewrites."""

import importlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch

from benchmarks import first_result, models, timing

ARTIFACTS = Path("artifacts")
TWO = ("torch", "pieces")


def compiled(tool, model):
    if not tool.startswith("torch"):
        import magicache

        return magicache.compile(model, aot=True, split_blocks=tool == "pieces")
    if tool == "torch with artifacts":
        torch.compiler.load_cache_artifacts(ARTIFACTS.read_bytes())
    if tool == "torch by layer":
        for layer in model.model.model.layers:
            layer.compile()
        return model
    if tool == "torch with regions":
        layer = type(model.model.model.layers[0])
        layer.forward = torch.compiler.nested_compile_region(layer.forward)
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
    return facts | {"difference": _difference(got, first_result.step(model, model, given, train))}


def later(name, layers, train, wrap=lambda model: model):
    """A call in pieces over one of torch's: its time, the peak of the tensors' memory, and how the results differ."""

    def stepping(tool):
        model, inputs = build(name, layers, train)
        call = compiled(tool, wrap(model))
        return model, lambda: (model.zero_grad(), first_result.step(call, model, inputs, train))[1]

    built, calls = (dict(zip(TWO, each, strict=True)) for each in zip(*map(stepping, TWO), strict=True))
    samples = timing.interleaved(calls, rounds=60)
    ratio = statistics.median(ours / torchs for torchs, ours in zip(*samples.values(), strict=True))
    peaks = {}
    for tool, model in built.items():
        model.zero_grad()
        peaks[tool] = sum(_local(parameter).nbytes for parameter in model.parameters()) + _peak_bytes(calls[tool])
    difference = _difference(calls["pieces"](), calls["torch"]())
    return {"time": ratio, "memory": peaks["pieces"] / peaks["torch"], "difference": difference}


def sharded(name, layers, train):
    """As `later`, on two ranks. FSDP2 wraps only the whole model: around each block, it would cut the graph itself."""
    rank = int(not os.fork())
    torch.distributed.init_process_group("gloo", f"file://{Path('ranks').resolve()}", rank=rank, world_size=2)
    from torch.distributed.fsdp import fully_shard

    facts = later(name, layers, train, fully_shard)
    torch.distributed.destroy_process_group()
    if rank:
        os._exit(0)
    os.wait()
    return facts


def _local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _difference(got, want):
    return first_result.difference(map(_local, got), map(_local, want))


def _peak_bytes(call):
    if models.DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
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
    both = {"both": later, "sharded": sharded}.get(tool)
    facts = both(*arguments) if both else first(tool, *arguments, [*map(int, batches)] or [1])
    print("\n" + json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
