"""Something changes that is read only by code which Dynamo does not trace. See Note [Untraced code]."""

import contextlib
import dataclasses
import functools
import importlib
import json
import logging
import os
import random
import sys
import threading
import time
import types
from os import environ as variables
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager
from torch.nn import functional
from torch.utils import _pytree as pytree
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.inside import CHANGED, RUN, case

aten = torch.ops.aten
GAIN = RUN + 1
os.environ["APP_GAIN"] = str(GAIN)


def x():
    return torch.randn(2, 4)


def scaled_by(compile, read):
    @torch.compiler.allow_in_graph
    def scale(x):
        return x * read()

    return compile(lambda x: scale(x) + 1)(x())


def module_with(name, source):
    module = sys.modules[name] = types.ModuleType(name)
    exec(source, vars(module))
    return module


def gradient(compiled):
    value = x().requires_grad_()
    return torch.autograd.grad(compiled(value).square().sum(), value)


# Ways to a value

envs = module_with(
    "envs",
    """import os
def __getattr__(name):
    if name == "GAIN":
        return int(os.environ["APP_GAIN"])
    raise AttributeError(name)""",
)


@case(why="envs.GAIN: 2 → 3")
def setting_behind_a_modules_getattr(compile):
    return scaled_by(compile, lambda: envs.GAIN)


@case(why="environment variable APP_GAIN: value changed")
def variable_by_an_alias_and_a_computed_name(compile):
    return scaled_by(compile, lambda: int(variables["app_gain".upper()]))


@case(why="environment variable APP_GAIN: value changed")
def variable_through_a_partial(compile):
    get = functools.partial(os.getenv, "APP_GAIN")
    return scaled_by(compile, lambda: int(get()))


@case(why="(1): 2 → 3")
def value_that_an_lru_cache_has_kept(compile):
    source = [GAIN]
    cached = functools.lru_cache(lambda times: source[0] * times)
    cached(1), cached(RUN + 10), source.clear()
    return scaled_by(compile, lambda: cached(1))


@case(why=".gain: 2 → 3")
def attribute_of_a_metaclass(compile):
    cls = type("Meta", (type,), {"gain": GAIN})("Settings", (), {})
    return scaled_by(compile, lambda: cls.gain)


@case(why="isEnabledFor(10): False → True")
def level_of_a_loggers_parent(compile):
    logging.getLogger("app").setLevel(logging.DEBUG if CHANGED else logging.ERROR)
    logger = logging.getLogger("app.passes")
    return scaled_by(compile, lambda: 2 + logger.isEnabledFor(logging.DEBUG))


@case(why="GAIN: 2 → 3")
def submodule_that_is_imported_inside(compile):
    Path("late").mkdir(exist_ok=True)
    Path("late/settings.py").write_text("import os, time\nGAIN = int(os.environ['APP_GAIN']) + int(time.time() < 0)")
    importlib.invalidate_caches()

    def read():
        from late import settings

        return settings.GAIN

    return scaled_by(compile, read)


@case(why="the file 'gain.json'")
def file_that_is_parsed(compile):
    Path("gain.json").write_text(json.dumps({"gain": GAIN}))
    return scaled_by(compile, lambda: json.loads(Path("gain.json").read_text())["gain"])


@case(why="False → True")
def file_comes_to_exist(compile):
    Path("flag").touch() if CHANGED else Path("flag").unlink(missing_ok=True)
    return scaled_by(compile, lambda: 2 + os.path.exists("flag"))


class Settings:
    def __init__(self, **values):
        vars(self).update(values)

    @property
    def doubled(self):
        return 2 * self.gain


@case(why=".dynamo_gain: 2 → 3")
def attribute_with_dynamo_in_its_name(compile):
    settings = Settings(dynamo_gain=GAIN)
    return scaled_by(compile, lambda: settings.dynamo_gain)


@case(why=".gain: 2 → 3")
def property_of_an_object_in_a_list(compile):
    everything = [Settings(gain=GAIN, started=time.time())]
    return scaled_by(compile, lambda: sum(settings.doubled for settings in everything))


