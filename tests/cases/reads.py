"""What a trace reads or calls, and no guard of Dynamo's covers, changes."""

import collections.abc
import contextlib
import contextvars
import dataclasses
import importlib.metadata
import importlib.util
import inspect
import logging
import numbers
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

import numpy
import torch
from torch import nn
from torch._dynamo.output_graph import OutputGraph
from torch.utils.checkpoint import checkpoint

from tests.support.inside import CHANGED, RUN, case

helper = sys.modules["reached"] = types.ModuleType("reached")
helper.__version__, helper.gain_now = f"{RUN}.0", RUN + 1


def x():
    return torch.randn(2, 4)


def scaled_by(compile, read, *values):
    return compile(lambda x: x * read(*values))(x())


def through(**attributes):
    class Model(nn.Module):
        def forward(self, x):
            return self.act(x)

    model = Model()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


# Values


if torch.__version__ >= "2.13":  # 2.11 cannot trace this call

    @case(why="act: method TensorBase.relu → method TensorBase.tanh")
    def attribute_holds_another_tensor_method(compile):
        return compile(through(act=torch.Tensor.tanh if CHANGED else torch.Tensor.relu))(x())


@case(why="checkpoint")
def checkpoint_is_replaced(compile):
    wrap = (lambda f, x, **_: f(x) / 2) if CHANGED else checkpoint
    return compile(lambda x: wrap(torch.sin, x, use_reentrant=False))(x())


@case(why="act was added")
def attribute_hides_a_submodule(compile):
    model = through(act=nn.ReLU())
    vars(model).update({"act": torch.tanh} if CHANGED else {})
    return compile(model)(x())


@case(why="weight was added")
def attribute_hides_a_parameter_of_torchs_module(compile):
    model = nn.Sequential(nn.Linear(4, 4))
    vars(model[0]).update({"weight": torch.ones(4, 4)} if CHANGED else {})
    return compile(model)(x())


@case(why="bias")
def torchs_class_comes_to_hide_a_parameter(compile):
    model = nn.Sequential(nn.Linear(4, 4))
    with mock.patch.object(nn.Linear, "bias", None, create=True) if CHANGED else contextlib.nullcontext():
        yield compile(model)(x())


@case(why="global abs was added")
def global_hides_a_builtin_of_the_frame_itself(compile):
    with mock.patch.dict(globals(), {"abs": torch.square} if CHANGED else {}):
        yield compile(lambda x: abs(x))(x())


@case(why="enabled")
def context_that_is_entered_has_other_settings(compile):
    context = torch.autocast("cpu", torch.bfloat16, enabled=CHANGED)

    def product(x, enabled=context):
        with enabled:
            return x @ x.T

    return compile(product)(torch.ones(2, 2))


# Calls


if torch.__version__ >= "2.13":  # earlier releases break the graph there

    @case(why="find_spec('fast_kernels'): None → the spec of module fast_kernels")
    def optional_package_is_installed(compile):
        folder = Path(f"packages-{RUN}")
        folder.mkdir(exist_ok=True)
        if CHANGED:
            (folder / "fast_kernels.py").touch()
        with mock.patch.object(sys, "path", [*sys.path, str(folder)]):
            yield scaled_by(compile, lambda: 3 if importlib.util.find_spec("fast_kernels") else 2)


@case(why="issubclass")
def class_is_registered_with_one_of_pythons_abcs(compile):
    cls = type("Quantity", (), {})
    if CHANGED:
        numbers.Number.register(cls)
    return scaled_by(compile, lambda value: 2 + isinstance(value, numbers.Number), cls())


@case(why="Sized")
def class_comes_to_have_what_an_abc_asks_for(compile):
    cls = type("Sized", (), {"__len__": lambda self: 1} if CHANGED else {})
    return scaled_by(compile, lambda value: 2 + isinstance(value, collections.abc.Sized), cls())


ADMITTED = ["Plain"] if CHANGED else []


class Choosy(type):
    def __instancecheck__(cls, value):
        return type(value).__name__ in ADMITTED


class Chosen(metaclass=Choosy):
    pass


class Plain:
    pass


@case(why="")
def metaclass_answers_from_a_global(compile):
    return scaled_by(compile, lambda value: 2 + isinstance(value, Chosen), Plain())


@case(why="is_leaf: True → False")
def tensor_property_is_read_by_a_computed_name(compile):
    leaf = torch.ones(1, requires_grad=True)
    return scaled_by(compile, lambda t: 2 + getattr(t, "IS_LEAF".lower()), leaf * 1 if CHANGED else leaf)


@case(why="is_leaf: True → False")
def tensor_that_is_made_while_tracing_is_asked_about_its_input(compile):
    leaf = torch.ones(1, requires_grad=True)
    return scaled_by(compile, lambda t: 2 + t.float().is_leaf, leaf * 1 if CHANGED else leaf)


def sized(size=RUN):
    pass


