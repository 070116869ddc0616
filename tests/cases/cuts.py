"""Models whose gradients or buffers a careless cut would change. Each is judged by a whole-graph torch.compile.

`pieces` is how many distinct ones it has.
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.cases.blocks import WIDTH, Block, Stack
from tests.support.inside import case


class Blind(torch.autograd.Function):
    """Gives its second argument no gradient, though autograd's graph leads to it."""

    @staticmethod
    def forward(ctx, seen, unseen):
        return seen * 0.5 + unseen

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.5, None


def blind_backward(ctx, gradient):
    return gradient, None


def add(seen, unseen):
    return seen + unseen


def count(total):
    total.add_(1)


# Unlike `torch.library.custom_op`, this imports no compiler, and the write raises no version counter.
LIBRARY = torch.library.Library("cuts", "DEF")
LIBRARY.define("blind(Tensor seen, Tensor unseen) -> Tensor")
LIBRARY.impl("blind", add, "CompositeExplicitAutograd")
torch.library.register_autograd("cuts::blind", blind_backward, lib=LIBRARY)
LIBRARY.define("count(Tensor(a!) total) -> ()")
LIBRARY.impl("count", count, "CompositeExplicitAutograd")
blind = torch.ops.cuts.blind


def in_pieces(compile, target):
    """Where the runner asks for eager, as its reference, this gives torch.compile."""
    is_reference = compile(add) is add
    return torch.compile(target, backend="aot_eager") if is_reference else compile(target, split_blocks=True)


def trained(compile, model, loss=lambda results: results[0].sum(), calls=1):
    compiled = in_pieces(compile, model)
    results = [compiled(torch.randn(3, WIDTH)) for _ in range(calls)]
    sum(map(loss, results)).backward()
    return results, [weight.grad for weight in model.parameters()], list(model.buffers())


class WithSide(Block):
    """Its second result has a weight of its own, and a backward that makes NaN of zeros."""

    def __init__(self):
        super().__init__()
        self.side = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x), self.side(x).mul(0).sqrt()


class Using(Stack):
    """`use` is given the result so far and a block's second one. It returns the next input and something to keep."""

    def __init__(self, use, block=WithSide):
        super().__init__(block, layers=2)
        self.use = use

    def forward(self, x):
        x, sides, kept = self.first(x), [], []
        for block in self.blocks:
            x, side = block(x)
            sides.append(side)
        for side in sides:
            x, one = self.use(x, side)
            kept.append(one)
        return self.last(x), kept


@case(pieces=3, backend="inductor")
def a_value_is_only_detached(compile):
    return trained(compile, Using(lambda x, side: (x, side.detach())))


@case(pieces=3)
def a_value_has_uses_but_none_with_a_gradient(compile):
    def use(x, side):
        with torch.no_grad():
            doubled = side * 2
        x = x.type_as(side).expand_as(side) + torch.zeros_like(side) + (side > 0)
        x = checkpoint(lambda x, side: x + side.detach(), x, side, use_reentrant=False)
        side.sin()
        return x, (side.argmin(), side.long(), side.data + 1, doubled)

    return trained(compile, Using(use))


@case(pieces=2)
def an_autograd_function_gives_no_gradient(compile):
    return trained(compile, Using(lambda x, side: (Blind.apply(x, side), 0)))


@case(pieces=2)
def a_custom_op_gives_no_gradient(compile):
    return trained(compile, Using(lambda x, side: (blind(x, side), 0)))


@case(pieces=2)
def a_view_is_only_detached(compile):
    class Viewing(WithSide):
        def forward(self, x):
            side = super().forward(x)[1]
            return Block.forward(self, x), (side, side.t())

    return trained(compile, Using(lambda x, sides: (x, sides[0].detach() + sides[1].t().detach()), Viewing))


class WithHiddenStates(Stack):
    def forward(self, x):
        hidden = [self.first(x)]
        for block in self.blocks:
            hidden.append(block(hidden[-1]))
        return self.last(hidden[-1]), hidden


@case(pieces=3)
def only_an_early_output_is_differentiated(compile):
    return trained(compile, WithHiddenStates(), lambda results: results[1][1].sum())


