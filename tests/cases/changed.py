"""One thing changes in the second run, which must notice it, and say `why`."""

import abc
import contextlib
import enum
import functools
import os
import random
import sys
import types
import typing
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.inside import CHANGED, RUN, case, gradients

GAIN = 3 if CHANGED else 2
helper = types.ModuleType("helper")
exec(f"def scale(x): return x * {GAIN}", vars(helper))
helper.GAIN = GAIN
sys.modules["helper"] = helper


class Act(nn.Module):
    if CHANGED:

        def forward(self, x):
            return x.cos()
    else:

        def forward(self, x):
            return x.sin()


def x():
    return torch.randn(2, 4)


@case(why="helper.scale (<string>:1): code changed")
def helper_edited(compile):
    return compile(lambda x: helper.scale(x))(x())


@case(why="Act.forward (changed.py:")
def submodule_edited(compile):
    return compile(nn.Sequential(nn.Linear(4, 4), Act()))(x())


@case(why="): code changed")
def entry_point_edited(compile):
    return compile(Act())(x())


@case(why="global GAIN: 2 → 3")
def global_changed(compile):
    return compile(lambda x: x * GAIN)(x())


@case(why="environment variable ACTIVATION: value changed")
def environment_read_while_tracing(compile):
    with mock.patch.dict(os.environ, ACTIVATION="secret-relu" if CHANGED else "secret-tanh"):
        return compile(lambda x: x.relu() if os.environ.get("ACTIVATION") == "secret-relu" else x.tanh())(x())


@case(why="environment variable TOKEN: value changed")
def copy_of_the_environment_changed(compile):
    environ = {"TOKEN": "s" * RUN}
    return compile(lambda x: x * len(environ["TOKEN"]))(x())


@case(why="scale: 0.5 → 1.0")
def attribute_changed(compile):
    class Model(nn.Module):
        scale = 0.5 * RUN

        def forward(self, x):
            return x * self.scale

    return compile(Model())(x())


@case(why="Model.forward")
def default_argument_changed(compile):
    class Model(nn.Module):
        def forward(self, x, gain=RUN):
            return x * gain

    return compile(nn.Sequential(Model()))(x())


@case(why="inner.<closure variable 0>: 1 → 2")
def closure_changed(compile):
    def make(gain):
        return lambda x: x * gain

    inner = make(RUN)
    return compile(lambda x: inner(x))(x())


@case(why="Middle.forward")
def override_added_between(compile):
    class Middle(nn.Linear):
        if CHANGED:

            def forward(self, x):
                return -super().forward(x)

    return compile(nn.Sequential(Middle(4, 4)))(x())


@case(why="self[1].forward is now set on the instance")
def forward_replaced_on_an_instance(compile):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    if CHANGED:
        model[1].forward = torch.relu
    return compile(model)(x())


@case(why="Model.__call__")
def call_overridden(compile):
    class Model(nn.Linear):
        if CHANGED:

            def __call__(self, x):
                return super().__call__(x) + 1

    return compile(nn.Sequential(Model(4, 4)))(x())


@case(why="Linear.forward")
def torch_module_patched(compile):
    with mock.patch.object(nn.Linear, "forward", lambda self, x: x * 2) if CHANGED else contextlib.nullcontext():
        return compile(nn.Sequential(nn.Linear(4, 4)))(x())


@case(why="torch.Tensor.sin")
def tensor_method_patched(compile):
    with mock.patch.object(torch.Tensor, "sin", lambda t: t.cos()) if CHANGED else contextlib.nullcontext():
        return compile(lambda x: x.sin())(x())


@case(why="torch.relu")
def function_under_a_torch_function_patched(compile):
    with mock.patch.object(torch, "relu", torch.tanh) if CHANGED else contextlib.nullcontext():
        return compile(lambda x: F.relu(x))(x())


@case(why="global max was added")
def builtin_hidden_by_a_global(compile):
    exec("def largest(x): return x * max(2, 3)", vars(helper))
    with mock.patch.object(helper, "max", min, create=True) if CHANGED else contextlib.nullcontext():
        return compile(lambda x: helper.largest(x))(x())


@case(why="self[0]: forward hooks 0 → 1")
def hook_added(compile):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    if CHANGED:
        model[0].register_forward_hook(lambda module, args, out: out * 2)
    return compile(model)(x())


@case(why="hooks")
def hooks_reordered(compile):
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_forward_hook(lambda module, args, out: out * 2)
    model[0].register_forward_hook(lambda module, args, out: out + 1, prepend=CHANGED)
    return compile(model)(x())


