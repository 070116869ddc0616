"""One new process of the start benchmark: the time from a built model to its first result."""

import contextlib
import json
import re
import sys
import time
from pathlib import Path

import torch

from benchmarks import models


def eager(model, inputs, stack):
    return model


def torch_compile(model, inputs, stack):
    return torch.compile(model, mode=models.mode_of(model))


def cache_artifacts(model, inputs, stack):
    path = Path("cache.artifacts")
    if path.exists():
        torch.compiler.load_cache_artifacts(path.read_bytes())
    else:
        stack.callback(lambda: path.write_bytes(torch.compiler.save_cache_artifacts()[0]))
    return torch.compile(model)


def aot_compile(model, inputs, stack):
    path = Path("aot.artifact")
    if path.exists():
        with path.open("rb") as file:
            compiled = torch.compiler.load_compiled_function(file, f_globals=vars(models))
    else:
        with torch._dynamo.config.patch(enable_aot_compile=True):
            compiled = torch.compile(models.call, fullgraph=True).aot_compile(((model, *inputs), {}))
        compiled.save_compiled_function(str(path))
    return lambda *values: compiled(model, *values)


def precompile(model, inputs, stack):
    from torch.compiler import precompile

    files = {"artifact_path": Path("precompiled.artifact"), "cache_path": Path("precompiled.cache")}
    if files["artifact_path"].exists():
        compiled = precompile.load(**files)
    else:
        compiled = stack.enter_context(precompile.capture(models.call, tracer=precompile.DynamoTracer(), **files))
    return lambda *values: compiled(model, *values)


def _aoti_package(model, inputs):
    path = Path("model.pt2")
    if not path.exists():
        program = torch.export.export(models.Called(model), inputs)
        from torch._inductor import aoti_compile_and_package

        aoti_compile_and_package(program, package_path=str(path))
    return str(path)


def aoti_load_package(model, inputs, stack):
    path = _aoti_package(model, inputs)
    from torch._inductor import aoti_load_package

    return aoti_load_package(path)


def aoti_loader(model, inputs, stack):
    """The private class under aoti_load_package, which imports no compiler."""
    loader = torch._C._aoti.AOTIModelPackageLoader(_aoti_package(model, inputs), "model", False, 1, -1)
    return lambda *values: loader.run(list(values))[0]


def magicache(model, inputs, stack):
    import magicache

    return magicache.compile(model, aot=True, mode=models.mode_of(model))


_TOOLS = (eager, torch_compile, cache_artifacts, aot_compile, precompile, aoti_load_package, aoti_loader, magicache)
TOOLS = {tool.__name__: tool for tool in _TOOLS}


def step(call, model, inputs, train):
    output = models.tensor_of(call(*inputs))
    if train:
        output.square().mean().backward()
    if models.DEVICE == "cuda":
        torch.cuda.synchronize()
    return [output.detach(), *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]


def difference(got, want):
    """The largest difference between like tensors, relative to their largest value. A NaN counts as infinite."""
    each = torch.stack([(a - b).abs().max() / b.abs().max().clamp(min=1) for a, b in zip(got, want, strict=True)])
    return each.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()


def main(tool, name, layers, task):
    train = task == "training"
    torch.set_grad_enabled(train)
    model, inputs = models.build(name, int(layers), train)
    with contextlib.ExitStack() as stack:
        started = time.perf_counter()
        got = step(TOOLS[tool](model, inputs, stack), model, inputs, train)
        seconds, finished_at = time.perf_counter() - started, time.time()
        # getrusage would count the peak of the process that started this one.
        peak_mb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    gpu_bytes = torch.cuda.max_memory_allocated() if models.DEVICE == "cuda" else 0
    imported = [module for module in ("torch._dynamo", "torch._inductor") if module in sys.modules]
    dynamo = sys.modules.get("torch._dynamo.utils")
    model, inputs = models.build(name, int(layers), train)
    want = step(model, model, inputs, train)
    facts = {"seconds": seconds, "finished_at": finished_at, "peak_mb": peak_mb, "difference": difference(got, want)}
    facts |= {"gpu_bytes": gpu_bytes, "imported": imported}
    facts |= {"traced": bool(dynamo and dynamo.counters["stats"]["calls_captured"])}
    print("\n" + json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
