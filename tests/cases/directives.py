"""The code stays as it is, and the program tells the compiler to treat it otherwise.

Most of what is told shows only in compiled code, so eager is given what it should lead to.
"""

import contextlib
import functools
import types
from unittest import mock

import numpy as np
import torch
import torch._dynamo
import torch._numpy
from torch import nn

from tests.support.inside import CHANGED, RUN, case

aten = torch.ops.aten


def x():
    return torch.randn(2, 4)


def or_eager(compile, function, eager, **keywords):
    compiled = compile(function, **keywords)
    return eager if compiled is function else compiled


def if_changed(directive):
    return directive if CHANGED else lambda same: same


def gain_while_traced(x):
    return x * (2 if torch.compiler.is_dynamo_compiling() else 3)


def scaled(self, x):
    return gain_while_traced(x)


class GainWithBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: gain_while_traced(x))
    backward = staticmethod(lambda ctx, gradient: gradient)


def allowed_in_graph(compile, function, call=lambda function, x: function(x)):
    if_changed(torch.compiler.allow_in_graph)(function)
    return or_eager(compile, lambda x: call(function, x) + 1, lambda x: x * (RUN + 1) + 1)(x().requires_grad_())


@case(why="allow_in_graph")
def function_is_allowed_in_the_graph(compile):
    return allowed_in_graph(compile, lambda x: gain_while_traced(x))


@case(why="allow_in_graph")
def cached_function_is_allowed_in_the_graph(compile):
    return allowed_in_graph(compile, functools.lru_cache(0)(gain_while_traced))


@case(why="allow_in_graph")
def bound_method_is_allowed_in_the_graph(compile):
    return allowed_in_graph(compile, types.MethodType(scaled, Layer))


@case(why="allow_in_graph")
def autograd_function_is_allowed_in_the_graph(compile):
    return allowed_in_graph(compile, GainWithBackward, lambda function, x: function.apply(x))


@case(why="allow_in_graph")
def function_is_no_longer_allowed_in_the_graph(compile):
    calls = []

    def counted(x):
        calls.append(1)
        return x * 2

    if not CHANGED:
        torch.compiler.allow_in_graph(counted)
    compiled = or_eager(compile, lambda x: counted(x), counted if CHANGED else lambda x: x * 2)
    compiled(x())
    before = len(calls)
    return compiled(x()), len(calls) - before


COUNT = [1]


@(lambda function: function if CHANGED else torch.compiler.assume_constant_result(function))
def count():
    return COUNT[0]


@case(why="assume_constant_result")
def function_is_no_longer_assumed_constant(compile):
    compiled = or_eager(compile, lambda x: x * count(), lambda x: x * (count() if CHANGED else 1))
    first = compiled(x())
    COUNT[0] = 5
    try:
        return first, compiled(x())
    finally:
        COUNT[0] = 1


class Layer(nn.Module):
    @if_changed(torch._dynamo.decorators.skip)
    def scaled(self, x):
        return gain_while_traced(x)

    def forward(self, x):
        return self.scaled(x + 1)


@case(why="scaled")
def method_is_skipped(compile):
    layer = Layer()
    return compile(lambda x: layer(x) * 0 + 1)(x())


@case(why="disallow_in_graph")
def function_of_torchs_is_disallowed(compile):
    if_changed(torch._dynamo.disallow_in_graph)(torch.hypot)
    return compile(lambda x: torch.hypot(x.sin(), x).cos())(x())


@case(why="error_on_graph_break")
def graph_breaks_are_made_errors(compile):
    with torch._dynamo.error_on_graph_break(CHANGED):
        return compile(lambda x: x + 1)(x())


LOGGED = []
log = torch.library.custom_op("directives::log", lambda x: LOGGED.append(1), mutates_args=(), schema="(Tensor x) -> ()")
log.register_fake(lambda x: None)
if_changed(torch.fx.node.has_side_effect)(torch.ops.directives.log.default)