@case(why="its code or contents changed")
def dataclass_that_python_takes_apart(compile):
    settings = dataclasses.make_dataclass("Data", ["gain"], namespace={"__module__": __name__})(GAIN)
    return scaled_by(compile, lambda: dataclasses.astuple(settings)[0])


@case(why="its code or contents changed")
def dict_within_a_new_list_is_printed(compile):
    table = {"gain": 10**RUN}
    return scaled_by(compile, lambda: len(f"{[table]}"))


@case(why="False → True")
def key_is_added(compile):
    table = {"gain" if CHANGED else "other": 3}
    return scaled_by(compile, lambda: table.get("gain", 2))


@case(why=".gain: 2 → 3")
def value_of_this_thread(compile):
    local = threading.local()
    local.gain = GAIN
    return scaled_by(compile, lambda: local.gain)


@case(why="default argument 0>: 2 → 3")
def default_argument(compile):
    return scaled_by(compile, lambda gain=GAIN: gain)


@case(why="its code or contents changed")
def special_method_is_added_to_the_class_of_a_new_object(compile):
    cls = type("Flag", (), {"__bool__": lambda self: False} if CHANGED else {})
    return scaled_by(compile, lambda: 2 if cls() else 3)


@case(why=".gain: 2 → 3")
def class_attribute_through_super(compile):
    class Base:
        gain = GAIN

    class Child(Base):
        def read(self):
            return super().gain

    return scaled_by(compile, lambda: Child().read())


@case(why="the same object")
def two_names_come_to_mean_two_objects(compile):
    first = Settings(gain=2)
    second = Settings(gain=3) if CHANGED else first
    return scaled_by(compile, lambda: first.gain * second.gain)


@case(why="GAIN: 2 → 3")
def backward_of_a_function_that_untraced_code_applies(compile):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * GAIN)

    applied = torch.compiler.allow_in_graph(lambda x: Scale.apply(x))
    return gradient(compile(lambda x: applied(x)))


@case(fallback="time.time, whose result may differ")
def clock_is_read_by_iter(compile):
    return scaled_by(compile, lambda: 2 + (next(iter(time.time, 0)) < 0))


@case(fallback="random.random, whose result may differ")
def random_number_is_drawn_through_a_partial(compile):
    return scaled_by(compile, lambda: 2 + (next(iter(functools.partial(random.random), 2)) < 0))


GAINS = {"gain": GAIN}


@case(why="GAINS")
def dict_is_read_through_its_bound_method(compile):
    return scaled_by(compile, lambda: sum(map(GAINS.get, ["gain"])))


@case(fallback="the whole environment")
def whole_environment_is_read(compile):
    return scaled_by(compile, lambda: int(dict(os.environ)["APP_GAIN"]))


@case(why="Softsign.forward is now patched")
def layer_that_untraced_code_calls_is_patched(compile):
    layer = nn.Softsign()
    layer(x())
    with mock.patch.object(nn.Softsign, "forward", lambda self, x: x * 3) if CHANGED else contextlib.nullcontext():
        call = torch.compiler.allow_in_graph(lambda x: layer(x))
        yield compile(lambda x: call(x))(x())


@case(why="GAIN: 2 → 3")
def policy_of_selective_checkpointing(compile):
    def policy(context, op, *args, **kwargs):
        return checkpoint.CheckpointPolicy.MUST_SAVE if GAIN > 2 else checkpoint.CheckpointPolicy.MUST_RECOMPUTE

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    return gradient(compile(lambda x: checkpoint.checkpoint(torch.exp, x, use_reentrant=False, context_fn=contexts)))


# Backends and passes


def replace_relu(graph, name):
    for node in graph.graph.find_nodes(op="call_function", target=aten.relu.default):
        node.target = getattr(aten, name).default
    graph.recompile()
    return graph


def rewritten(compile, choose, name):
    """Eager has no passes, so there it is given the op that `choose` should name."""
    compiled = compile(
        plain := lambda x: x.relu(), backend=aot_autograd(fw_compiler=lambda g, _: replace_relu(g, choose()))
    )
    return getattr(torch, name)(x()) if compiled is plain else compiled(x())


