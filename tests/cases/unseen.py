"""The changes that docs/limits.md lists as unseen, in its order. Each second run is served the first one's result."""

import functools
import importlib
import os
from pathlib import Path
from unittest import mock

import torch
from torch._functorch import config
from torch.nn import functional

from tests.support.inside import CHANGED, case

VERSION = os.environ.get("VERSION", "")
case = functools.partial(case, like_eager=False)


def gradient(compile, function):
    x = torch.ones(2, 2, requires_grad=True)
    return torch.autograd.grad(compile(function, extra_key=VERSION)(x)[0, 0], x)[0] * torch.arange(4).view(2, 2).exp()


def _swap(joint, inputs):
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
        node.target = getattr(torch.ops.aten, Path("operator.txt").read_text()).default
    joint.recompile()
    return joint


@case(row="A file")
def pass_reads_a_file(compile):
    Path("operator.txt").write_text("exp" if CHANGED else "tanh")
    with config.patch(joint_custom_pass=_swap):
        return gradient(compile, lambda x: x.sin())


@case(row="The backward of an op written in C++")
def backward_in_cpp_changed(compile):
    torch.ops.load_library(os.environ["CPP_LIBRARY"])
    return gradient(compile, lambda x: torch.ops.unseen.copy(x))


@case(row="A kernel that C++ code registers")
def cpp_kernel_over_one_of_torchs_changed(compile):
    torch.ops.load_library(os.environ["CPP_LIBRARY"])
    return gradient(compile, lambda x: torch.ops.aten.special_entr(x))


@case(row="torch's or numpy's own")
def helper_inside_torch_is_edited(compile):
    helper = functional._get_softmax_dim
    original, helper.__code__ = helper.__code__, ((lambda *_: 0) if CHANGED else (lambda *_: 1)).__code__
    try:
        return gradient(compile, lambda x: functional.softmax(x))
    finally:
        helper.__code__ = original


@case(row="The order of a set")
def set_literal_has_another_order(compile):
    """Each run has another PYTHONHASHSEED."""

    def function(x):
        for letter in {"a", "b", "c", "d", "e", "f"}:
            x = 2 * x + ord(letter)
        return x

    return compile(function, extra_key=VERSION)(torch.ones(2))


@case(row="A compiler variable")
def variable_is_set_after_torch_has_read_it(compile):
    """The second run has it from the start, as the first would have had it without this delay."""
    importlib.import_module("torch._dynamo")  # which reads the variable
    with mock.patch.dict(os.environ, TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS="1"):
        return compile(lambda x: x * x.sum().int().item(), extra_key=VERSION)(torch.ones(2))