@case(why="sized")
def default_is_read_from_a_signature(compile):
    return scaled_by(compile, lambda: inspect.signature(sized).parameters["size"].default)


@dataclasses.dataclass
class Fields:
    first: int = 0
    if CHANGED:
        second: int = 0


@case(why="")
def dataclass_gains_a_field(compile):
    return scaled_by(compile, lambda: len(dataclasses.fields(Fields)))


@torch.compiler.assume_constant_result
def major_version():
    return int(helper.__version__[0])


@case(why="major_version")
def constant_function_reads_a_version(compile):
    return scaled_by(compile, lambda: major_version())


@torch.compiler.assume_constant_result
def drawn():
    return torch.rand(1).item()


@case(why="drawn()", like_eager=False)
def constant_function_draws_from_another_seed(compile):
    return scaled_by(compile, lambda: drawn())


GAIN = contextvars.ContextVar("gain")
GAIN.set(RUN + 1)


def by_context(x):
    return x * GAIN.get()


def by_computed_name(x):
    return x * getattr(helper, "GAIN_NOW".lower())


def by_torchs_state(x):
    return x * (2 + torch.is_warn_always_enabled())


def by_patched_function(x):
    return torch.erf(x)


def by_chance(x):
    return x * 0 * numpy.random.rand()


def in_graph(compile, function):
    torch.compiler.allow_in_graph(function)
    return compile(lambda x: function(x) + 1)(x())


@case(why="reads.GAIN: its code or contents changed")
def allow_in_graph_function_reads_a_context_variable(compile):
    return in_graph(compile, by_context)


@case(why="helper.gain_now")
def allow_in_graph_function_reads_a_module_by_a_computed_name(compile):
    return in_graph(compile, by_computed_name)


@case(why="torch.is_warn_always_enabled(): False → True")
def allow_in_graph_function_asks_torch(compile):
    torch.set_warn_always(CHANGED)
    try:
        yield in_graph(compile, by_torchs_state)
    finally:
        torch.set_warn_always(False)


@case(why="torch.erf")
def allow_in_graph_function_calls_something_patched_into_torch(compile):
    with mock.patch.object(torch, "erf", torch.tanh) if CHANGED else contextlib.nullcontext():
        yield in_graph(compile, by_patched_function)


@case(fallback="the compiler runs by_chance")
def allow_in_graph_function_draws_from_numpy(compile):
    return in_graph(compile, by_chance)


class Widths:
    inner = RUN + 1


@case(fallback="its format string reads an attribute")
def format_string_reads_an_attribute(compile):
    return compile(lambda x: x * int("{0.inner}".format(Widths)))(x())  # noqa: UP030, UP032


def width(match):
    return str(Widths.inner)


if torch.__version__ >= "2.13":  # before, it is a graph break

    @case(fallback="Dynamo ran the function that it is given")
    def function_that_a_regular_expression_calls(compile):
        return compile(lambda x: x * int(re.sub("w", width, "w")))(x())


# The key


def summed(compile, **marks):
    values = torch.randn(6, 4)
    torch._dynamo.mark_dynamic(values, 0, **marks)
    return compile(lambda x: x.sum(0))(values)


@case(why="bounds or hints", new_graph=True)
def bounds_of_a_marked_dim_changed(compile):
    return summed(compile, min=2, max=8 if CHANGED else 4096)


@case(why="bounds or hints", new_graph=True)
def hint_of_a_marked_dim_changed(compile):
    return summed(compile, hint_override=4096 * RUN)


@case(why="reads.RUN: 1 → 2", like_eager=False, new_graph=True)
def python_kernel_for_one_of_torchs_ops_is_edited(compile):
    op, key = torch.ops.aten.lgamma.default, torch.DispatchKey.AutogradCPU
    op.py_impl(key)(lambda x: x * (RUN + 1))
    try:
        compiled = compile(plain := lambda x: x.lgamma())
        assert compiled is plain or compiled(torch.ones(1)) == RUN + 1
        yield x()
    finally:
        del op.py_kernels[key]
        op._dispatch_cache.clear()


@case(why="the kernel of aten.linear.default", like_eager=False, new_graph=True)
def python_kernel_is_added_for_an_op_that_leaves_no_node(compile):
    op, key = torch.ops.aten.linear.default, torch.DispatchKey.AutogradCPU
    if CHANGED:
        op.py_impl(key)(lambda x, weight, bias: x @ weight)
    try:
        yield compile(nn.Linear(4, 4))(x())
    finally:
        op.py_kernels.pop(key, None)
        op._dispatch_cache.clear()


# Another thread changes something between the trace and the end of the compile. The first run must not store its
# graph under the new value, which is the one that the second run has from the start.


