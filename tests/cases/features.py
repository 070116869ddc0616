"""Parts of torch and Python that are stored whole, though running some of them imports Dynamo."""

import dataclasses
import functools
import warnings

import numpy as np
import torch
import torch._dynamo
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support.inside import RUN, case, gradients

NAMES = {"alpha", "beta", "gamma"}
TABLE = np.arange(4, dtype=np.float32) * RUN


def x():
    return torch.randn(2, 4)


@dataclasses.dataclass(frozen=True)
class Route:
    name: str


@case
def strings_are_hashed_with_another_seed(compile):
    return compile(lambda x, name: x * {Route(name): 2}[Route("beta")] if name in NAMES else x)(x(), "beta")


@case
def numpy_array_with_other_values(compile):
    return compile(lambda x: x * torch.from_numpy(TABLE))(x())


@case
def default_device(compile):
    with torch.device("cpu"):
        return compile(lambda x: x + torch.ones(4))(x())


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 2 if function is torch.sin else result


@case
def torch_function_mode(compile):
    value = x()
    with Doubling():
        return compile(lambda x: torch.sin(x))(value)


@case
def control_flow_operator(compile):
    return compile(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))(x())


@case
def function_transforms(compile):
    return compile(lambda x: torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x))(x())


@case
def torchs_transformer_layer(compile):
    model = compile(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True))
    return gradients(model, model(torch.randn(2, 3, 4)))


@case
def parametrization(compile):
    model = compile(nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))))
    return gradients(model, model(x()))


@case
def size_that_depends_on_data(compile):
    def positives(x):
        return x[x > 0].sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        return compile(positives, fullgraph=True)(x())


@case
def warning(compile):
    def warns(x):
        warnings.warn("careful", stacklevel=1)
        return x + 1

    return compile(warns)(x())


@case
def fx_module(compile):
    return compile(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.ReLU())))(x())


@case
def lazy_module(compile):
    return compile(nn.LazyLinear(3))(x())


@case
def selective_checkpointing(compile):
    model = nn.Linear(4, 4)
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    run = compile(lambda x: checkpoint(lambda x: model(x).sin(), x, use_reentrant=False, context_fn=contexts))
    return gradients(model, run(x()))


@torch.library.custom_op("features::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(RUN)  # a kernel is called by name, so an edit to it needs no compile


@case
def custom_op_whose_kernel_changed(compile):
    value = x()
    return compile(lambda x: (bump(x), x + 1)[1])(value), value


@case
def pytrees_with_other_classes_registered(compile):
    for number in range(RUN):
        unrelated = type(f"Unrelated{number}", (), {})
        pytree.register_pytree_node(unrelated, lambda value: ([], None), lambda items, context: None)
    return compile(lambda tree: pytree.tree_map(torch.sin, tree))({"a": [x(), x()]})


@case
def model_that_torch_has_compiled(compile):
    return compile(torch.compile(nn.Linear(4, 4), backend="eager") if compile(x) is not x else nn.Linear(4, 4))(x())


@case(backend="eager")
def function_of_torchs_that_was_renamed(compile):
    return compile(nn.MaxPool2d(2))(torch.randn(1, 1, 4, 4))


@case
def graph_break_in_a_comprehension_over_zip(compile):
    def step(x):
        return [(left + right).tolist() for left, right in zip(x.sin(), reversed([*x.cos()]), strict=True)]

    return [torch.tensor(row) for row in compile(step)(torch.randn(2, 2))]
