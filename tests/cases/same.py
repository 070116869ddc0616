"""Nothing that matters changes between the runs, so the second traces nothing and imports no compiler."""

import collections
import copy
import dataclasses
import enum
import functools
import inspect
import math
import pickle
import sys
import threading

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.inside import CHANGED, RUN, case, gradients


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + F.gelu(self.linear(self.norm(x)))

    def decode(self, x, scale=2):
        return self.linear(x) * scale


class Scaler:
    def __init__(self):
        self.weight = torch.randn(4)

    def __call__(self, x):
        return (x * self.weight).sin()


@case
def instance(compile):
    model = Block()
    keys = list(model.state_dict())
    assert compile(model) is model
    assert type(model) is Block
    assert list(model.state_dict()) == keys
    return gradients(model, model(torch.randn(2, 4)))


@case
def decorated_class(compile):
    @compile
    class Model(Block):
        def forward(self, x):
            return super().forward(x).cos()

    return Model()(torch.randn(2, 4)), Model()(torch.randn(2, 4))


@case
def class_with_torchs_forward(compile):
    @compile
    class Model(nn.Sequential):
        pass

    return Model(nn.Linear(4, 4), nn.ReLU())(torch.randn(2, 4))


@case
def method_in_a_class_body(compile):
    class Model(Block):
        @compile
        def forward(self, x):
            return self.linear(x).exp()

        @compile
        @staticmethod
        def shift(x):
            return x + 1

        @compile
        @classmethod
        def grow(cls, x):
            return x * 3

    x = torch.randn(2, 4)
    return Model()(x), Model.shift(x), Model().grow(x)


@case
def bound_method(compile):
    model = Block()
    model.decode = compile(model.decode)
    return model.decode(torch.randn(2, 4), scale=3)


@case
def named_method(compile):
    return compile(Block(), method_name="decode").decode(torch.randn(2, 4))


@case
def function(compile):
    return compile(lambda x, *rest, gain=2.0: (x * gain + rest[0]).relu())(torch.randn(3), torch.randn(3))


@case
def partial_and_builtin(compile):
    x = torch.randn(3)
    return compile(functools.partial(torch.add, alpha=2))(x, x), compile(torch.tanh)(x), compile(F.softplus)(x)


@case
def callable_that_is_no_module(compile):
    scaler = Scaler()
    assert compile(scaler) is scaler
    x = torch.randn(4)
    return scaler(x), copy.deepcopy(scaler)(x), pickle.loads(pickle.dumps(scaler))(x)


@case
def class_that_is_no_module(compile):
    @compile
    class Shifter(Scaler):
        def __call__(self, x):
            return x + self.weight

    return Shifter()(torch.randn(4))


@case
def copies_use_their_own_weights(compile):
    model, x = compile(Block()), torch.randn(2, 4)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for twin in twins:
        nn.init.normal_(twin.linear.weight)
        assert type(twin.forward) is type(model.forward)
    return model(x), [twin(x) for twin in twins], model.to(torch.float64)(x.double())


@case
def class_patched_after_its_instance_was_compiled(compile):
    class Model(Block):
        pass

    model, x = compile(Model()), torch.randn(2, 4)
    before = model(x)
    Model.forward = lambda self, x: self.linear(x).neg()
    return before, model(x)


@case
def nested_decorators(compile):
    @compile
    class Inner(Block):
        pass

    model = nn.Sequential(Inner(), compile(Block()), compile(compile(nn.Linear(4, 4))))
    return compile(model)(torch.randn(2, 4))


@case
def graph_break_in_a_nested_decorator(compile):
    @compile
    def inner(x):
        x = x.sin()
        print("inner")
        return x.cos()

    return compile(lambda x: inner(x * 2) + 1)(torch.randn(3))


@case
def several_threads(compile):
    model, inputs, results = compile(Block(5)), torch.randn(4, 2, 5).unbind(), {}
    together = threading.Barrier(4)

    def work(index):
        together.wait()
        results[index] = [model(inputs[index]) for _ in range(3)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[index] for index in range(4)]


@case(backend="eager")
def eager_backend(compile):
    model = compile(Block())
    return gradients(model, model(torch.randn(2, 4)))


@case
def user_code_runs_once_across_graph_breaks(compile):
    events = []

    class Noisy(Block):
        def forward(self, x, sign):
            gain = 2
            scale = lambda t: t * gain  # noqa: E731
            x = self.linear(x)
            events.append("before")
            print("half way")
            with torch.no_grad():
                offset = x.sum()
                if offset * 0 + sign > 0:
                    events.append("positive")
            return scale(x) + offset

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.noisy = Noisy()

        def forward(self, x, sign):
            return self.noisy(x.relu(), sign).tanh()

    model, x = compile(Outer()), torch.randn(2, 4)
    return [model(x, torch.tensor(sign)) for sign in (1.0, -1.0)], events


