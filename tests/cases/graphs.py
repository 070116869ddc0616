"""What happens around a lowered graph: backward, writes to inputs, views and constants. Run with each backend."""

import contextlib

import torch
from torch import nn

from tests.support.inside import RUN, case, gradients


@case
def training_with_buffers(compile):
    model = compile(nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU()))
    x = torch.randn(2, 2, 4, 4)
    trained = gradients(model, model(x))
    with torch.no_grad():
        return trained, model.eval()(x)


@case
def inputs_written_and_viewed(compile):
    def update(cache, x, shape_only):
        cache[1:].add_(x)
        shape_only.t_()
        both = x * 2
        return cache, cache[0], x.view(-1), both[0], both[1]

    cache, x, other = torch.randn(7)[1:].view(3, 2), torch.randn(2, 2), torch.randn(2, 3)
    version = cache._version
    with torch.no_grad():
        same, row, flat, first, second = compile(update)(cache, x, other)
    row.zero_()
    flat.mul_(3)
    return cache, x, other, first, second, same is cache, cache._version > version, first._base is second._base


@case
def training_through_writes_and_views(compile):
    def update(state, weight, count):
        state.add_(weight)
        count += 1
        hidden = (state + weight).sin()
        return state[0], hidden[0], hidden.t(), hidden.argmax(), weight.unsqueeze(0), 3

    leaf, weight, count = torch.randn(2, 3, requires_grad=True), torch.randn(3, requires_grad=True), torch.zeros(())
    state = leaf * 1
    outputs = compile(update)(state, weight, count)
    (state.sum() + outputs[0].sum() + outputs[1].square().sum() + outputs[2].sum() + outputs[4].sum()).backward()
    return outputs, state, count, leaf.grad, weight.grad


@case
def dynamic_training_with_constants(compile):
    def score(x, weight):
        table = torch.tensor([[0.5 * i + j for j in range(3)] for i in range(12)])
        return (x @ weight).tanh().mean(0) * table.sum(0) / x.shape[0], x.t() * weight.sum()

    weight = torch.randn(3, 3, requires_grad=True)
    score = compile(score, dynamic_arg_dims={"x": 0})
    for rows in (3 + RUN, 9):
        value, other = score(torch.randn(rows, 3), weight)
        (value.sum() + other.t().contiguous().square().sum()).backward()
    return value, weight.grad


@case
def graph_retained_and_guarded(compile):
    model, x = compile(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))), torch.randn(3, 4)
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    x.add_(1)
    noticed = False
    try:
        loss.backward()
    except RuntimeError as error:
        noticed = "inplace operation" in str(error)
    return [p.grad for p in model[0].parameters()], noticed


@case(like_eager=False)
def second_derivative_is_an_error_not_zero(compile):
    cube, x = compile(lambda x: x**3), torch.randn(3, requires_grad=True)
    (slope,) = torch.autograd.grad(cube(x).sum(), x, create_graph=True)
    assert torch.allclose(slope, 3 * x**2)
    with contextlib.suppress(RuntimeError):
        slope.sum().backward()
        assert torch.allclose(x.grad, 6 * x)
    return slope


@case
def grad_mode_is_left_changed(compile):
    def freeze(x):
        y = x + 1
        torch.set_grad_enabled(False)
        return y

    with torch.enable_grad():
        return compile(freeze)(torch.randn(2)), torch.is_grad_enabled()
