"""Run a training step of a small model, compiled and then eager, as one process of `magicache doctor --device`."""

from __future__ import annotations

import json
import sys

import torch
from torch import nn

import magicache
from magicache.torch_compat.private import COMPILER_MODULES


def _step(device: str, is_compiled: bool) -> list[torch.Tensor]:
    torch.manual_seed(0)
    # It has pointwise kernels, reductions, matrix products and attention.
    model = nn.TransformerEncoderLayer(64, 2, 128, dropout=0.0, activation="gelu", batch_first=True, norm_first=True)
    model, x = model.to(device), torch.randn(2, 32, 64).to(device)
    output = (magicache.compile(model, aot=True) if is_compiled else model)(x)
    output.square().sum().backward()
    return [tensor.detach().cpu() for tensor in (output, *(parameter.grad for parameter in model.parameters()))]


def main(device: str) -> None:
    """Print, as JSON, the cache's counters, which compiler modules were imported, and the difference from eager."""
    got = _step(device, is_compiled=True)
    imported = [name for name in COMPILER_MODULES if name in sys.modules]
    pairs = zip(got, _step(device, is_compiled=False), strict=True)
    gaps = torch.stack([(mine - eager).abs().max() / eager.abs().max().clamp(min=1) for mine, eager in pairs])
    print("\n" + json.dumps({"stats": magicache.stats(), "imported": imported, "difference": gaps.max().item()}))


if __name__ == "__main__":
    main(sys.argv[1])
