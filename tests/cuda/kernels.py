"""Users' Triton kernels. They stand apart so that the other programs do not import Triton."""

import os

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

GAIN = tl.constexpr(int(os.environ.get("KERNEL_GAIN", "2")))


@triton.jit
def _scale(source, target, unused, step, count, BLOCK: tl.constexpr):
    offsets = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)) * step
    tl.store(target + offsets, tl.load(source + offsets, offsets < count) * GAIN, offsets < count)


@triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256, 512)], key=[])
@triton.jit
def _tuned_scale(source, target, gain, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets) * gain)


def scaled_twice(x):
    """Triton makes constants of the arguments that are None or 1, so the cubin takes fewer than the call gives."""
    y, z = torch.empty_like(x), torch.empty_like(x)
    _scale[(triton.cdiv(x.numel(), 256),)](x, y, None, 1, x.numel(), BLOCK=256)
    _tuned_scale[lambda meta: (x.numel() // meta["BLOCK"],)](y, z, 2.5)
    return z + 1


@triton.jit
def _double(source, target):
    row = tl.program_id(0) * 16
    target.store([row, 0], source.load([row, 0]) * 2)


def doubled_through_descriptors(x):
    y = torch.empty_like(x)
    _double[(len(x) // 16,)](*(TensorDescriptor.from_tensor(t, [16, 128]) for t in (x, y)))
    return y + 1


@triton.jit
def _copy(source, target, SIZE: tl.constexpr):
    read = tl.make_tensor_descriptor(source, [SIZE, SIZE], [SIZE, 1], [SIZE, SIZE])
    write = tl.make_tensor_descriptor(target, [SIZE, SIZE], [SIZE, 1], [SIZE, SIZE])
    write.store([0, 0], read.load([0, 0]))


def copied_through_descriptors(x):
    """The kernel makes its descriptors in scratch memory, which Triton takes from its allocator."""
    y = torch.empty_like(x)
    _copy[(1,)](x, y, len(x))
    return y
