"""torch's own test samples, from torch.testing._internal, under torch.compile, and then cold and warm under magicache.

    python -m tests.replay.samples [--backend aot_eager] [--count N --seed S] [--only TEXT] [KIND ...]

A sample counts only if torch.compile runs it. It holds if the cold and the warm run show all that torch.compile
shows (values, strides, aliasing, writes to inputs, gradients), and the warm run, in a new process, traces nothing.
Needs expecttest. The exit status is 0 when all hold.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import magicache
from tests.support.inside import traced
from tests.support.project import ROOT

KINDS = ("modules", "ops", "optimizers", "higher_order")
TOOLS = ("plain", "cold", "warm")


def caller(name, function):
    """A function with code of its own, as each of a user's would have."""
    name = "call_" + "".join(c if c.isalnum() else "_" for c in name)
    exec(f"def make(f):\n def {name}(*args, **kwargs): return f(*args, **kwargs)\n return {name}", globals())
    return globals()["make"](function)


def samples(kind):
    """Yields a name, and a function that builds (callable, args, kwargs, further tensors to observe)."""
    if kind == "modules":
        from torch.testing._internal.common_modules import module_db

        def build(info):
            given = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True)
            sample = [each for each in given if each.forward_input is not None][-1]
            module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
            return module, sample.forward_input.args, sample.forward_input.kwargs, module.state_dict(keep_vars=True)

        yield from ((info.formatted_name, lambda info=info: build(info)) for info in module_db)
    elif kind == "optimizers":
        from torch.testing._internal.common_optimizers import optim_db

        def build(info, index):
            weights = [torch.randn(3, 4, requires_grad=True) for _ in range(2)]
            for weight in weights:
                weight.grad = torch.randn(3, 4)
            optimizer = info.optim_cls(weights, **info.optim_inputs_func(device="cpu")[index].kwargs)
            return caller(f"{info.name}{index}", optimizer.step), (), {}, (weights, optimizer.state.values)

        usual = [info for info in optim_db if not info.step_requires_closure and not info.only_supports_sparse_grads]
        yield from ((f"{i.name}{n}", lambda i=i, n=n: build(i, n)) for i in usual for n in (0, -1))
    else:
        if kind == "ops":
            from torch.testing._internal.common_methods_invocations import op_db as table
        else:
            from torch.testing._internal.hop_db import hop_db as table

        def build(info, name, function):
            needs_grad = info.supports_autograd and function is not info.inplace_variant
            sample = [*info.sample_inputs("cpu", torch.float32, requires_grad=needs_grad)][-1]
            return caller(name, function), (sample.input, *sample.args), sample.kwargs, ()

        for info in table:
            if "empty" not in info.name and "resize" not in info.name and info.supports_dtype(torch.float32, "cpu"):
                for name, function in ((info.full_name, info.op), (info.full_name + "_inplace", info.inplace_variant)):
                    if function:
                        yield name, lambda given=(info, name, function): build(*given)


def observe(compile, build):
    def tensors(tree):
        leaves = tree_leaves([list(x()) if callable(x) else x for x in tree_leaves(tree)])
        return [x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided]

    torch.manual_seed(0)
    target, args, kwargs, more = build()
    torch.manual_seed(1)
    out = compile(target)(*args, **kwargs)
    outputs, inputs = tensors(out), [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    inputs = tensors(inputs)
    facts = [repr(x) for x in tree_leaves(out) if isinstance(x, int | float | bool | None)]
    for x in outputs:
        shared = [x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr() for y in inputs if x.numel()]
        facts.append(f"{x.stride()} {x.requires_grad} {x.is_leaf} {x._is_view()} {shared}")
    facts.append(f"versions {[x._version for x in inputs]}")
    if graded := [x for x in outputs if x.requires_grad]:
        sum(x.abs().sum() for x in graded).backward()
    state = inputs + tensors(more)
    seen = outputs + state + tensors([x.grad for x in state if x.is_leaf])
    return facts, [x.detach().clone() for x in seen]


def chosen(args):
    for kind in args.kinds:
        found = [(f"{kind}/{name}", build) for name, build in samples(kind) if args.only in name]
        yield from random.Random(args.seed).sample(found, min(args.count, len(found))) if args.count else found


def run_samples(args, tool, out):
    warnings.simplefilter("ignore")
    if tool != "plain":
        magicache.install()
    results = {}
    for name, build in chosen(args):
        torch.compiler.reset()
        before = traced()
        try:
            result = observe(lambda target: torch.compile(target, backend=args.backend), build)
        except Exception as error:
            result = f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"
        results[name] = result, traced() > before
    torch.save(results, out)


def judge(plain, cold, warm):
    """Each is what a run saw, or its error, and whether it traced. Gives a verdict and its reason."""
    for run, (result, _) in (("cold", cold), ("warm", warm)):
        if isinstance(result, str):
            return "raised", f"{run}: {result}"
        if result[0] != plain[0][0]:
            return "differs", f"{run}: {result[0]} against {plain[0][0]}"
        try:
            torch.testing.assert_close(result[1], plain[0][1], equal_nan=True)
        except AssertionError:
            return "WRONG", run
    return ("retraced" if warm[1] else "ok"), ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=f"of {', '.join(KINDS)}; all by default")
    parser.add_argument("--only", default="", help="only the samples that have this in their name")
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--count", type=int, help="how many samples of each kind to draw; all by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.kinds) - set(KINDS):
        parser.error(f"no samples of the kind {unknown.pop()}")
    if args.child:
        return run_samples(args, *args.child)
    with tempfile.TemporaryDirectory() as scratch:
        env = {name: value for name, value in os.environ.items() if not name.startswith("MAGICACHE_")}
        env |= {"MAGI_COMPILE_AOT": "1", "MAGICACHE_DIR": f"{scratch}/store", "OMP_NUM_THREADS": "1"}
        env["PYTHONHASHSEED"] = "0"  # torch draws some samples from a set of strings
        for tool in TOOLS:
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--child", tool, f"{scratch}/{tool}.pt"]
            subprocess.run(command, cwd=ROOT, env=env | {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/{tool}"}, check=True)
        plain, cold, warm = (torch.load(Path(scratch, f"{tool}.pt")) for tool in TOOLS)
    verdicts = Counter()
    for name, reference in plain.items():
        if not isinstance(reference[0], str):
            verdict, why = judge(reference, cold[name], warm[name])
            verdicts[verdict] += 1
            if verdict != "ok":
                print(f"{verdict:9} {name:54} {why}")
    compiled = sum(was_traced for _, was_traced in plain.values())
    print(f"{verdicts['ok']} of {verdicts.total()} hold {dict(verdicts)}; torch compiled {compiled}")
    return int(verdicts["ok"] != verdicts.total() or not compiled)


if __name__ == "__main__":
    sys.exit(main())
