"""Ordinary programs whose ids, hashes or orders differ in each process, and that hit all the same."""

import collections
import enum
import inspect
import uuid

import torch
from beartype import beartype
from torch import nn
from torch.func import functional_call, grad, vmap

from tests.support.inside import CHANGED, case


class Kind(enum.Enum):
    TEXT = "text"
    IMAGE = "image"


class Name:
    def __init__(self, text):
        self.text = text

    def __hash__(self):
        return hash(self.text)

    def __eq__(self, other):
        return self.text == other.text


BY_ID = {uuid.UUID(int=1): 2.0, uuid.UUID(int=2): 3.0}


@case
def dict_keyed_by_an_enum(compile):
    return compile(lambda x, kind: x * {Kind.TEXT: 2, Kind.IMAGE: 3}[kind])(torch.randn(2), Kind.TEXT)


if torch.__version__ >= "2.13":  # before that, Dynamo itself does not trace it

    @case
    def dict_keyed_by_a_uuid(compile):
        return compile(lambda x, key: x * BY_ID[key])(torch.randn(2), [*BY_ID][1])


GAINS = {Name("first"): 2.0}


def scale(x):
    return x * GAINS[Name("first")]


@case
def untraced_code_uses_a_key_with_a_hash_method(compile):
    torch.compiler.allow_in_graph(scale)
    return compile(lambda x: scale(x) + 1)(torch.randn(2))


@case
def per_sample_gradients(compile):
    net = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    weights = {name: weight.detach() for name, weight in net.named_parameters()}
    gradients = vmap(grad(lambda weights, x: functional_call(net, weights, (x,)).sum()), in_dims=(None, 0))
    return compile(gradients)(weights, torch.randn(3, 2))


@case
def local_namedtuple(compile):
    output = collections.namedtuple("Output", "logits hidden")
    got = compile(lambda x: output(x + 1, x * 2))(torch.randn(2))
    return got, type(got) is output


@case
def beartype_on_the_entry_point_and_inside(compile):
    @beartype
    def inner(x: torch.Tensor, gain: float | None = None) -> torch.Tensor:
        return x.relu()

    @beartype
    def outer(x: torch.Tensor, flags: tuple[bool, int]) -> torch.Tensor:
        return inner(x) + 1

    return compile(outer)(torch.randn(2), (True, 1))


@case
def exported_module(compile):
    return compile(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)).module())(torch.randn(2))


@case
def op_that_forward_imports(compile):
    def step(x):
        import tests.cases.late_ops  # noqa: F401

        return torch.ops.late.twice(x) + 1

    return compile(step)(torch.randn(2))


def train(compile, optimizer, net, **keywords):
    step = compile(optimizer.step, **keywords)
    for _ in range(2):
        net(torch.ones(2)).square().sum().backward()
        step()
        optimizer.zero_grad()
    return [*net.parameters()]


@case
def optimizer_after_a_checkpoint(compile):
    net = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.1)
    if CHANGED:
        optimizer.load_state_dict(optimizer.state_dict())
    return train(compile, optimizer, net)


@case
def optimizer_with_the_eager_backend(compile):
    net = nn.Linear(2, 2)
    return train(compile, torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9), net, backend="eager")


class Config:
    def __getattribute__(self, name):
        overrides = super().__getattribute__("__dict__").get("overrides")
        return overrides[name] if overrides and name in overrides else super().__getattribute__(name)


@case
def config_gains_a_key_and_a_method_that_nothing_reads(compile):
    config = Config()
    config.gain = 2
    if CHANGED:
        config.trained_on, Config.describe = "monday", lambda self: ""
    return compile(lambda x: x * config.gain * len(inspect.signature(train).parameters))(torch.randn(2))


CELL = "def total(parts):\n    return sum(part.sin() for part in parts)"


@case
def a_cell_with_a_generator_expression_that_is_run_again(compile):
    results = []
    for count in (2, 3):
        exec(CELL, scope := {"__name__": __name__})
        results.append(compile(scope["total"])([torch.ones(2) * index for index in range(count)]))
    return results