@case(why="directives")
def custom_op_has_a_side_effect(compile):
    LOGGED.clear()
    return or_eager(compile, lambda x: (log(x), x + 1)[1], lambda x: (CHANGED and log(x), x + 1)[1])(x()), len(LOGGED)


@contextlib.contextmanager
def side_effect_of(op):
    kept = torch.fx.node._side_effectful_functions
    with mock.patch.object(torch.fx.node, "_side_effectful_functions", kept | ({op} if CHANGED else set())):
        yield


@case(why="side effects")
def op_of_atens_has_a_side_effect(compile):
    def unused(x, index):
        x.index_select(0, index)
        return x + 1

    with side_effect_of(aten.index_select.default):
        try:
            return or_eager(compile, unused, unused if CHANGED else lambda x, _: x + 1)(x(), torch.tensor([9]))
        except IndexError:
            return "it was run"


@case(why="linalg_cross")
def fake_of_an_op_of_atens_is_replaced(compile):
    fakes = {aten.linalg_cross.default: lambda mode, op, x, y: x.new_empty(7)} if CHANGED else {}
    with mock.patch.dict(torch._subclasses.fake_impls.op_implementations_dict, fakes):
        size = 7 if CHANGED else 3
        return or_eager(compile, lambda x: x + len(torch.linalg.cross(x, x)), lambda x: x + size)(torch.ones(3))


@case(why="numpy")
def default_dtype_of_traced_numpy_is_set(compile):
    with mock.patch.object(torch._numpy._dtypes_impl, "_default_dtypes", None):
        torch._numpy.set_default_dtype("numpy" if CHANGED else "pytorch")
        scaled = or_eager(compile, lambda x: x * torch.from_numpy(np.ones(4)), lambda x: x.double() if CHANGED else x)
        return scaled(x())


def sine(compile, expected):
    return or_eager(compile, lambda x: (x + 1).sin() * 2, lambda x: expected(x + 1) * 2)(x())


@case(backend="inductor", why="device_codegens")
def backend_is_registered_for_the_device(compile):
    from torch._inductor.codegen import common, cpp, wrapper

    class Doubling(wrapper.PythonWrapperCodegen):
        create = staticmethod(lambda *args, **kwargs: Doubling())

        def generate_return(self, outputs):
            super().generate_return([f"{output} * 2" for output in outputs])

    common.init_backend_registration()
    with mock.patch.dict(common.device_codegens):
        if CHANGED:
            common.register_backend_for_device("cpu", cpp.CppScheduling, Doubling)
        return sine(compile, lambda x: x.sin() * RUN)


@case(backend="inductor", why="noop_registry")
def op_is_declared_to_do_nothing(compile):
    from torch._inductor.fx_passes import post_grad

    with mock.patch.dict(post_grad.noop_registry):
        if CHANGED:
            post_grad.register_noop_decomp(aten.sin)(lambda x: True)
        return sine(compile, (lambda x: x) if CHANGED else torch.sin)


@case(backend="inductor", why="directives.CHANGED")
def code_of_a_registered_fusion_is_watched(compile):
    from torch._inductor import config
    from torch._inductor.fx_passes import group_batch_fusion as fusions

    class Swap(fusions.BatchFusion):
        def match(self, node):
            return ("sine",) if node.target == "sin" else None

        def fuse(self, graph, nodes):
            nodes[0].target = "cos" if CHANGED else "tanh"

    with (
        mock.patch.dict(fusions.PRE_GRAD_FUSIONS, swap=Swap),
        config.patch(pre_grad_fusion_options={"swap": {"min_fuse_set_size": 1}}),
    ):
        return sine(compile, torch.cos if CHANGED else torch.tanh)


@case(backend="inductor", why="choices")
def choices_are_made_by_the_program(compile):
    from torch._inductor.choices import InductorChoices
    from torch._inductor.virtualized import V

    class NoFusion(InductorChoices):
        can_fuse = staticmethod(lambda *args, **kwargs: False)

    with V.set_choices_handler(NoFusion()) if CHANGED else contextlib.nullcontext():
        return sine(compile, torch.sin)
