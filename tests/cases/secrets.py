"""Secrets that a trace reads. Each is put together at run time, as text that the code spells is no secret."""

import os
from unittest import mock

import torch

from tests.support.inside import case

SHORT, LONG = ("dummy" + "Secret" + tail for tail in ("42", "-0123456789" * 3))


def with_token(compile, function, token=LONG):
    with mock.patch.dict(os.environ, TOKEN=token):
        return compile(function)(torch.ones(2))


def held_across_a_break(x):
    token, y = os.environ["TOKEN"], x + 1
    print(end="")
    return y * len(token), token


@case
def long_variable_across_a_graph_break(compile):
    return with_token(compile, held_across_a_break)


@case
def short_variable_across_a_graph_break(compile):
    return with_token(compile, held_across_a_break, SHORT)


@case
def variable_that_was_read_before_the_call(compile):
    return with_token(compile, lambda x: (x * len(SHORT), SHORT), SHORT)


@case(fallback="may be a secret")
def text_that_is_built_from_a_variable(compile):
    return with_token(compile, lambda x: (x + 1, f"Bearer {os.getenv('TOKEN')[:20]}"))


@torch.library.custom_op("cases::sign", mutates_args=())
def sign(x: torch.Tensor, token: str) -> torch.Tensor:
    return x * len(token)


sign.register_fake(lambda x, token: torch.empty_like(x))


@case(fallback="may be a secret")
def variable_that_is_given_to_an_op(compile):
    return with_token(compile, lambda x: sign(x, os.environ["TOKEN"]))


@case
def long_key_of_a_number(compile):
    table = {LONG: 3}
    return compile(lambda x: x * table[LONG])(torch.ones(2))


@case
def long_key_of_a_tensor_with_a_dynamic_size(compile):
    return compile(lambda batch: {key: x * 2 for key, x in batch.items()}, dynamic=True)({LONG: torch.ones(3)})


@case
def long_key_that_is_missing(compile):
    table = {"other": 3}
    return compile(lambda x: x * table.get(LONG, 2))(torch.ones(2))


class Table(dict):
    pass


@case
def long_key_in_a_subclass_of_dict(compile):
    table = Table({LONG: torch.ones(2)})
    return compile(lambda x: x * sum(table.values()))(torch.ones(2))


@case
def long_key_that_is_an_attribute_too(compile):
    """As in the config of a diffusers model."""
    config = Table({LONG: 3, "gain": 2})
    vars(config).update(config)
    return compile(lambda x: x * config.gain * ("gain" in config.__dict__))(torch.ones(2))