def while_compiling(compile, change, read):
    if CHANGED:
        change()
    original = OutputGraph.call_user_compiler
    logger = logging.Logger("racing")  # what a handler does is not observed, as what another thread does is not
    logger.addFilter(lambda record: change() and False)
    with mock.patch.object(OutputGraph, "call_user_compiler", lambda *given: logger.error("") or original(*given)):
        result = compile(lambda x: x * read())(torch.ones(1))
    assert result.item() == 3 or not CHANGED
    return result


RACING = {"gain": 2}


@case(fallback="it changed while it was compiled", like_eager=False)
def value_changes_during_the_compile(compile):
    return while_compiling(compile, lambda: RACING.update(gain=3), lambda: RACING["gain"])


@case(fallback="while it", like_eager=False)
def key_is_added_during_the_compile(compile):
    table = {}
    return while_compiling(compile, lambda: table.update(gain=3), lambda: 2 + len([*table]))


@case(fallback="while it", like_eager=False)
def attribute_is_added_during_the_compile(compile):
    owner = Plain()
    return while_compiling(compile, lambda: setattr(owner, "gain", 3), lambda: getattr(owner, "gain", 2))


@case(fallback="while it", like_eager=False)
def constant_of_a_class_changes_during_the_compile(compile):
    cls = type("Racing", (), {"gain": 2})
    return while_compiling(compile, lambda: setattr(cls, "gain", 3), lambda: cls().gain)


@case(fallback="while it", like_eager=False)
def variable_changes_during_the_compile(compile):
    with mock.patch.dict(os.environ, RACING="2"):
        return while_compiling(compile, lambda: os.environ.update(RACING="3"), lambda: int(os.getenv("RACING")))


@case(fallback="its result changed while", like_eager=False)
def answer_of_a_call_changes_during_the_compile(compile):
    with contextlib.ExitStack() as stack:
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        sys.setrecursionlimit(2000)
        yield while_compiling(compile, lambda: sys.setrecursionlimit(3000), lambda: sys.getrecursionlimit() // 1000)


@case(fallback="__code__: it changed while", like_eager=False)
def code_is_swapped_during_the_compile(compile):
    def gain():
        return 2

    return while_compiling(compile, lambda: setattr(gain, "__code__", (lambda: 3).__code__), lambda: gain())


def with_another_order(compile, last_of):
    numbers = frozenset([8, 0] if CHANGED else [0, 8])  # the two share a slot, so the first one in comes first
    return compile(lambda x: x + last_of(numbers))(x())


@case(why="keys [0, 8] → [8, 0]")
def set_that_is_listed_has_another_order(compile):
    return with_another_order(compile, lambda numbers: tuple(numbers)[-1])


@case(why="keys [0, 8] → [8, 0]")
def set_that_is_starred_has_another_order(compile):
    return with_another_order(compile, lambda numbers: [*numbers][-1])


@case(why="keys [0, 8] → [8, 0]")
def set_that_is_spread_over_arguments_has_another_order(compile):
    return with_another_order(compile, lambda numbers: (lambda first, last: last)(*numbers))


@case(why="keys [0, 8] → [8, 0]")
def set_that_is_unpacked_has_another_order(compile):
    def last_of(numbers):
        _, last = numbers
        return last

    return with_another_order(compile, last_of)


@case(why="keys [0, 8] → [8, 0]")
def set_that_is_put_in_a_slice_has_another_order(compile):
    def last_of(numbers):
        listed = [1]
        listed[:] = numbers
        return listed[-1]

    return with_another_order(compile, last_of)


@case(why="keys [0, 8] → [8, 0]")
def set_that_is_given_by_keyword_has_another_order(compile):
    return with_another_order(compile, lambda numbers: collections.deque(iterable=numbers)[-1])


@case(why="keys [0, 8] → [8, 0]")
def set_that_is_in_a_list_has_another_order(compile):
    return with_another_order(compile, lambda numbers: dict([numbers]).get(0, 0))


@case(why="keys [0, 8] → [8, 0]")
def set_that_is_taken_from_a_dict_and_listed_has_another_order(compile):
    return with_another_order(compile, lambda numbers: list({"a": numbers}.get("a"))[-1])


@case(why="keys [0, 8] → [8, 0]")
def set_that_extends_a_list_has_another_order(compile):
    def last_of(numbers):
        listed = [1]
        listed.extend(numbers)
        return listed[-1]

    return with_another_order(compile, last_of)


@case(why="kinds")
def member_of_a_set_is_replaced(compile):
    kinds = frozenset([dict, int if CHANGED else list])
    return compile(lambda x: x + (int in kinds))(x())


if torch.__version__[:4] in ("2.11", "2.13"):  # on 2.12 torch.compile itself is wrong, and from 2.14 it raises

    @case(why="item")
    def tensor_of_a_metaclass_becomes_a_view(compile):
        class Meta(type):
            item = staticmethod(torch.ones(3)[:2] if CHANGED else torch.ones(2))

        class Holder(metaclass=Meta):
            pass

        return compile(lambda x, holder: x * (holder.item._base is None))(torch.randn(3), Holder)
