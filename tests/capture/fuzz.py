"""Store a generated program, change it, and require that what runs then is what a fresh torch.compile gives.

python -m tests.capture.fuzz [EXAMPLES] [SEED]

A process would cost seconds, so a new one is played by running the source anew and resetting Dynamo.
"""

import collections
import itertools
import json
import logging
import os
import sys
import tempfile
import types
import warnings

import hypothesis
import torch
from torch._dynamo import symbolic_convert

import magicache
from tests.capture.programs import examples

X = torch.tensor([-1.5, 0.5, 2.5])


def run(source, compile_):
    """What the program gives, or the type of what it raises; and what magicache counted meanwhile."""
    torch.compiler.reset()
    getattr(symbolic_convert._import_module, "cache_clear", list)()  # Dynamo keeps modules by name
    before = magicache.stats()
    program = sys.modules["generated"] = types.ModuleType("generated")
    try:
        exec(source, vars(program))
        result = compile_(program.target)(*program.arguments(X.clone()))
        outcome = repr((result.dtype, result.tolist()))
    except Exception as error:
        outcome = type(error).__name__
    return outcome, {name: count - before[name] for name, count in magicache.stats().items()}


def judge(example, name, backend, checks_hit):
    def cached(target):
        return magicache.compile(target, backend=backend, aot=True)

    before, after = example.source(name, changed=False), example.source(name, changed=True)
    first, cold = run(before, cached)
    if not cold["misses"]:
        return "not compiled"
    second, warm = run(after, cached)
    if warm["hits"] or warm["graph_hits"]:
        fresh, _ = run(after, lambda target: torch.compile(target, backend=backend))
        # Where torch.compile itself is wrong or fails, eager's result is right too.
        if second != fresh and second != run(after, lambda target: target)[0]:
            return "STALE"
    if cold["errors"] or warm["errors"]:
        return "FAULT"
    if cold["fallbacks"]:
        return "not stored whole"
    if checks_hit:
        again, counts = run(before, cached)
        if counts["misses"] or again != first:
            return "LOST HIT"
    return "missed" if warm["misses"] else "hit rightly"


def main(count=5000, seed=0):
    verdicts, numbers = collections.Counter(), itertools.count()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(examples())
    def try_one(example):
        number = next(numbers)
        verdict = judge(
            example, f"program_{number}", "eager" if number % 4 else "aot_eager", checks_hit=number % 3 == 0
        )
        verdicts[verdict] += 1
        if verdict.isupper():
            print(verdict, example, flush=True)

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MAGICACHE_DIR"] = folder
        try_one()
    print(json.dumps(verdicts))
    return any(map(str.isupper, verdicts))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
