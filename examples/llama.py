"""A small Llama-style model, whose feed-forward layers can be a mixture of experts."""

import torch
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.fx.traceback import annotate

VOCABULARY, HEAD_WIDTH, EXPERTS = 63, 8, 4  # an odd vocabulary, so that shards are uneven


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight


class Attention(nn.Module):
    def __init__(self, width, length):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(width, width, bias=False) for _ in range(4))
        angles = torch.outer(torch.arange(length), 10_000 ** -torch.linspace(0, 1, HEAD_WIDTH // 2))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)
        self.register_buffer("mask", torch.full((length, length), -torch.inf).triu(1), persistent=False)

    def rotated(self, x):
        a, b = x.chunk(2, -1)
        return torch.cat((a * self.cos - b * self.sin, a * self.sin + b * self.cos), -1)

    def forward(self, x):
        q, k, v = (w(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        scores = self.rotated(q) @ self.rotated(k).transpose(2, 3) / HEAD_WIDTH**0.5 + self.mask
        return self.wo((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = nn.Linear(width, 2 * width, bias=False), nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """Each token goes to one expert. Every expert has a slot for every token, so all shapes are static."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, EXPERTS, bias=False)
        self.up = nn.Parameter(torch.randn(EXPERTS, width, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, width, width) / width**0.5)
        self.mesh = None  # over which the experts are spread

    def exchanged(self, slots):
        return collectives.all_to_all_single_autograd(slots.contiguous(), None, None, self.mesh)

    def forward(self, x):
        tokens, ranks = x.flatten(0, 1), self.mesh.size()
        weight, choice = self.router(tokens).softmax(-1).max(-1)
        chosen = (torch.arange(EXPERTS, device=x.device)[:, None] == choice)[..., None]
        with annotate({"EP": "dispatch"}):
            slots = self.exchanged(tokens * chosen).unflatten(0, (ranks, -1))
        with annotate({"EP": "compute"}):
            slots = F.silu(slots @ self.up.to_local()) @ self.down.to_local()
        with annotate({"EP": "combine"}):
            tokens = self.exchanged(slots.flatten(0, 1)).sum(0)
        return (tokens * weight[:, None]).view_as(x)


class Block(nn.Module):
    def __init__(self, width, length, experts):
        super().__init__()
        self.attention_norm, self.attention = Norm(width), Attention(width, length)
        self.feed_forward_norm, self.feed_forward = Norm(width), (Experts if experts else FeedForward)(width)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed_forward(self.feed_forward_norm(x))


class Llama(nn.Module):
    def __init__(self, layers, width, length, experts=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, length, experts) for _ in range(layers))
        self.norm, self.head = Norm(width), nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens, targets):
        """The summed loss of this rank's tokens."""
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten(), reduction="sum")
