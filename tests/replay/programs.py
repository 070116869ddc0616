"""Programs that must show the same under torch.compile, a cold run and a warm run: python programs.py TOOL [NAME...]

Each takes `compile` and returns what it saw. One that reads RUN gives the warm run other inputs than the cold one.
"""

import contextlib
import contextvars
import copy
import gc
import sys
import threading
import weakref

import torch
from torch import fx, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_map_only

import magicache
from tests.support.inside import RUN, report, traced

PROGRAMS = {}


def program(warm="hit"):
    """`warm` is what the warm run does: `hit`, `graph hit` after tracing, or `compile`. Hits run first."""

    def register(function):
        function.warm = warm
        PROGRAMS[function.__name__] = function
        return function

    return register


def outcome(function, *args):
    try:
        return function(*args)
    except (RuntimeError, IndexError):
        return "raised"


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


@program()
def hooks_see_saved_views(compile):
    seen = []
    with saved_tensors_hooks(lambda t: seen.append((t.requires_grad, t._is_view(), t.is_leaf)) or t, lambda t: t):
        compile(lambda x, w: (x.sin() @ w.t()).t().cos())(leaf(3, 4)[1:], leaf(2, 4))
    return seen


@program("graph hit")
def hooks_that_are_graphs(compile):
    x = leaf(3)
    with saved_tensors_hooks(fx.symbolic_trace(lambda t: t * 2), fx.symbolic_trace(lambda t: t + 1)):
        y = compile(lambda x: x.sin().sin())(x)
    return torch.autograd.grad(y.sum(), x)


@program("compile")
def leaf_written_through_detach(compile):
    def halve(x):
        x.detach().mul_(0.5)
        return x.sin()

    x = leaf(3) if RUN == 2 else leaf(3) * 1
    return compile(halve)(x), x


@program("compile")
def input_without_gradient_whose_history_is_freed(compile):
    other = leaf(3)
    if RUN == 2:
        other = other.exp()
        other.sum().backward()
    x = leaf(3)
    compile(lambda x, other: x * other.detach())(x, other).sum().backward()
    return x.grad


@program()
def gradient_of_a_linear_function_in_a_penalty(compile):
    x = leaf(3)
    (slope,) = torch.autograd.grad(compile(lambda x: x * 2)(x).sum(), x, create_graph=True)
    return slope.requires_grad, outcome(lambda: (slope * x).sum().backward()), x.grad


@program()
def saved_input_is_marked_dynamic(compile):
    x = leaf(5, 3)
    y = compile(lambda x: x.sin(), dynamic=True)(x)
    return [sorted((name, sorted(dims)) for name, dims in vars(t).items() if "indices" in name) for t in (x, y)]


@program()
def views_of_a_written_slice(compile):
    def update(x):
        x.mul_(2)
        return x[1:], x.view(torch.int32), x.unfold(0, 2, 1)

    return compile(update, dynamic=True)(torch.arange(12.0)[4:])


SEEN, LABEL = [], contextvars.ContextVar("label", default="unset")


@torch.library.custom_op("programs::watch", mutates_args=())
def watch(x: torch.Tensor) -> torch.Tensor:
    SEEN.append([LABEL.get(), *(reference() is not None for reference in SEEN if callable(reference))])
    return x.clone()


class Watched(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return watch(gradient * 2)


@program()
def gradient_is_freed_once_backward_has_used_it(compile):
    watch.register_fake(torch.empty_like)
    y = compile(lambda x: Watched.apply(x))(leaf(3))
    y.register_hook(lambda gradient: SEEN.append(weakref.ref(gradient)))
    LABEL.set("set")
    y.exp().sum().backward()
    return SEEN[-1]


def state():
    return torch.is_autocast_enabled("cpu"), torch._C._functorch.get_dynamic_layer_stack_depth()


def state_after(function):
    """In a thread of its own, since torch itself leaves some state changed."""
    seen = []
    calls = [(torch.ones(2, 2), torch.tensor([index])) for index in (0, 5)]
    thread = threading.Thread(target=lambda: seen.extend((outcome(function, *call), state()) for call in calls))
    thread.start()
    thread.join()
    return seen


@program()
def error_inside_autocast(compile):
    def pick(x, index):
        with torch.autocast("cpu"):
            return (x @ x).index_select(0, index)

    return state_after(compile(pick, backend="eager"))


@program()
def error_inside_vmap(compile):
    return state_after(compile(lambda x, index: torch.vmap(lambda row: row.index_select(0, index))(x), backend="eager"))


class Text(str):
    pass


@program()
def argument_named_environ(compile):
    scale = compile(lambda x, environ: x * environ["gain"] + (type(environ["user"]) is str), dynamic=False)
    given = [(2, "me"), (2.0, "me"), (2, Text("me"))]
    results = [scale(torch.ones(2, dtype=torch.int64), {"gain": gain, "user": user}) for gain, user in given]
    return results, [str(result.dtype) for result in results]


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.tensor(2.0)

    def forward(self, x):
        return x * self.gain


class ScaleWithItsOwnCopy(Scale):
    def __copy__(self):
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


class Decoder:
    def __init__(self):
        self.gain = torch.tensor(2.0)

    def forward(self, x):
        return x / self.gain


@program()
def shallow_copies(compile):
    results = []
    replicate = lambda model: model._replicate_for_data_parallel()  # noqa: E731
    for cls, copier in [(Scale, copy.copy), (Scale, replicate), (ScaleWithItsOwnCopy, copy.copy), (Decoder, copy.copy)]:
        model = cls()
        if compile.tool == "torch":
            compile(model.forward)(torch.ones(2))
        else:
            compile(model)
        models = [model, copier(model), copier(copier(model)), copier(copy.deepcopy(model))]
        for gain, each in enumerate(models, 1):
            each.gain = torch.tensor(float(gain))
        results += [each.forward(torch.ones(2)) for each in models]
    return results


@program()
def reset_after_a_guarded_object_died(compile):
    ignored = []
    sys.unraisablehook = lambda raised: ignored.append(repr(raised.exc_value))
    compile(lambda x, gains: sum(module(x) * gain for module, gain in gains.items()))(torch.ones(2), {Scale(): 2})
    for step in (gc.collect, torch.compiler.reset, gc.collect):
        step()
    return ignored


def run(tool, name):
    def compile(target, backend="aot_eager", **keywords):
        if tool == "torch":
            return torch.compile(target, backend=backend, **keywords)
        return magicache.compile(target, backend=backend, model_tag=name, **keywords)

    compile.tool, stats, captured = tool, magicache.stats(), traced()
    torch.manual_seed(0)
    seen = "raised"
    with contextlib.suppress(RuntimeError):
        seen = tree_map_only(torch.Tensor, torch.Tensor.tolist, PROGRAMS[name](compile))
    stats = {key: value - stats[key] for key, value in magicache.stats().items()}
    report(name=name, seen=seen, stats=stats, traced=traced() - captured, error=None, log=name)


if __name__ == "__main__":
    for name in sys.argv[2:] or sorted(PROGRAMS, key=lambda name: PROGRAMS[name].warm != "hit"):
        run(sys.argv[1], name)