@case(why="the file 'rule.txt'")
def pass_reads_a_file(compile):
    Path("rule.txt").write_text(name := "cos" if CHANGED else "sin")

    def choose():
        with open("rule.txt") as file:
            return file.read()

    return rewritten(compile, choose, name)


@case(why="names[0]: value changed")
def pass_that_only_counts_and_logs_its_calls(compile):
    state, calls = Settings(count=RUN * 10, names=["cos" if CHANGED else "sin"]), [None] * RUN

    def choose():
        state.count += 1
        calls.append(None)
        state.last = state.names[0]
        logging.getLogger("app").debug("chose %s", state.last)
        return state.last

    return rewritten(compile, choose, state.names[0])


def two_graphs(compile, choose):
    """The pass makes a sine of the first graph that it meets. The second run leaves out the first function."""
    backend = aot_autograd(fw_compiler=lambda graph, _: replace_relu(graph, choose()))
    functions = [lambda x: x.relu() + 1, lambda x: x.relu() + 2]
    compiled = [compile(function, backend=backend) for function in functions]
    if compiled == functions:
        return [torch.ones(1).sin() + 1 + CHANGED]
    return [call(torch.ones(1)) for call in (compiled[1:] if CHANGED else compiled)][:1]


@case(fallback="decides by state that it changes itself")
def pass_decides_by_a_count_of_its_calls(compile):
    state = Settings(count=0)

    def choose():
        state.count += 1
        return "sin" if state.count == 1 else "cos"

    return two_graphs(compile, choose)


@case(fallback="changed while it was compiled")
def pass_decides_by_what_it_has_seen(compile):
    seen = set()

    def choose():
        is_first = "graph" not in seen
        seen.add("graph")
        return "sin" if is_first else "cos"

    return two_graphs(compile, choose)


@case(fallback="decides by state that it changes itself")
def pass_reads_for_one_graph_what_it_wrote_for_another(compile):
    state = Settings(name="cos")

    def rewrite(graph, inputs):
        if graph.graph.find_nodes(op="call_function", target=aten.relu.default):
            return replace_relu(graph, state.name)
        state.name = "sin"
        return graph

    backend, functions = aot_autograd(fw_compiler=rewrite), [lambda x: x + 1, lambda x: x.relu()]
    first, second = (compile(function, backend=backend) for function in functions)
    return first(x()), x().sin() if second in functions else second(x())


@case(fallback="of an example input")
def backend_bakes_in_a_value(compile):
    def backend(graph, inputs):
        (node,) = graph.graph.find_nodes(op="call_function", target=torch.mul)
        node.args = (node.args[0], inputs[0][0, 0].item())
        graph.recompile()
        return aot_eager(graph, inputs)

    return compile(lambda x: torch.mul(x, x[0, 0]), backend=backend)(x())


# Custom ops


