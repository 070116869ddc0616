"""The models that are timed. Each builder gives a module and its positional inputs."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, LENGTH = 128, 4, 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(layers))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class CachedBlock(Block):
    """With `positions`, it writes keys and values into its cache and attends to all of that."""

    def __init__(self, length):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 1, HEADS, length, WIDTH // HEADS))

    def forward(self, x, positions, mask):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if positions is not None:
            self.cache[:, :, :, positions] = torch.stack((k, v)).to(self.cache.dtype)
            k, v = self.cache
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Decoder(nn.Module):
    """In the style of gpt-fast: a KV cache of fixed length, one token for each call, and CUDA graphs."""

    compile_mode = "reduce-overhead"

    def __init__(self, layers, length=4 * LENGTH):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, WIDTH), nn.Linear(WIDTH, 1000)
        self.blocks = nn.ModuleList(CachedBlock(length) for _ in range(layers))
        self.register_buffer("mask", torch.ones(length, length, dtype=torch.bool).tril())

    def forward(self, tokens, positions=None):
        x, mask = self.embedding(tokens), None if positions is None else self.mask[None, None, positions]
        for block in self.blocks:
            x = block(x, positions, mask)
        return self.head(x)


class TwoOps(nn.Module):
    def forward(self, x):
        return (x + 1).relu()


def plain(layers):
    return Transformer(layers), (torch.randn(1, LENGTH, WIDTH),)


def decoder(layers):
    if torch.is_grad_enabled():
        return Decoder(layers), (torch.randint(1000, (1, LENGTH)),)
    return Decoder(layers), (torch.randint(1000, (1, 1)), torch.tensor([3]))


def two_ops(layers):
    return TwoOps(), (torch.randn(8),)


def llama(layers):
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        vocab_size=1000,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config), (torch.randint(1000, (1, LENGTH)),)


def cached_llama(layers):
    model, inputs = llama(layers)
    model.config.use_cache = True
    return model, inputs


def keywords_for(model):
    """A model that uses a KV cache gets a static one, as `generate` makes for a compiled model."""
    if not getattr(getattr(model, "config", None), "use_cache", False):
        return {}
    import transformers

    cache = transformers.StaticCache(model.config, max_cache_len=4 * LENGTH)
    cache.early_initialization(1, HEADS, WIDTH // HEADS, torch.float32, DEVICE)
    return {"cache": cache}


class Diffusion(nn.Module):
    """The compiled parts of a diffusers DiT pipeline: one denoising step, and the VAE's decoder."""

    def __init__(self, layers):
        import diffusers

        super().__init__()
        self.transformer = diffusers.DiTTransformer2DModel(
            num_attention_heads=HEADS, attention_head_dim=WIDTH // HEADS, num_layers=layers, sample_size=8
        )
        self.vae = diffusers.AutoencoderKL(block_out_channels=(32,))

    def forward(self, latents, timestep, label):
        noise = self.transformer(latents, timestep, label, return_dict=False)[0]
        return self.vae.decode(latents - noise, return_dict=False)[0]


def diffusion(layers):
    return Diffusion(layers), (torch.randn(1, 4, 8, 8), torch.tensor([10]), torch.tensor([1]))


BUILDERS = {"plain": plain, "llama": llama, "diffusion": diffusion, "two_ops": two_ops, "decoder": decoder}
BUILDERS["cached_llama"] = cached_llama


def build(name, layers, train=False):
    torch.manual_seed(0)
    model, inputs = BUILDERS[name](layers)
    return model.to(DEVICE).train(train), tuple(tensor.to(DEVICE) for tensor in inputs)


def mode_of(model):
    return getattr(model, "compile_mode", None)


def tensor_of(output):
    return getattr(output, "logits", output)


def call(model, *inputs):
    """torch's ahead-of-time tools want a function at the top level of a module."""
    return tensor_of(model(*inputs))


class Called(nn.Module):
    """torch.export wants a module that returns tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return call(self.model, *inputs)
