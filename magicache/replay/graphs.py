"""Turn a stored graph into a callable."""

import types
from collections.abc import Callable
from typing import Any

import torch

from magicache.replay import direct, pickling
from magicache.replay.kernels import load_kernel
from magicache.store import Store, Variant

Kernels = dict[str, Callable[..., Any]]
_ALIGNMENT = 16


def kernel_role(source_digest: str) -> str:
    return f"kernel-{source_digest}"


def load_graph(store: Store, variant: Variant) -> Callable[..., Any]:
    """A callable that takes the tensors that the graph holds on to, and then its inputs."""
    with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
        stored = pickling.loads(store.read(variant, "graph"))
    kernels = {source: _kernel(store, variant, source, entry) for source, entry in stored["kernels"].items()}
    if stored["tuned"]:
        from magicache.replay.tuning import restore_tuning

        restore_tuning(store, variant.blobs["graph"])
    return _callable(stored, kernels)


def _callable(stored: dict[str, Any], kernels: Kernels) -> Callable[..., Any]:
    if stored["path"] == "buckets":
        for name, (piece, has_one_output) in stored["pieces"].items():
            run = _callable(piece, kernels)
            vars(stored["module"])[name] = _only_output(run) if has_one_output else run
    if stored["path"] in ("fx", "buckets"):
        return stored["module"].forward
    if stored["path"] == "direct":
        backward = stored["backward"] and _program(stored["backward"], kernels)
        return direct.runtime(direct.Plan(**stored["plan"]), _program(stored["forward"], kernels), backward)
    from magicache.replay import through_torch

    return through_torch.load(stored["entry"], stored["cudagraphs"], stored["tag"], kernels)


def _only_output(run: Callable[..., Any]) -> Callable[..., Any]:
    def first(*inputs: Any) -> Any:
        outputs = run(*inputs)
        return outputs[0] if isinstance(outputs, tuple | list) else outputs

    return first


def _kernel(store: Store, variant: Variant, source: str, entry: str) -> Callable[..., Any]:
    role = kernel_role(source)
    return load_kernel(variant.blobs[role], entry, lambda: store.read(variant, role))


def _program(stored: Any, kernels: Kernels) -> direct.Program:
    """One lowered graph: an FX module, or the part of Inductor's wrapper that a call runs."""
    if isinstance(stored, torch.fx.GraphModule):
        return stored.forward
    for name in stored["operators"]:
        pickling.operator(name)
    scope = {name: kernels[source] for name, source in stored["kernels"].items()} | stored["helpers"]
    scope |= {"__name__": "magicache_graph", "extern_kernels": types.SimpleNamespace(**stored["extern_kernels"])}
    exec(stored["code"], scope)
    scope.update(stored["constants"])
    return _aligning(scope["call"], stored["aligned"], stored["mutated"]) if stored["aligned"] else scope["call"]


def _aligning(call: direct.Program, aligned: list[int], mutated: list[int]) -> direct.Program:
    """Kernels assume that these inputs are aligned, so one that is not gets copied."""

    def run(inputs: list[Any]) -> Any:
        copies = []
        for index in aligned:
            given = inputs[index]
            if given.data_ptr() % _ALIGNMENT:
                span = 1 + sum((size - 1) * stride for size, stride in zip(given.shape, given.stride(), strict=True))
                flat = given.as_strided((span if given.numel() else 0,), (1,)).clone()
                inputs[index] = flat.as_strided(given.shape, given.stride())
                if index in mutated:
                    copies.append((given, inputs[index]))
        outputs = call(inputs)
        for given, copy in copies:
            given.copy_(copy)
        return outputs

    return run
