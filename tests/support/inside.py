"""What test scripts use inside their own process, and the runner of tests/cases."""

import contextlib
import importlib
import inspect
import json
import logging
import os
import sys
import traceback

import torch
from torch.utils import _pytree as pytree

import magicache

RUN = int(os.environ.get("RUN", "1"))
CHANGED = RUN == 2
CASES = {}


def traced():
    """How many operations Dynamo has captured, by torch's own count."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["stats"]["calls_captured"] if dynamo else 0


def compiler_modules():
    return [name for name in ("torch._dynamo", "torch._inductor", "sympy") if name in sys.modules]


def report(**facts):
    facts = {"traced": traced(), "stats": magicache.stats(), "imported": compiler_modules(), **facts}
    sys.stdout.write(f"\nREPORT {json.dumps(facts)}\n")
    sys.stdout.flush()


def case(function=None, **facts):
    """Register `function(compile)`, which builds a model, passes it to `compile`, uses it and returns what it saw.

    It runs once with magicache's `compile` and once with one that does nothing, and the two must agree.
    A generator's first item is that result, so that it can undo a patch afterwards.
    """
    if function is None:
        return lambda function: case(function, **facts)
    CASES[function.__name__] = (function, facts)
    return function


def gradients(model, output):
    pytree.tree_leaves(output)[0].square().sum().backward()
    return output, [p.grad for p in model.parameters()], list(model.buffers())


def _observe(function, compile_):
    torch.manual_seed(RUN)  # new weights and inputs in every run
    seen = function(compile_)
    if inspect.isgenerator(seen):
        with contextlib.closing(seen):
            seen = next(seen)
    return [getattr(leaf, "_local_tensor", leaf) for leaf in pytree.tree_leaves(seen)]


def _run_case(name, log):
    function, facts = CASES[name]
    backend = facts.get("backend") or os.environ.get("BACKEND", "aot_eager")

    def compile_(target, **keywords):
        return magicache.compile(target, **{"backend": backend, "model_tag": name, "extra_key": name, **keywords})

    log.clear()
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # cases share classes, and must not use up each other's recompile limit
    stats, captured, error, numbers = magicache.stats(), traced(), None, []
    try:
        got = _observe(function, compile_)
        stats, captured = {key: value - stats[key] for key, value in magicache.stats().items()}, traced() - captured
        want = _observe(function, lambda target, **keywords: target)
        assert len(got) == len(want) > 0
        for mine, eager in zip(got, want, strict=True) if facts.get("like_eager", True) else ():
            if isinstance(eager, torch.Tensor):
                slack = facts.get("slack", 1e-4)
                traits = [(t.shape, t.dtype, t.requires_grad) for t in (mine, eager)]
                assert traits[0] == traits[1], traits
                # torch.testing would import sympy, which a hit must be seen not to.
                assert torch.allclose(mine, eager, rtol=slack, atol=slack), f"{mine} != {eager}"
            else:
                assert mine == eager, f"{mine!r} != {eager!r}"
        numbers = [leaf.detach().double().sum().item() for leaf in got if isinstance(leaf, torch.Tensor)]
    except Exception:
        error = traceback.format_exc()
    report(case=name, error=error, stats=stats, traced=captured, log=list(log), numbers=numbers, facts=facts)


def main(modules, *names):
    log = []
    handler = logging.Handler()
    handler.emit = lambda record: log.append(record.getMessage())
    logging.getLogger("magicache").addHandler(handler)
    os.environ["MAGICACHE_LOG"] = "info"
    for module in modules.split(","):
        importlib.import_module(f"tests.cases.{module}")
    for name in names or CASES:
        _run_case(name, log)


if __name__ == "__main__":
    importlib.import_module("tests.support.inside").main(*sys.argv[1:])
