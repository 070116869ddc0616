"""Serve LoRA adapters with diffusers and peft: python adapters.py LIBRARY STEP...

A step is `ADAPTER:RANK:SIZE`. One more field may say to `keep` the last adapter, to `swap` or `hotswap` it, or to load
this one `named` after itself.
"""

import sys
import zlib

import peft
import torch

import magicache
from tests.support.inside import report, traced


def config_of(adapter, rank, targets):
    """Its weights follow from its name, and so does its alpha if the name ends in a digit."""
    torch.manual_seed(zlib.crc32(adapter.encode()))
    alpha = int(adapter[-1]) if adapter[-1].isdigit() else rank
    return peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, init_lora_weights=False)


class Diffusers:
    def __init__(self):
        self.model = self.base()

    def base(self):
        import diffusers

        torch.manual_seed(0)
        blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
        sizes = {"block_out_channels": [32], "cross_attention_dim": 8, "layers_per_block": 1}
        return diffusers.UNet2DConditionModel(**sizes, **blocks).eval()

    def load(self, adapter, rank, name, hotswap):
        trained = self.base()
        trained.add_adapter(config_of(adapter, rank, ["to_q", "to_v"]))
        trained.save_lora_adapter(folder := f"unet-{adapter}-{rank}")
        keywords = {"prefix": None, "weight_name": "pytorch_lora_weights.safetensors", "hotswap": hotswap}
        self.model.load_lora_adapter(folder, adapter_name=name, **keywords)

    def unload(self):
        self.model.unload_lora()

    def prepare_hotswap(self):
        self.model.enable_lora_hotswap(target_rank=8)

    def call(self, model, size):
        return model(torch.ones(1, 4, size, size), torch.tensor(1), torch.ones(1, 2, 8)).sample


class Peft:
    def __init__(self):
        self.model = self.base()

    def base(self):
        import transformers

        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=32, use_cache=False)).eval()

    def load(self, adapter, rank, name, hotswap):
        trained = peft.get_peft_model(self.base(), config_of(adapter, rank, ["q_proj", "v_proj"]))
        trained.save_pretrained(folder := f"llama-{adapter}-{rank}")
        self.model = peft.PeftModel.from_pretrained(self.model, folder, adapter_name=name or "default")

    def call(self, model, size):
        return model(torch.arange(size)[None]).logits


def main(library, *steps):
    server, compiled = {"diffusers": Diffusers, "peft": Peft}[library](), None
    for step in steps:
        adapter, rank, size, *how = step.split(":")
        if "hotswap" in how and compiled is None:
            server.prepare_hotswap()
        if "swap" in how:
            server.unload()
        if "keep" not in how:
            name = adapter if "named" in how else "served" if "hotswap" in how else None
            server.load(adapter, int(rank), name, hotswap="hotswap" in how and compiled is not None)
        compiled, before = compiled or torch.compile(server.model, backend="aot_eager"), traced()
        with torch.no_grad():
            ours, eager = (server.call(model, int(size)) for model in (compiled, server.model))
        report(traced=traced() - before, is_right=torch.allclose(ours, eager, atol=1e-4), sum=ours.sum().item())


if __name__ == "__main__":
    magicache.install()
    main(*sys.argv[1:])
