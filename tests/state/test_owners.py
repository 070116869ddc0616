"""Whose code a value is decides whether the key's release of torch stands for it, or it needs premises of its own."""

import collections
import functools
import json
import os

import pytest
import sympy
import torch

import magicache
from magicache.state.owners import Owner, has_programs_code, is_added_rule, owner_of, owner_of_file


def ours(x):
    return x


class Layer(torch.nn.Linear):
    pass


@pytest.mark.parametrize(
    ("value", "owner"),
    [
        *((value, Owner.PYTHON) for value in (len, json.dumps, os.path.join, collections.OrderedDict())),
        *((value, Owner.TORCH) for value in (torch.einsum, torch.nn.Linear, torch.nn.ReLU(), torch.ops.aten.add)),
        (sympy.Symbol, Owner.DEPENDENCY),
        (pytest.approx, Owner.PACKAGE),
        (magicache.stats, Owner.MAGICACHE),
        *((value, Owner.USER) for value in (ours, Layer, Layer(1, 1), ours.__code__)),
    ],
    ids=lambda value: getattr(value, "name", type(value).__name__),
)
def test_a_value_belongs_to_whoever_wrote_its_code(value, owner):
    assert owner_of(value) is owner


def test_a_function_that_borrows_the_name_of_torchs_is_still_the_users():
    assert owner_of(functools.wraps(torch.nn.functional.relu)(lambda x: x)) is Owner.USER


@pytest.mark.parametrize(
    ("path", "owner"),
    [
        ("/usr/lib/python3/dist-packages/numpy/core.py", Owner.DEPENDENCY),
        ("/env/site-packages/torchvision/ops.py", Owner.PACKAGE),
        ("/env/site-packages/typing_extensions.py", Owner.DEPENDENCY),
        ("/project/torch/model.py", Owner.USER),
        ("<string>", Owner.USER),
        ("<frozen posixpath>", Owner.PYTHON),
    ],
)
def test_a_file_belongs_to_the_package_that_it_is_installed_with(path, owner):
    assert owner_of_file(path) is owner


@pytest.mark.parametrize(
    "rule", [functools.cache(ours), functools.partial(torch.mul, other=ours), torch.no_grad()(ours), [len, (ours,)]]
)
def test_the_programs_code_is_found_inside_a_rule(rule):
    assert has_programs_code(rule)


@pytest.mark.parametrize("rule", [functools.partial(torch.mul, other=2), torch.nn.functional.relu, torch.relu])
def test_a_public_function_of_torchs_is_an_added_rule_without_any_code_of_the_programs(rule):
    assert is_added_rule(rule) and not has_programs_code(rule)


def test_torchs_own_rule_is_not_an_added_one():
    assert not is_added_rule(torch._decomp.decomposition_table[torch.ops.aten.silu.default])
