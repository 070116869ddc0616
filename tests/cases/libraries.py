"""Small models that use popular libraries."""

import torch
from torch import nn

from tests.support.inside import case


@case
def einops(compile):
    from einops import rearrange, reduce
    from einops.layers.torch import Rearrange

    class Model(nn.Linear):
        def forward(self, x):
            return reduce(rearrange(super().forward(x), "b (h d) -> b h d", h=2), "b h d -> b h", "mean")

    return compile(nn.Sequential(Model(4, 4), Rearrange("b h -> h b")))(torch.randn(2, 4))


def quantized(compile, config):
    import torchao.quantization as ao

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).eval()
    ao.quantize_(model, getattr(ao, config)())
    with torch.no_grad():
        return compile(model)(torch.randn(20, 64))


@case(slack=1e-2)
def torchao_int8(compile):
    return quantized(compile, "Int8WeightOnlyConfig")


@case(slack=1e-2)
def torchao_float8(compile):
    return quantized(compile, "Float8WeightOnlyConfig")


@case
@torch.no_grad()
def timm_resnet(compile):
    import timm

    return compile(timm.create_model("test_resnet", num_classes=3).eval())(torch.randn(1, 3, 32, 32))
