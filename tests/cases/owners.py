"""The program's own code changes, and its name or its place makes it look like torch's or Python's.

These need a process in which nothing else has the compile watched.
"""

import dataclasses
import enum
import functools
from unittest import mock

import torch

from tests.support.inside import RUN, case

aten = torch.ops.aten
GAIN = RUN + 1


def x():
    return torch.randn(2, 4)


shifted = torch.library.custom_op("quantized::shifted", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor")
shifted.register_fake(torch.empty_like)
shifted.register_autograd(lambda ctx, gradient: gradient * GAIN)

library = torch.library.Library("sparse", "FRAGMENT")
library.define("scaled(Tensor x) -> Tensor")
library.impl("scaled", lambda x: x * GAIN, "CompositeImplicitAutograd")


@case(why="GAIN: 2 → 3")
def custom_op_in_a_namespace_of_torchs(compile):
    value = x().requires_grad_()
    return torch.autograd.grad(compile(lambda x: torch.ops.quantized.shifted(x))(value).square().sum(), value)


@case(why="GAIN: 2 → 3")
def composite_op_in_a_namespace_of_torchs(compile):
    return compile(lambda x: torch.ops.sparse.scaled(x))(x())


def with_rule(compile, rule):
    """Eager does not run a Python rule, so there it is given what the rule should make of the op."""
    op, key = aten.sigmoid.default, torch._C.DispatchKey.Autograd
    op.py_impl(key)(rule)
    try:
        compiled = compile(plain := lambda x: torch.sigmoid(x))
        return (rule if compiled is plain else compiled)(x())
    finally:
        del op.py_kernels[key]
        op._dispatch_cache.clear()


@case(why="GAIN: 2 → 3")
def rule_under_a_decorator_of_pythons(compile):
    return with_rule(compile, functools.singledispatch(lambda x: x * GAIN))


@case(why="aten.sigmoid")
def rule_that_is_a_partial_of_torchs_function(compile):
    return with_rule(compile, functools.partial(torch.mul, other=GAIN))


def times_gain(compile, function):
    """Eager has no lowerings, so there it is given what they should make of the function."""
    compiled = compile(plain := lambda x: function(x))
    return (lambda x: function(x) * GAIN) if compiled is plain else compiled


@case(backend="inductor", why="GAIN: 2 → 3")
def lowering_that_wraps_torchs(compile):
    from torch._inductor.lowering import lowerings

    @functools.wraps(torchs := lowerings[aten.sinh.default])
    def scaled(x):
        return lowerings[aten.mul.Tensor](torchs(x), GAIN)

    with mock.patch.dict(lowerings, {aten.sinh.default: scaled}):
        return times_gain(compile, torch.sinh)(x())


@case(why="2 → 3")
def dataclass_that_a_call_has_made(compile):
    """In Python 3.11, its `__module__` is `types`."""
    settings = dataclasses.make_dataclass("Settings", [("gain", int, GAIN)])
    scale = torch.compiler.allow_in_graph(lambda x: x * settings().gain)
    return compile(lambda x: scale(x) + 1)(x())


@case(why="GAIN: 2 → 3")
def kernel_over_an_op_of_torchs_outside_aten(compile):
    library = torch.library.Library("prims", "IMPL")
    library.impl("abs", lambda x: x * GAIN, "AutogradCPU")
    try:
        yield compile(lambda x: torch.ops.prims.abs(x))(x())
    finally:
        library._destroy()


@case(why="GAIN: 2 → 3")
def backward_that_is_registered_over_one_of_atens(compile):
    library = torch.library.Library("aten", "IMPL")
    torch.library.register_autograd("aten::erfinv", lambda ctx, gradient: gradient * GAIN, lib=library)
    value = torch.rand(4).requires_grad_()
    try:
        yield torch.autograd.grad(compile(lambda x: x.erfinv())(value).sum(), value)
    finally:
        library._destroy()


@case(backend="inductor", why="lowerings")
def lowering_is_registered_with_another_promotion(compile):
    from torch._inductor import lowering

    kinds = lowering.ELEMENTWISE_TYPE_PROMOTION_KIND
    promotion = kinds.INT_TO_FLOAT if RUN == 2 else kinds.DEFAULT
    with mock.patch.dict(lowering.lowerings):
        torchs = lowering.lowerings[aten.cosh.default]
        lowering.register_lowering(aten.cosh.default, type_promotion_kind=promotion)(lambda x: torchs(x))
        return compile(lambda x: x.cosh())(x())


@case(why="GAIN: 2 → 3")
def rule_over_a_higher_order_op(compile):
    """The rule applies as the graph is made, and again as it runs."""
    cond, key = torch.ops.higher_order.cond, torch._C.DispatchKey.Autograd

    def branch(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    if (compiled := compile(branch)) is branch:
        value = x()
        return (value.sin() if value.sum() > 0 else value.cos()) * GAIN**2
    torchs = cond.py_kernels[key]
    scaled = {key: lambda *args: [y * GAIN for y in torchs(*args)]}
    with mock.patch.dict(cond.py_kernels, scaled), mock.patch.dict(cond._dispatch_cache, clear=True):
        return compiled(x())


# Dynamo takes these objects for constants, and runs their methods as it runs Python's own.


class Mode(enum.Enum):
    TWO, THREE = 2, 3

    @classmethod
    def _missing_(cls, value):
        return cls(GAIN)


class Preset(enum.Enum):
    SMALL = {"gain": GAIN}  # noqa: RUF012


class Registry(type):
    def __getitem__(cls, name):
        return GAIN


class Gains(metaclass=Registry):
    pass


@case(why="GAIN: 2 → 3")
def method_of_an_enum(compile):
    return compile(lambda x: x * Mode("default").value)(x())


@case(why="SMALL")
def dict_as_the_value_of_an_enum(compile):
    return compile(lambda x: x * Preset["SMALL"].value["gain"])(x())


@case(why="GAIN: 2 → 3")
def method_of_a_metaclass(compile):
    return compile(lambda x: x * Gains["default"])(x())