@case(why="global module hooks")
def global_hook_added(compile):
    def double(module, args, out):
        return out * 2 if isinstance(module, nn.Tanh) else None

    with nn.modules.module.register_module_forward_hook(double) if CHANGED else contextlib.nullcontext():
        return compile(nn.Sequential(nn.Tanh()))(x())


@case(why="training: True → False")
def eval_mode(compile):
    return compile(nn.Sequential(nn.BatchNorm1d(4)).train(not CHANGED))(x())


@case(why="x: size[0] 3 → 4; declare it in dynamic_arg_dims")
def new_shape(compile):
    return compile(lambda x: x.flatten())(torch.randn(2 + RUN, 4))


@case(why="x: stride[0]")
def new_strides(compile):
    return compile(lambda x: x.reshape(-1) * 2)(torch.randn(4, 4).t() if CHANGED else torch.randn(4, 4))


@case(why="no longer holds")
def branch_on_a_dynamic_size(compile):
    pick = compile(lambda x: x.sin() if x.shape[0] > 8 else x.cos(), dynamic=True)
    return pick(torch.randn(6 * RUN))


@case(why="autocast: bfloat16 on cpu → float16 on cpu", slack=5e-2)
def autocast_dtype(compile):
    with torch.autocast("cpu", torch.float16 if CHANGED else torch.bfloat16):
        return compile(nn.Linear(4, 4))(x())


@case(why="default_dtype: float32 → float64")
def default_dtype(compile):
    torch.set_default_dtype(torch.float64 if CHANGED else torch.float32)
    try:
        return compile(lambda x: torch.ones(2) + x.shape[0])(torch.ones(2, dtype=torch.int32))
    finally:
        torch.set_default_dtype(torch.float32)


@case(why="share memory")
def arguments_become_one_tensor(compile):
    first, second = x(), x()
    return compile(lambda a, b: a.add_(1) + b)(first, first if CHANGED else second)


@case(why="same object")
def lists_become_one_list(compile):
    def fill(a, b, x):
        a.append(x)
        return x * len(b)

    first = []
    return compile(fill)(first, first if CHANGED else [], x())


@case(why="share memory")
def written_input_comes_to_overlap_another(compile):
    memory = torch.randn(8)
    return compile(lambda a, b: a.add_(1) + b)(memory[:4], memory[2:6] if CHANGED else torch.randn(8)[2:6])


@case(why="storage_offset() [1] → [2]")
def input_that_is_restrided_starts_elsewhere(compile):
    return compile(lambda x: x.as_strided((2,), (2,), 2) * 2)(torch.randn(8)[RUN:][:4])


@case(why="extra_key")
def extra_key_changed(compile):
    return compile(lambda x: x + 1, extra_key=f"weights-v{RUN}")(x())


@case(why="'weights-v1' → 'weights-v2'")
def extra_key_of_a_nested_target_changed(compile):
    inner = compile(lambda x: x + 1, extra_key=f"weights-v{RUN}")
    return compile(lambda x: inner(x) * 2)(x())


@case(why="torch._dynamo.config.specialize_int")
def compiler_setting_changed(compile):
    import torch._dynamo

    with torch._dynamo.config.patch(specialize_int=CHANGED):
        return compile(lambda x: x + 1)(x())


@case(why="verbose")
def setting_that_is_not_in_the_key_is_read(compile):
    import torch._dynamo

    with torch._dynamo.config.patch(verbose=CHANGED):
        return compile(lambda x: x * (2 if torch._dynamo.config.verbose else 3))(x())


def _opaque_scale(x):
    return helper.scale(x)


@case(why="helper.scale: code changed")
def allow_in_graph_function_calls_something_edited(compile):
    torch.compiler.allow_in_graph(_opaque_scale)
    return compile(lambda x: _opaque_scale(x) + 1)(x())


@torch.compiler.assume_constant_result
def _constant_gain():
    return helper.GAIN


@case(why="_constant_gain(): 2 → 3")
def constant_function_reads_something_changed(compile):
    return compile(lambda x: x * _constant_gain())(x())


@case(why="backward")
def autograd_function_backward_edited(compile):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.tanh()

        backward = staticmethod((lambda ctx, grad: grad * 2) if CHANGED else (lambda ctx, grad: grad / 2))

    model = nn.Linear(4, 4)
    return gradients(model, compile(lambda x: Scale.apply(model(x)))(x()))


@torch.library.custom_op("cases::copy", mutates_args=())
def _copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_copy.register_fake(lambda x: torch.empty_like(x))
_copy.register_autograd(lambda ctx, grad: helper.scale(grad))


@case(why="helper.scale: code changed")
def custom_op_backward_calls_something_edited(compile):
    model = nn.Linear(4, 4)
    return gradients(model, compile(lambda x: _copy(model(x)))(x()))


