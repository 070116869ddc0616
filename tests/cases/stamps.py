"""Models whose like blocks are stamped out, or must not be. `stamped` is how many of their five blocks are."""

import functools
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.inside import case, gradients

WIDTH, LAYERS = 4, 5


class Block(nn.Module):
    """Its `step` is what a case varies."""

    def __init__(self, index):
        super().__init__()
        self.index, self.linear, self.scale = index, nn.Linear(WIDTH, WIDTH), 0.5

    def forward(self, x, *rest, **keywords):
        return self.step(x + self.linear(x).tanh() * self.scale, *rest, **keywords)

    def step(self, x):
        return x


class Stack(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.blocks = nn.ModuleList(block(index) for index in range(LAYERS))

    def forward(self, x, *rest):
        return self.loop(x.sin(), *rest)

    def loop(self, x, *rest):
        for block in self.blocks:
            x = block(x, *rest)
        return x


def stack(step=Block.step, loop=Stack.loop):
    return type("Model", (Stack,), {"loop": loop})(type("Layer", (Block,), {"step": step}))


def run(compile, model, *rest, **keywords):
    return gradients(
        model, compile(model, split_blocks=True, **keywords)(torch.randn(3, WIDTH, requires_grad=True), *rest)
    )


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Cache:
    def __init__(self, lengths=(2,) * LAYERS):
        self.layers = [Holder(keys=torch.randn(length, WIDTH)) for length in lengths]

    def update(self, new, index, options):
        layer = self.layers[index]
        layer.keys = torch.cat([layer.keys, new * options["gain"]])
        return layer.keys, None


def attend(self, x, cache):
    keys, _ = cache.update(x.cos(), self.index, {"gain": self.scale})
    return x + keys.sum(0) / len(keys)


@case(stamped=4)
def blocks_that_never_read_their_index(compile):
    return run(compile, stack())


@case(stamped=4)
@torch.no_grad()
def inference_with_views_and_writes(compile):
    def step(self, x):
        first, second = (x * 2).t().contiguous().chunk(2)
        return torch.cat([first.add_(1), second.max(0, keepdim=True)[0].expand(2, -1)]).t().contiguous()

    return compile(stack(step), split_blocks=True)(torch.randn(3, WIDTH))


@case(stamped=4)
def a_sequential(compile):
    return run(compile, nn.Sequential(nn.Tanh(), *map(Block, range(LAYERS))))


@case(stamped=4)
def dynamic_sizes(compile):
    model, x = stack(lambda self, x: x.view(x.shape[0], -1) / x.shape[0]), torch.randn(3, WIDTH, requires_grad=True)
    return gradients(model, compile(model, split_blocks=True, dynamic_arg_dims={"x": 0})(x))


@case(stamped=4)
def a_cache_that_is_updated_by_index(compile):
    cache = Cache()
    return run(compile, stack(attend), cache), [layer.keys for layer in cache.layers]


@case(stamped=4)
def a_cache_that_the_forward_makes(compile):
    def loop(self, x):
        cache = Cache.__new__(Cache)
        cache.layers = [Holder(keys=x * index) for index in range(LAYERS)]
        return Stack.loop(self, x, cache), [layer.keys for layer in cache.layers]

    return run(compile, stack(attend, loop))


@case(stamped=4)
def a_cache_that_is_longer_for_one_block(compile):
    cache = Cache((2, 2, 2, 7, 2))
    return run(compile, stack(attend), cache), [layer.keys for layer in cache.layers]


@case(stamped=4)
def a_tensor_for_each_block(compile):
    def loop(self, x, biases):
        for block, bias in zip(self.blocks, biases, strict=True):
            x = block(x, bias=bias)
        return x

    return run(compile, stack(lambda self, x, bias: x + bias, loop), [torch.randn(WIDTH) for _ in range(LAYERS)])


@case(stamped=3)
def an_object_for_each_block_of_which_one_differs(compile):
    def loop(self, x, states):
        for block, state in zip(self.blocks, states, strict=True):
            x = block(x, state)
        return x

    states = [Holder(bias=torch.randn(WIDTH), gain=3 if index == 2 else 2) for index in range(LAYERS)]
    return run(compile, stack(lambda self, x, state: x * state.gain + state.bias, loop), states)


@case(stamped=0)
def the_index_is_used_in_the_blocks_own_code(compile):
    class Layer(Block):
        def forward(self, x):
            return self.linear(x).tanh() * (2 if self.index == 3 else 1)

    return run(compile, Stack(Layer))


@case(stamped=4)
def the_index_is_used_in_a_submodule(compile):
    class Scale(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.index = index

        def forward(self, x):
            return x / (self.index + 1)

    model = stack(lambda self, x: self.after(x).cos())
    for block in model.blocks:
        block.after = Scale(block.index)
    return run(compile, model)


@case(stamped=4)
def the_index_is_read_by_name(compile):
    return run(compile, stack(lambda self, x: x * getattr(self, "index", 0) + vars(self)["index"]))


@case(stamped=4)
def the_index_is_in_the_repr(compile):
    model = stack(lambda self, x: x * ("3" in f"{self!r}"))
    type(model.blocks[0]).__repr__ = lambda self: f"block {self.index}"
    return run(compile, model)


@case(stamped=0)
def the_index_is_an_argument(compile):
    def loop(self, x):
        for index, block in enumerate(self.blocks):
            x = block(x, index)
        return x

    return run(compile, stack(lambda self, x, index: x * index, loop))


@case(stamped=3)
def two_kinds_of_block_take_turns(compile):
    def loop(self, x):
        for index, block in enumerate(self.blocks):
            x = block(x, index % 2 == 0)
        return x

    return run(compile, stack(lambda self, x, is_even: x.sin() if is_even else x.cos(), loop))


@case(stamped=3)
def one_block_is_in_eval_mode(compile):
    model = stack(lambda self, x: x * 2 if self.training else x)
    model.blocks[2].eval()
    return run(compile, model)


@case(stamped=3)
def one_block_has_a_hook(compile):
    model = stack()
    model.blocks[3].linear.register_forward_hook(lambda module, args, output: output * 2)
    return run(compile, model)


@case(stamped=3)
def one_block_has_a_forward_of_its_own(compile):
    model = stack()
    model.blocks[3].linear.forward = torch.cos
    return run(compile, model)


@case(stamped=3)
def one_block_has_another_closure(compile):
    def scaling(gain):
        return lambda x: x * gain

    model = stack(lambda self, x: self.after(x))
    for block in model.blocks:
        block.after = scaling(3 if block.index == 2 else 2)
    return run(compile, model)


@case(stamped=3)
def one_block_has_another_partial(compile):
    model = stack(lambda self, x: self.after(x))
    for block in model.blocks:
        block.after = functools.partial(torch.softmax, dim=int(block.index == 2))
    return run(compile, model)


@case(stamped=3)
def one_block_has_a_frozen_weight(compile):
    model = stack(lambda self, x: x * 2 if self.linear.bias.requires_grad else x)
    model.blocks[2].linear.bias.requires_grad_(False)
    return run(compile, model)


@case(stamped=4)
def all_blocks_share_a_submodule_and_a_config(compile):
    model, shared, config = stack(lambda self, x: self.shared(x) * self.config.gain), nn.Linear(4, 4), Holder(gain=2)
    for block in model.blocks:
        block.shared, block.config = shared, config
    return run(compile, model)


@case(stamped=3)
def a_block_asks_whether_it_is_the_last(compile):
    def loop(self, x):
        return Stack.loop(self, x, self.blocks[-1])

    return run(compile, stack(lambda self, x, last: x * 2 if self is last else x, loop))


@case(stamped=3)
def a_block_asks_whether_it_is_in_a_set(compile):
    model = stack(lambda self, x, chosen: x * 2 if self in chosen else x)
    return run(compile, model, {model.blocks[3]})


@case(stamped=3)
def a_block_asks_its_parent_for_the_last_block(compile):
    model = stack(lambda self, x: x * 2 if self is self.context.last else x)
    context = Holder(last=model.blocks[-1])
    for block in model.blocks:
        block.context = context
    return run(compile, model)


@case(stamped=4)
def a_block_is_looked_up_by_its_id(compile):
    model = stack(lambda self, x, gains: x * gains.get(id(self), 1))
    return run(compile, model, {id(model.blocks[3]): 2})


@case(stamped=3)
def the_first_input_is_also_given_to_each_block(compile):
    return run(compile, stack(lambda self, x, first: x * first, lambda self, x: Stack.loop(self, x, x)))


@case(stamped=4)
def the_first_input_is_also_in_an_object(compile):
    def loop(self, x):
        context = Holder()
        context.first = x
        return Stack.loop(self, x, context)

    return run(compile, stack(lambda self, x, context: x * context.first, loop))


@case(stamped=4)
def the_first_input_is_also_in_a_closure(compile):
    def loop(self, x):
        return Stack.loop(self, x, lambda: x)

    return run(compile, stack(lambda self, x, first: x * first(), loop))


@case(stamped=3)
def the_first_blocks_weight_is_also_given_to_each_block(compile):
    def loop(self, x):
        return Stack.loop(self, x, [self.blocks[0].linear.bias])

    return run(compile, stack(lambda self, x, shared: x * shared[0], loop))


@case(stamped=3)
def the_model_uses_a_part_of_the_first_block_under_another_name(compile):
    model = stack(loop=lambda self, x: Stack.loop(self, self.first(x)))
    model.first = model.blocks[0].linear
    return run(compile, model)


@case(stamped=4)
def two_blocks_have_one_weight(compile):
    model = stack()
    model.blocks[3].linear.weight = model.blocks[0].linear.weight
    return run(compile, model)


@case(stamped=3)
def one_blocks_argument_is_also_read_from_its_object(compile):
    class Layer(Block):
        def forward(self, x, bias, biases):
            return self.linear(x).tanh() * bias + biases.b0

    def loop(self, x, biases):
        x = x + biases.b0
        for index, block in enumerate(self.blocks):
            x = block(x, getattr(biases, f"b{index}"), biases)
        return x

    biases = Holder(**{f"b{index}": torch.randn(WIDTH) for index in range(LAYERS)})
    return run(compile, type("Model", (Stack,), {"loop": loop})(Layer), biases)


FIRST_KEYS = torch.ones(WIDTH)


@case(stamped=4)
def a_call_with_the_index_returns_an_input(compile):
    def keys_of(cache, index):
        return cache.layers[index].keys

    return run(compile, stack(lambda self, x, cache: x + keys_of(cache, self.index).sum(0)), Cache())


@case(stamped=0)
def one_blocks_keys_are_also_a_global(compile):
    def keys_of(cache, index):
        return cache[index] if index else FIRST_KEYS

    class Layer(Block):
        def forward(self, x, cache):
            return self.linear(x).tanh() * keys_of(cache, self.index) + FIRST_KEYS

    def loop(self, x, cache):
        return Stack.loop(self, x + FIRST_KEYS, cache)

    return run(compile, type("Model", (Stack,), {"loop": loop})(Layer), [torch.randn(WIDTH) for _ in range(LAYERS)])


@case(stamped=3)
def the_loop_changes_what_the_blocks_read(compile):
    def loop(self, x, context):
        for index, block in enumerate(self.blocks):
            if index == 3:
                context.gain = 3
            x = block(x, context)
        return x

    return run(compile, stack(lambda self, x, context: x * context.gain, loop), Holder(gain=2))


GAIN = 2


@case(stamped=3)
def the_loop_changes_a_global(compile):
    def loop(self, x):
        global GAIN
        for index, block in enumerate(self.blocks):
            if index == 3:
                GAIN = 3
            x = block(x)
        GAIN = 2
        return x

    return run(compile, stack(lambda self, x: x * GAIN, loop))


@case(stamped=3)
def the_loop_writes_to_one_block(compile):
    def loop(self, x):
        self.blocks[3].scale = 2.0
        return Stack.loop(self, x)

    return run(compile, stack(loop=loop))


@case(stamped=3)
def the_loop_turns_off_gradients_for_some(compile):
    def loop(self, x):
        for index, block in enumerate(self.blocks):
            with torch.set_grad_enabled(index < 3):
                y = block(x)
            x = x + y
        return x

    return run(compile, stack(lambda self, x: x * 2 if torch.is_grad_enabled() else x, loop))


@case(stamped=4)
def each_block_counts_and_reads_the_count(compile):
    def step(self, x, counter):
        counter.calls += 1
        return x * counter.calls

    class Layer(Block):
        def forward(self, x, counter):
            return self.linear(step(self, x, counter)).tanh()

    counter = Holder(calls=0)
    return run(compile, Stack(Layer), counter), counter.calls


@case(stamped=0)
def a_call_writes_what_the_block_reads_later(compile):
    def note(context, index):
        if index == 3:
            context.gain = 5

    class Layer(Block):
        def forward(self, x, context):
            note(context, self.index)
            return self.linear(x).tanh() * context.gain

    return run(compile, Stack(Layer), Holder(gain=2))


@case(stamped=0)
def each_block_appends_to_a_list(compile):
    def step(self, x, seen):
        seen.append(x)
        return x * len(seen)

    return run(compile, stack(step), seen := []), seen


@case(stamped=0)
def each_block_keeps_its_output(compile):
    def step(self, x):
        self.kept = x.detach()
        return x

    model = stack(step)
    return run(compile, model), [block.kept for block in model.blocks]


@case(stamped=0)
def each_block_takes_from_a_generator(compile):
    def loop(self, x):
        return Stack.loop(self, x, (gain + 1 for gain in range(LAYERS)))

    return run(compile, stack(lambda self, x, gains: x * next(gains), loop))


@case(stamped=0, is_stored=False)
def each_block_draws_a_python_number(compile):
    class Layer(Block):
        def forward(self, x):
            return self.linear(x).tanh() + random.uniform(0, 1)

    random.seed(0)
    return run(compile, Stack(Layer))


@case(stamped=4)
def each_block_keeps_its_input_where_the_first_was_already(compile):
    def step(x, context):
        context.last = x
        return x.sin()

    class Layer(Block):
        def forward(self, x, context):
            return self.linear(step(x, context)).tanh()

    def loop(self, x, context):
        context.last = x
        return Stack.loop(self, x, context), context.last

    return run(compile, type("Model", (Stack,), {"loop": loop})(Layer), Holder())


ACTIVE = Holder(layer=None)


class Scoped(Block):
    def forward(self, x, *rest):
        previous, ACTIVE.layer = ACTIVE.layer, [self.linear]
        x = self.step(ACTIVE.layer[0](x).tanh(), *rest)
        ACTIVE.layer = previous
        return x


@case(stamped=4)
def each_block_sets_a_global_object_and_puts_it_back(compile):
    return run(compile, Stack(type("Layer", (Scoped,), {"step": attend})), Cache()), ACTIVE.layer


@case(stamped=0)
def a_call_with_the_index_reads_what_the_block_has_set(compile):
    def shift(x, index):
        return x + ACTIVE.layer[0].bias if index == 3 and ACTIVE.layer else x + 1

    class Layer(Block):
        def forward(self, x):
            ACTIVE.layer = [self.linear]
            x = shift(self.linear(x).tanh(), self.index)
            ACTIVE.layer = None
            return x

    return run(compile, Stack(Layer))


@case(stamped=4)
def each_block_hooks_a_gradient(compile):
    def hook(x):
        x.register_hook(lambda gradient: gradient * 2)

    class Layer(Block):
        def forward(self, x):
            y = self.linear(x).tanh()
            hook(y)
            return y + 1

    return run(compile, Stack(Layer))


@case(stamped=0)
def each_block_hooks_the_gradient_of_its_input(compile):
    class Layer(Block):
        def forward(self, x):
            x.register_hook(lambda gradient: gradient * 2)
            return self.linear(x).tanh()

    def loop(self, x):
        for block in self.blocks:
            x = block(x) + x
        return x

    return run(compile, type("Model", (Stack,), {"loop": loop})(Layer))


@case(stamped=3)
def the_loop_changes_the_shape_of_a_shared_tensor(compile):
    def loop(self, x):
        shared = x.detach().sum(0)
        for index, block in enumerate(self.blocks):
            if index == 3:
                shared.unsqueeze_(0)
            x = block(x, shared)
        return x

    # For `shared` itself, Dynamo keeps the shape from before the change.
    return run(compile, stack(lambda self, x, shared: x * (shared + 1).dim(), loop))


@case(stamped=4)
def each_block_checkpoints_a_part(compile):
    return run(compile, stack(lambda self, x: checkpoint(lambda y: self.linear(y).sin(), x, use_reentrant=False)))


@case(stamped=4)
def each_block_has_an_autograd_function(compile):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return -gradient * ctx.saved_tensors[0]

    return run(compile, stack(lambda self, x: Reverse.apply(x)))


@case(stamped=4)
def each_block_writes_to_a_buffer(compile):
    def step(self, x):
        self.seen[0] = x[0].detach()
        self.seen.mul_(2)
        return x

    model = stack(step)
    for block in model.blocks:
        block.register_buffer("seen", torch.zeros(2, WIDTH))
    return run(compile, model)


@case(stamped=8)
def the_blocks_run_twice_around_a_graph_break(compile):
    def around(self, x):
        x = Stack.loop(self, x.cos())
        torch._dynamo.graph_break()
        return Stack.loop(self, x.cos())

    model = stack()
    type(model).forward = around
    return run(compile, model)
