"""One process of `magicache doctor --device`: a training step of a small model, compiled and then eager."""

import json
import sys

import torch
from torch import nn

import magicache


class Block(nn.Module):  # type: ignore[misc]
    """Has pointwise kernels, reductions, matrix products and attention."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(64), nn.Linear(64, 3 * 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x + nn.functional.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1))).tanh()


def _step(device: str, is_compiled: bool) -> list[torch.Tensor]:
    torch.manual_seed(0)
    model, x = Block().to(device), torch.randn(2, 4, 32, 64).to(device)
    output = (magicache.compile(model, aot=True) if is_compiled else model)(x)
    output.square().sum().backward()
    return [tensor.detach().cpu() for tensor in (output, *(parameter.grad for parameter in model.parameters()))]


def main(device: str) -> None:
    got = _step(device, is_compiled=True)
    imported = [name for name in ("torch._dynamo", "torch._inductor", "triton") if name in sys.modules]
    pairs = zip(got, _step(device, is_compiled=False), strict=True)
    gaps = torch.stack([(mine - eager).abs().max() / eager.abs().max().clamp(min=1) for mine, eager in pairs])
    print("\n" + json.dumps({"stats": magicache.stats(), "imported": imported, "difference": gaps.max().item()}))


if __name__ == "__main__":
    main(sys.argv[1])