def custom_op(name, kernel=torch.clone):
    """Each case is run twice in a process, and defines its op anew."""
    op = torch.library.custom_op(
        f"untraced::{name}", lambda x: kernel(x), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    return op


constant = custom_op("constant", lambda x: x * GAIN)
folded = custom_op("folded", lambda x: x * GAIN)
wrapped, batched = custom_op("wrapped"), custom_op("batched")
batched.register_vmap(lambda info, dims, x: (x * GAIN, dims[0]))


class Through(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * GAIN)


library = torch.library.Library("untraced", "FRAGMENT")
library.impl("wrapped", lambda x: Through.apply(x), "AutogradCPU")
library.define("composite(Tensor x, int[] dims) -> Tensor")
library.impl(
    "composite", functools.partial(lambda gain, x, dims: x.sum(dims) * gain, GAIN), "CompositeImplicitAutograd"
)


@case(why="GAIN: 2 → 3")
def kernel_runs_on_a_constant(compile):
    return compile(lambda x: x * constant(torch.tensor(2)).item())(x())


@case(why="GAIN: 2 → 3")
def autograd_kernel_over_a_custom_op(compile):
    return gradient(compile(lambda x: wrapped(x)))


@case(why="GAIN: 2 → 3")
def value_is_read_after_a_custom_op_is_first_met(compile):
    """Reading the op's kernel back starts a profiler, at which `sys.monitoring` can lose the rest of the function."""

    @torch.compiler.allow_in_graph
    def scale(x):
        return torch.ops.untraced.wrapped(x) * GAIN

    return compile(lambda x: scale(x))(x())


@case(why="GAIN: 2 → 3")
def vmap_rule_of_a_custom_op(compile):
    return compile(lambda x: torch.vmap(batched)(x))(x())


@case(why="custom op untraced::composite")
def composite_kernel_is_bound_to_another_value(compile):
    return compile(lambda x: torch.ops.untraced.composite(x, [0]))(x())


@case(why="aten.sinh.default for FuncTorchBatched")
def vmap_rule_is_added_to_one_of_torchs_ops(compile):
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        if CHANGED:
            torch.library.register_vmap("aten::sinh", lambda info, dims, x: (x * 3, dims[0]), lib=library)
        yield compile(lambda x: torch.vmap(torch.sinh)(x))(x())


@case(why="storage_offset()", like_eager=False)
def op_writes_to_a_view_of_an_input_that_starts_elsewhere(compile):
    buffer = torch.zeros(8)
    result = compile(lambda x: (bump(x[1:3]), x * 2)[1])(buffer[0 if CHANGED else 4 :][:4])
    assert not CHANGED or (result.tolist(), buffer[:4].tolist()) == ([0, 2, 2, 0], [0, 1, 1, 0])  # torch errs at 4
    return result


@torch.library.custom_op("untraced::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


# Subclasses, modes and substitutes


class Scaled(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, context, size, stride):
        return Scaled(tensors["inner"])

    def __repr__(self):
        return "Scaled"

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        result = op(*pytree.tree_map_only(Scaled, lambda x: x.inner, args), **kwargs or {})
        return result * int(Path("subclass.txt").read_text()) if op is aten.sin.default else Scaled(result)


@case(why="the file 'subclass.txt'")
def tensor_subclass_reads_a_file(compile):
    Path("subclass.txt").write_text(str(GAIN))
    return compile(lambda x: x.sin())(Scaled(x()))


class Quiet(TorchDispatchMode):
    ignore_compile_internals = classmethod(lambda cls: True)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


@case(why="dispatch modes")
def dispatch_mode_is_of_another_class(compile):
    value = x()
    with type("Other", (Quiet,), {})() if CHANGED else Quiet():
        return compile(lambda x: functional.silu(x))(value)


def gain_of(number):
    return number * GAIN


@torch.compiler.substitute_in_graph(gain_of, can_constant_fold_through=True)
def _(number):
    return gain_of(number)


@case(why="GAIN: 2 → 3")
def substituted_function_is_run_on_constants(compile):
    return compile(lambda x: x * gain_of(2))(x())


# torch itself


@case(why="torch.nn._reduction.get_enum is now patched")
def helper_inside_torch_is_patched(compile):
    with mock.patch.object(nn._reduction, "get_enum", lambda name: 2) if CHANGED else contextlib.nullcontext():
        yield compile(lambda x: functional.mse_loss(x, x * 2))(x())


@case(why="GAIN: 2 → 3")
def patch_inside_torch_reads_something_changed(compile):
    with mock.patch.object(nn._reduction, "get_enum", lambda name: GAIN - 1):
        yield compile(lambda x: functional.mse_loss(x, x * 2))(x())


@case(why="_get_softmax_dim is now patched")
def code_of_a_helper_inside_torch_is_replaced(compile):
    helper = functional._get_softmax_dim
    original = helper.__code__
    helper.__code__ = (lambda *_: 0).__code__ if CHANGED else original
    try:
        yield compile(lambda x: functional.softmax(x))(x())
    finally:
        helper.__code__ = original
