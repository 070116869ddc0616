"""Models with repeated blocks, compiled with split_blocks. `pieces` is how many distinct ones each has."""

import os

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.support.inside import case, gradients

WIDTH, SHIFT = 8, int(os.environ.get("SHIFT", 2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)
        self.scale = 0.5

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu()) * self.scale


class Stack(nn.Module):
    def __init__(self, block=Block, layers=4):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.blocks = nn.ModuleList(block() for _ in range(layers))

    def forward(self, x):
        return self.last(self.middle(self.first(x).tanh()))

    def middle(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def trained(compile, model, **keywords):
    return gradients(model, compile(model, split_blocks=True, **keywords)(torch.randn(3, WIDTH)))


@torch.no_grad()
def served(compile, model, **keywords):
    return compile(model, split_blocks=True, **keywords)(torch.randn(3, WIDTH)), list(model.buffers())


@case(pieces=3)
def inference(compile):
    return served(compile, Stack())


@case(pieces=3, backend="inductor")
def training(compile):
    return trained(compile, Stack())


@case(pieces=4)
def one_block_differs(compile):
    model = Stack()
    model.blocks[2].scale = 3.0
    return trained(compile, model)


@case(pieces=4)
def one_block_is_frozen(compile):
    model = Stack()
    model.blocks[1].requires_grad_(False)
    return trained(compile, model)


@case(pieces=3)
def tied_weights(compile):
    model = Stack()
    model.blocks[3].up.weight = model.blocks[0].up.weight
    return trained(compile, model)


@case(pieces=3)
def dynamic_sizes_and_floats(compile):
    model = Stack()
    compiled = compile(model, split_blocks=True, dynamic=True)
    return [gradients(model, compiled(torch.randn(rows, WIDTH))) for rows in (3, 5)]


@case(pieces=3)
def checkpointed(compile):
    class Model(Stack):
        def middle(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    return trained(compile, Model())


@case(pieces=3, slack=2e-2)
def autocast_and_no_grad_inside(compile):
    class Model(Stack):
        def forward(self, x):
            with torch.no_grad(), torch.autocast("cpu"):
                hidden = self.middle(self.first(x))
            return self.last(hidden.float()), hidden

    return trained(compile, Model())


@case(pieces=3)
def values_that_skip_blocks(compile):
    class Model(Stack):
        def forward(self, x):
            seen = [self.first(x).contiguous()]
            for block in self.blocks:
                seen.append(block(seen[-1]))
            return self.last(seen[-1] + seen[1]), seen, x

    return trained(compile, Model())


class Cached(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.ones(3, WIDTH))

    def forward(self, x):
        self.cache.add_(super().forward(x))
        return self.cache.sin()


@case(pieces=3)
def blocks_write_to_their_buffers(compile):
    return served(compile, Stack(Cached))


class InPlace(Block):
    def forward(self, x):
        x += self.down(self.up(x.sin()).relu())
        return x


@case(pieces=3)
def residual_in_place(compile):
    return served(compile, Stack(InPlace))


@case(pieces=2)
def residual_in_place_in_training(compile):
    class Shifted(InPlace):
        def forward(self, x):
            x += self.down(self.up(x * 2).relu())
            return x

    class Model(Stack):
        def forward(self, x):
            return self.last(self.middle(self.first(x)))

    return trained(compile, Model(Shifted))


@case(pieces=2)
def a_view_sees_later_writes(compile):
    class Model(Stack):
        def forward(self, x):
            x = self.first(x)
            flat = x.view(-1)
            return self.last(self.middle(x)), flat * 2

    return served(compile, Model(InPlace))


@case(pieces=1)
def a_mode_that_cannot_be_set_up_again(compile):
    class Model(Stack):
        def forward(self, x):
            with sdpa_kernel(SDPBackend.MATH):
                return super().forward(x)

    return trained(compile, Model())


@case(pieces=1)
def a_shape_changed_in_place(compile):
    class Model(Stack):
        def forward(self, x):
            return self.last(self.middle(self.first(x)).unsqueeze_(0))

    return served(compile, Model())


def shifted(x):
    return x + SHIFT


@case(pieces=3)
def blocks_call_untraced_code(compile):
    torch.compiler.allow_in_graph(shifted)

    class Calling(Block):
        def forward(self, x):
            return shifted(super().forward(x))

    return trained(compile, Stack(Calling))


@case(pieces=4, variants=2)
@torch.no_grad()
def two_variants_differ_only_inside_their_pieces(compile):
    models = Stack(), Stack()
    for block in models[1].blocks:
        block.scale = 3.0
    return [compile(model, split_blocks=True, dynamic=False)(torch.randn(3, WIDTH)) for model in models]