@case
def graph_break_in_a_loop(compile):
    class Loop(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x = block(x)
                print(len(x))
            return x

    return compile(Loop([Block(6), Block(6)]))(torch.randn(2, 6))


@case
def dynamic_from_the_first_call(compile):
    def pool(x, batch, unused=None):
        return x.sum(0) + batch["ids"][0].sum(-1)

    pool = compile(pool, dynamic_arg_dims={"x": 0, "batch.ids": [-1], "unused": 0})
    inputs = [(torch.randn(n, 2), {"ids": [torch.randn(2, n + 3)]}) for n in (1, 0, 2 + RUN, 7 * RUN)]
    return [pool(*arguments) for arguments in inputs], [vars(x) == {} for x, _ in inputs]


@case
def dynamic_across_a_graph_break(compile):
    def twice(x):
        y = x.sin()
        print("break")
        return y.cos().view(-1)

    twice = compile(twice, dynamic_arg_dims={"x": 0})
    return [twice(torch.randn(n, 2)) for n in (2 + RUN, 9)]


@case
def automatic_dynamic_shapes(compile):
    double = compile(lambda x, n: x.flip(0) * n)
    return [double(torch.randn(size), n) for size, n in ((4, 2), (5, 3), (5 + RUN, 3 + RUN))]


@case
def hooks_with_other_ids(compile):
    for _ in range(3 * RUN):
        nn.Identity().register_forward_hook(print)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    shift = torch.randn(4)
    model[0].register_forward_hook(lambda module, args, out: out * 2)
    model[0].register_forward_hook(lambda module, args, kwargs, out: out + shift, with_kwargs=True)
    model[1].register_forward_pre_hook(lambda module, args: (args[0] - 1,))
    return compile(model)(torch.randn(2, 4))


@case
def method_that_was_not_traced_is_edited(compile):
    class Model(Block):
        if CHANGED:

            def describe(self):
                return "new"

    return compile(Model())(torch.randn(2, 4))


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    mode: Mode


Pair = collections.namedtuple("Pair", "low high")


@case
def python_objects_in_and_out(compile):
    def split(batch, table, seen):
        scale = math.sqrt(2) if batch.mode is Mode.FAST else math.inf
        seen["last"] = batch.values * scale
        return Batch(batch.values + table["shift"], Mode.EXACT), Pair(*batch.values.chunk(2)), torch.float16

    seen = {}
    batch, pair, dtype = compile(split)(Batch(torch.randn(4), Mode.FAST), {"shift": torch.randn(4)}, seen)
    return batch.values, batch.mode, pair.high, dtype, seen


@case
def attribute_is_written(compile):
    class Counting(Block):
        def forward(self, x):
            self.last = self.linear(x)
            return self.last * 2

    model = compile(Counting())
    return model(torch.randn(2, 4)), model.last


@case
def inference_mode(compile):
    model = compile(Block(7))
    with torch.inference_mode():
        return model(torch.randn(2, 7))


@case
def block_used_32_times(compile):
    @compile
    class Layer(Block):
        def forward(self, x):
            return super().forward(x) / 2

    return nn.Sequential(*(Layer() for _ in range(32)))(torch.randn(2, 4, requires_grad=True))


@case
def blocks_decorated_one_by_one(compile):
    blocks = [compile(nn.Sequential(nn.Linear(3, 3), nn.Sigmoid())) for _ in range(32)]
    return nn.Sequential(*blocks)(torch.randn(2, 3, requires_grad=True))


@case
def recursion_limit_under_inspect(compile):
    def step(x):
        return x * inspect.unwrap(decorated)()

    decorated = functools.wraps(lambda: 2)(lambda: 3)
    sys.setrecursionlimit(2000 + RUN)  # as Inductor raises it, in the cold process alone
    return compile(step)(torch.randn(3))


@case
def set_that_is_searched_has_another_order(compile):
    numbers = frozenset([8, 0] if CHANGED else [0, 8])  # the two share a slot, so the first one in comes first
    return compile(lambda x: x + (8 in numbers) + (int in numbers) + len(numbers) + max(numbers))(torch.randn(3))


@case
def set_that_is_only_passed_on_has_another_order(compile):
    numbers = frozenset([8, 0] if CHANGED else [0, 8])
    table, row = {"a": numbers}, [numbers]

    class Holder:
        def __init__(self, items):
            self.items = items

    def step(x):
        found = [table["a"], table.get("b", numbers), next(iter(row)), *row + row, *list(row), *tuple(reversed(row))]
        found.append(Holder(numbers).items)
        for _, (each, _) in enumerate(zip(found, found, strict=True)):
            x = x + (8 in each)
        return x

    return compile(step)(torch.randn(3))


# Last, because aot_eager runs a primitive of torch's here that imports Dynamo, though it traces nothing.
@case(imports_dynamo=True)
def restart_analysis(compile):
    class Model(nn.LayerNorm):
        def forward(self, x, floor):
            return super().forward(x).clamp(min=floor)

    return compile(Model(4), dynamic=True)(torch.randn(5 + RUN, 4), 0.3)


@case
def a_loader_marks_the_modules(compile):
    block, scaler = Block(), Scaler()
    vars(block).update({"is_initialized": True} if CHANGED else {})
    return compile(lambda x: block(x) * len(scaler.__dict__))(torch.randn(2, 4))
