"""Models on a CUDA device."""

import os

import torch
import triton
import triton.language as tl
from torch import nn

from tests.support.inside import RUN, case, gradients

GAIN = tl.constexpr(int(os.environ.get("KERNEL_GAIN", "2")))

if os.environ.get("FORBID_BUILDS"):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.compiler.compiler import ASTSource

    def forbidden(*args, **kwargs):
        raise AssertionError("a hit compiled or tuned a kernel")

    CachingAutotuner.benchmark_all_configs = ASTSource.make_ir = forbidden


def mlp():
    return nn.Sequential(nn.Linear(256, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 256)).cuda()


def batch(rows=64):
    return torch.randn(rows, 256, device="cuda")


@case(slack=1e-3)
@torch.no_grad()
def inference(compile):
    return compile(mlp())(batch())


@case(slack=1e-2)
def training_with_dynamic_shapes(compile):
    model = compile(mlp(), dynamic=True)
    return [gradients(model, model(batch(rows))) for rows in (40 + RUN, 50)]


@case(slack=1e-1)
def autocast(compile):
    model = compile(mlp())
    with torch.autocast("cuda", torch.bfloat16):
        return model(batch())


@case(slack=1e-2)
@torch.no_grad()
def reduce_overhead(compile):
    model = compile(mlp(), mode="reduce-overhead")
    return [model(batch()).clone() for _ in range(5)]


@case(slack=1e-2)
@torch.no_grad()
def max_autotune(compile):
    model = compile(mlp(), mode="max-autotune-no-cudagraphs")
    return [model(batch()) for _ in range(3)]


@triton.jit
def _scale(source, target, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets) * GAIN)


def scaled(x):
    y = torch.empty_like(x)
    _scale[(x.numel() // 256,)](x, y, BLOCK=256)
    return y + 1


@case
def user_triton_kernel(compile):
    compiled, x = compile(scaled), batch()
    return x * GAIN.value + 1 if compiled is scaled else compiled(x)
