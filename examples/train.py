"""Train a small Llama on several ranks, with its compiled code cached.

MAGI_COMPILE_AOT=1 torchrun --nproc-per-node 2 examples/train.py --parallel simple-fsdp
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from llama import VOCABULARY, Llama
from parallel import MODES
from torch.distributed.tensor import DTensor, Shard

import magicache


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parallel", choices=MODES, default="simple-fsdp")
    parser.add_argument("--compile", choices=["root", "blocks", "none"], help="default: blocks under FSDP2, else root")
    parser.add_argument("--compiler", choices=["magicache", "torch"], default="magicache")
    parser.add_argument("--backend", default="inductor")
    for name, default in {"steps": 10, "layers": 2, "width": 32, "length": 8, "batch": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def main():
    flags = arguments()
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(0)
    model = Llama(flags.layers, flags.width, flags.length, experts=flags.parallel == "expert").to(device)
    layout = MODES[flags.parallel](model, device)
    parts = {"root": [model], "blocks": model.blocks, "none": []}
    for part in parts[flags.compile or ("blocks" if layout.hooks else "root")]:
        if flags.compiler == "magicache":
            magicache.compile(part, backend=flags.backend)
        else:
            part.forward = torch.compile(part.forward, backend=flags.backend)

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
    ranks, rank = (layout.data.size(), layout.data.get_local_rank()) if layout.data else (1, 0)
    tokens_a_step, data = flags.batch * flags.length, torch.Generator().manual_seed(1)
    for step in range(1, flags.steps + 1):
        starts = torch.randint(VOCABULARY, (flags.batch, 1), generator=data).chunk(ranks)[rank]
        text = ((starts + torch.arange(flags.length + 1)) % VOCABULARY).to(device)
        batch = [text[:, :-1].contiguous(), text[:, 1:].contiguous()]
        if layout.dtensor_inputs:
            batch = [DTensor.from_local(part, layout.data, [Shard(0)]) for part in batch]
        started = time.perf_counter()
        loss = whole(layout.model(*batch)) / tokens_a_step
        (loss * ranks if layout.averages else loss).backward()
        optimizer.step()
        loss = loss.detach().clone()
        if layout.data and not layout.dtensor_inputs:
            dist.all_reduce(loss, group=layout.data.get_group())
        loss, seconds = loss.item(), time.perf_counter() - started
        norm = sum(whole(parameter.grad).square().sum() for parameter in model.parameters()).sqrt().item()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(
                f"step: {step:2}  loss: {loss:.9g}  grad_norm: {norm:.9g}  tps: {tokens_a_step / seconds:,.0f}",
                flush=True,
            )
    dist.destroy_process_group()
    time.sleep(0.2)  # a gloo thread that frees its last tensor while Python exits aborts the process


if __name__ == "__main__":
    main()
