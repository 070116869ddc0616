"""All who look through a wrapper find the same code in it."""

import contextlib
import functools
import types

import numpy
import pytest
import torch
from torch.nn import functional as F

from magicache.cpython.wrappers import functions_in, unbound_call
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.keys.patches import function_behind, is_patch
from magicache.state.owners import has_programs_code, is_added_rule


def double(x):
    return x * 2


def triple(x):
    return x * 3


def dispatching(function):
    dispatcher = functools.singledispatch(abs)
    dispatcher.register(int, function)
    return dispatcher


STANDING_FOR = {
    "staticmethod": staticmethod,
    "classmethod": classmethod,
    "method": lambda function: types.MethodType(function, 1),
    "property": property,
    "cached_property": functools.cached_property,
    "partial": functools.partial,
    "partialmethod": functools.partialmethod,
    "cache": functools.cache,
    "singledispatch": functools.singledispatch,
    "singledispatchmethod": functools.singledispatchmethod,
    "contextmanager": contextlib.contextmanager,
    "no_grad": torch.no_grad(),
    "static and cached": lambda function: staticmethod(functools.cache(function)),
    "partial of a cached one": lambda function: functools.partial(functools.cache(function), 1),
}
HOLDING = {
    "setter": lambda function: property(abs, function),
    "registered": dispatching,
    "argument": lambda function: functools.partial(map, function),
    "keyword": lambda function: functools.partial(sorted, key=function),
    "vectorize": numpy.vectorize,
}


@pytest.mark.parametrize("name", STANDING_FOR)
def test_the_function_behind_a_wrapper_is_found(name):
    wrapper = STANDING_FOR[name](double)
    assert function_behind(wrapper) is double
    assert double in functions_in(wrapper)
    assert is_patch(wrapper, "torch.nn.functional")


@pytest.mark.parametrize("name", STANDING_FOR | HOLDING)
def test_wrapped_code_is_the_programs_and_is_in_the_fingerprint(name):
    wrap = (STANDING_FOR | HOLDING)[name]
    assert has_programs_code(wrap(double))
    assert not has_programs_code(wrap(F.relu))
    if name != "vectorize":  # which has no fingerprint, so that nothing is stored
        first, again, other = (fingerprint(wrap(each), Depth.EVERYTHING) for each in (double, double, triple))
        assert first == again != other


def test_a_patch_that_has_torchs_name_and_decorator_is_a_patch():
    assert is_patch(torch.no_grad()(functools.wraps(F.relu)(lambda x: x)), "torch.nn.functional")
    assert not is_patch(torch.no_grad()(F.relu), "torch.nn.functional")


def test_a_rule_that_is_made_of_torchs_public_functions_is_an_added_one():
    assert all(map(is_added_rule, [torch.tanh, F.relu, functools.partial(torch.mul, other=2), torch.nn.ReLU()]))
    assert not any(map(is_added_rule, torch._decomp.decomposition_table.values()))


def test_a_call_through_partials_and_methods_comes_down_to_the_function():
    call = functools.partial(types.MethodType(functools.partial(double, 1, a=1), 2), 3, b=2)
    assert unbound_call(call, [4], {"a": 5}) == (double, [1, 2, 3, 4], {"a": 5, "b": 2})
