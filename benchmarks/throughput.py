"""Tokens a second of the example trainer on two ranks."""

import re

from benchmarks.harness import ROOT, TOLERANCE, Bar, Result, run, summary

ROUNDS, STEPS, WARM_UP = 2, 30, 5
SIZE = ["--width", 128, "--length", 64, "--layers", 2, "--steps", STEPS]
# Parameters are DTensors in both. The model computes on plain local tensors in one, and on DTensors in the other.
LAYOUTS = {"local tensors": "simple-fsdp", "DTensors": "full-dtensor"}


def contenders(gpu):
    found = {"eager": ["--compile", "none"]}
    if gpu:
        found["eager, CUDA graphs"] = ["--compiler", "torch", "--backend", "cudagraphs"]
    for part, name in (("blocks", "by block"), ("root", "whole")):
        found |= {
            f"{compiler}, {name}": ["--compile", part, "--compiler", compiler] for compiler in ("torch", "magicache")
        }
    return found


def train(flags, ranks, folder):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    settings = {"MAGI_COMPILE_AOT": 1, "GLOO_SOCKET_IFNAME": "lo"}
    if "torch" in flags:  # its own cache gives one rank the graph for another's uneven shard, and the run fails
        settings["TORCHINDUCTOR_AUTOGRAD_CACHE"] = 0
    output = run([*launcher, ROOT / "examples/train.py", *SIZE, *flags], folder, **settings)
    steps = re.findall(r"loss: (\S+) .* tps: ([\d,]+)", output)
    return [float(loss) for loss, _ in steps], [float(rate.replace(",", "")) for _, rate in steps[WARM_UP:]]


def main(folder, everything):
    import torch

    result, gpus = Result(), torch.cuda.device_count()
    for title, mode in LAYOUTS.items():
        rates, losses = {}, {}
        for _ in range(ROUNDS):  # the first is cold and the second warm; neither counts its first steps
            for name, flags in contenders(gpus).items():
                losses[name], samples = train(["--parallel", mode, *flags], min(gpus, 2) or 2, folder)
                rates.setdefault(name, []).extend(samples)
        result.rows += [
            {"case": f"{title}, tokens/s", "tool": name, **summary(samples)} for name, samples in rates.items()
        ]
        gaps = (abs(a - b) for run_losses in losses.values() for a, b in zip(run_losses, losses["eager"], strict=True))
        result.bars.append(Bar(f"{title}: difference of the losses from eager", max(gaps), TOLERANCE))
    return result