@case(pieces=3)
def the_caller_writes_to_an_output(compile):
    return trained(compile, WithHiddenStates(), lambda results: results[0].mul_(2).sum())


@case(pieces=2)
def an_early_output_is_returned_with_its_view(compile):
    class Model(WithHiddenStates):
        def forward(self, x):
            y, hidden = super().forward(x)
            return y, hidden[1], hidden[1].t()

    return trained(compile, Model(layers=2), lambda results: results[2].sum())


class Centred(Stack):
    """Reads a buffer before its blocks. `update` writes to it after them."""

    def __init__(self, update):
        super().__init__(layers=2)
        self.update = update
        self.register_buffer("mean", torch.ones(WIDTH))

    def forward(self, x):
        x = self.middle(F.gelu(self.first(x) - self.mean))
        with torch.no_grad():
            self.update(self.mean, x)
        return (x,)


@case(pieces=1)
def a_buffer_is_written_later_through_a_view(compile):
    return trained(compile, Centred(lambda mean, x: mean[:2].lerp_(x[0, :2], 0.5)))


@case(pieces=1)
def a_buffer_is_written_later_by_batch_norm(compile):
    return trained(compile, Centred(lambda mean, x: F.batch_norm(x, mean, torch.ones(WIDTH), training=True)))


@case(pieces=1)
def a_buffer_is_written_later_by_a_custom_op(compile):
    return trained(compile, Centred(lambda mean, x: torch.ops.cuts.count(mean)))


@case(pieces=3)
def blocks_keep_statistics_over_two_calls(compile):
    class Counting(Block):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(WIDTH)
            self.register_buffer("total", torch.zeros(WIDTH))

        def forward(self, x):
            self.total.add_(x.detach().sum(0))
            return super().forward(x)

    return trained(compile, Stack(Counting), calls=2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, past):
        query, key, value = self.qkv(x).chunk(3, -1)
        key, value = self.remember(past, key, value)
        return x + self.out(F.scaled_dot_product_attention(query, key, value)), (key, value)

    def remember(self, past, key, value):
        return torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)


class Decoder(Stack):
    def forward(self, x, cache):
        x, presents = self.first(x).tanh(), []
        for block, past in zip(self.blocks, cache):  # noqa: B905
            x, present = block(x, past)
            presents.append(present)
        return self.last(x), presents


@case(pieces=3)
def a_kv_cache_that_grows_in_training(compile):
    model, cache = Decoder(Attention), [torch.randn(2, 1, 1, 5, WIDTH) for _ in range(4)]
    y, presents = in_pieces(compile, model)(torch.randn(1, 1, 1, WIDTH), cache)
    y.sum().backward()
    return y, presents, [weight.grad for weight in model.parameters()]


@case(pieces=3)
@torch.inference_mode()
def a_static_kv_cache(compile):
    class Static(Attention):
        def remember(self, past, key, value):
            return past[0].index_copy_(2, torch.tensor([1]), key), past[1].index_copy_(2, torch.tensor([1]), value)

    cache = [(torch.randn(1, 1, 5, WIDTH), torch.randn(1, 1, 5, WIDTH)) for _ in range(4)]
    return in_pieces(compile, Decoder(Static))(torch.randn(1, 1, 1, WIDTH), cache)[0], cache


@case(pieces=3)
def transforms_after_the_blocks(compile):
    model, energy = Stack(), Stack(layers=2)

    def derivatives(x):
        x = model.middle(x)
        forces = torch.func.vmap(torch.func.grad(lambda row: energy(row).sum()))(x)
        return forces, torch.func.jacrev(energy)(x[0])

    with torch.no_grad():
        return in_pieces(compile, derivatives)(torch.randn(3, WIDTH))


def slope(y, weight):
    return torch.autograd.grad(y.sum(), weight, allow_unused=True, materialize_grads=True, retain_graph=True)[0]


@case(pieces=1)
def the_forward_calls_autograd(compile):
    torch.compiler.allow_in_graph(slope)

    class Model(Stack):
        def forward(self, x):
            y = super().forward(x)
            return y, slope(y, self.first.weight)

    return trained(compile, Model(layers=2))