torch.library.define("cases::twin", "(Tensor x) -> Tensor")
torch.library.impl("cases::twin", "cpu", lambda x: x.clone())
torch.library.register_fake("cases::twin", lambda x: torch.empty_like(x))
torch.library.register_autograd("cases::twin", lambda ctx, grad: grad * GAIN)


@case(why="changed.GAIN: 2 → 3")
def defined_op_backward_reads_something_changed(compile):
    model = nn.Linear(4, 4)
    return gradients(model, compile(lambda x: torch.ops.cases.twin(model(x)))(x()))


@torch.library.custom_op("cases::repeat", mutates_args=())
def _repeat(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(GAIN, 1)


_repeat.register_fake(lambda x: x.new_empty(GAIN * x.shape[0], x.shape[1]))


@case(why="changed.GAIN: 2 → 3")
def custom_op_fake_changed(compile):
    return compile(lambda x: _repeat(x).mean(0) * _repeat(x).shape[0])(x())


class _Settings:
    if CHANGED:
        boost = 3

        def __init__(self):
            self.gain = 2

    gain = 1


@case(why="torch.Tensor.mT")
def tensor_property_patched(compile):
    patch = mock.patch.object(torch.Tensor, "mT", property(lambda x: x.t() * 1), create=True)
    with patch if CHANGED else contextlib.nullcontext():
        yield compile(lambda x: x.mT + 1)(x())


@case(why="Parameter.sin is now patched")
def parameter_method_patched(compile):
    weight = nn.Parameter(x())
    with mock.patch.object(nn.Parameter, "sin", lambda x: x * 3, create=True) if CHANGED else contextlib.nullcontext():
        yield compile(lambda x: weight.sin() + x)(x())


@case(why="Tensor with its own sin")
def method_hidden_on_one_tensor(compile):
    value = x()
    if CHANGED:
        value.sin = lambda: value * 3
    return compile(lambda x: x.sin())(value)


@case(why="torch.linalg.vector_norm is now patched")
def function_three_calls_under_a_torch_function_patched(compile):
    patch = mock.patch.object(torch.linalg, "vector_norm", lambda x, *args, **kwargs: x.abs().sum(1, keepdim=True))
    with patch if CHANGED else contextlib.nullcontext():
        yield compile(lambda x: F.normalize(x))(x())


@case(why="torch.ops.vendor.gemm was added")
def optional_op_is_installed(compile):
    with torch.library._scoped_library("vendor", "FRAGMENT") as library:
        if CHANGED:
            library.define("gemm(Tensor x) -> Tensor")
        yield compile(lambda x: x * 2 if hasattr(torch.ops.vendor, "gemm") else x + 1)(x())


@case(why="torch.plugin was added")
def torch_gains_an_attribute(compile):
    with mock.patch.object(torch, "plugin", True, create=True) if CHANGED else contextlib.nullcontext():
        yield compile(lambda x: x * 2 if hasattr(torch, "plugin") else x + 1)(x())


@case(why="act was added")
def method_hides_a_submodule(compile):
    class Model(nn.Module):
        def forward(self, x):
            return self.act(x)

    model = Model()
    model.act = nn.Tanh()
    if CHANGED:
        Model.act = lambda self, x: x * 3
    return compile(model)(x())


@case(
    why="Settings.gain: missing → a property", like_eager=torch.__version__ >= "2.12"
)  # Dynamo 2.11 itself ignores the setter
def property_takes_over_an_assignment(compile):
    class Settings:
        def __init__(self):
            self.gain = 2

    if CHANGED:
        Settings.gain = property(lambda self: 9, lambda self, value: None)
    return compile(lambda x: x * Settings().gain)(x())


@case(why="isinstance(layer, Fusable): False → True")
def class_comes_to_follow_a_protocol(compile):
    @typing.runtime_checkable
    class Fusable(typing.Protocol):
        def fuse(self): ...

    layer = type("Layer", (), {"fuse": lambda self: None} if CHANGED else {})()
    return compile(lambda x: x * 2 if isinstance(layer, Fusable) else x + 1)(x())


@case(why="helper.boost was added")
def attribute_added_to_a_module(compile):
    with mock.patch.object(helper, "boost", 3, create=True) if CHANGED else contextlib.nullcontext():
        return compile(lambda x: x * getattr(helper, "boost", 1))(x())


@case(why="helper.use_boost was added")
def attribute_with_a_computed_name_is_added(compile):
    with mock.patch.object(helper, "use_boost", True, create=True) if CHANGED else contextlib.nullcontext():
        return compile(lambda x, name: x * (2 if hasattr(helper, f"use_{name}") else 3))(x(), "boost")


@case(why="__init__")
def constructor_added(compile):
    return compile(lambda x: x * _Settings().gain)(x())


@case(why="Level")
def enum_values_swapped(compile):
    level = enum.Enum("Level", {"LOW": RUN, "HIGH": 3 - RUN})
    return compile(lambda x: x * 2 if level(1).name == "LOW" else x + 1)(x())


@case(why="issubclass")
def virtual_subclass_registered(compile):
    scaled, policy = abc.ABCMeta("Scaled", (), {"__module__": __name__}), _Policy(1)
    if CHANGED:
        scaled.register(_Policy)
    return compile(lambda x: x * 2 if isinstance(policy, scaled) else x + 1)(x())


@case(why="is_leaf: True → False")
def input_is_no_longer_a_leaf(compile):
    leaf = torch.randn(3, requires_grad=True)
    return compile(lambda x: x * 2 if x.is_leaf else x * 3)(leaf * 1 if CHANGED else leaf)


@case(why="CHANGED: False → True", backend="eager")
def tensor_subclass_edited(compile):
    class Swapping(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(
                torch.cos if CHANGED and function is torch.sin else function, types, args, kwargs or {}
            )

    return compile(lambda x: torch.sin(x))(x().as_subclass(Swapping)).as_subclass(torch.Tensor)


class _Policy:
    def __init__(self, gain):
        self.gain = gain


@case(why="gain: 1 → 2")
def object_used_as_a_key_changed(compile):
    table = {_Policy(RUN): 1.0}
    return compile(lambda x: sum(x * policy.gain * weight for policy, weight in table.items()))(x())


def _negate_backward(joint, inputs, factor):
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
        node.target = torch.ops.aten.cos.default if factor == 1 else torch.ops.aten.sin.default
    joint.recompile()
    return joint


@case(why="joint_custom_pass: code or state changed", like_eager=False)
def joint_pass_state_changed(compile):
    from torch._functorch import config

    value = torch.randn(3, requires_grad=True)
    is_compiled = compile(_Policy.__init__) is not _Policy.__init__
    with config.patch(joint_custom_pass=functools.partial(_negate_backward, factor=RUN)):
        compile(lambda x: x.sin())(value).sum().backward()
    assert torch.allclose(value.grad, value.sin() if CHANGED and is_compiled else value.cos())
    return value.grad


@case(why="annotations")
def annotation_around_the_call_changed(compile):
    with torch.fx.traceback.annotate({"phase": f"phase-{RUN}"}):
        return compile(lambda x: x + 1)(x())


_LIVE = torch.full((4,), float(RUN))


def _reads_a_tensor(x):
    return x + x.new_tensor(_LIVE.tolist())


@case(why="_LIVE: its code or contents changed")
def allow_in_graph_function_reads_a_tensor(compile):
    torch.compiler.allow_in_graph(_reads_a_tensor)
    with mock.patch.object(_LIVE, "tolist", lambda: [float(RUN)] * 4):  # a fake tensor mode cannot read it
        return compile(lambda x: _reads_a_tensor(x))(x())


@torch.compiler.assume_constant_result
def _constant_tensor():
    return torch.full((4,), float(GAIN))


@case(why="_constant_tensor")
def constant_function_makes_a_tensor(compile):
    return compile(lambda x: x * _constant_tensor())(x())


@torch.compiler.assume_constant_result
def _from_a_file():
    with open("gain") as file:
        return int(file.read())


@case(why="_from_a_file(): 1 → 2")
def constant_function_reads_a_file(compile):
    with open("gain", "w") as file:
        file.write(str(RUN))
    return compile(lambda x: x * _from_a_file())(x())


_library = torch.library.Library("cases", "FRAGMENT")
_library.define("composite(Tensor x) -> Tensor")
_library.impl("composite", lambda x: x * GAIN, "CompositeImplicitAutograd")


@case(why="changed.GAIN: 2 → 3")
def composite_op_changed(compile):
    return compile(lambda x: torch.ops.cases.composite(x))(x())


@case(why="changed.GAIN: 2 → 3")
def torchs_own_op_is_overridden(compile):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("square", lambda x: x * GAIN, "CompositeImplicitAutograd")
        yield compile(lambda x: torch.square(x) + 1)(x())


# These cannot be stored whole. They must be right all the same, and say why they are not.


@case(fallback="random.random, whose result may differ")
def constant_function_draws_from_pythons_random(compile):
    draw = torch.compiler.assume_constant_result(lambda: 2 + (random.random() > 1))
    return compile(lambda x: x * draw())(x())


@case(fallback="random")
def pythons_random(compile):
    return compile(lambda x: x * 0 + random.randint(1, 1))(x())
