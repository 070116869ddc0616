"""Secrets that a trace reads. Each is put together at run time, as text that the code spells is no secret."""

import enum
import functools
import os
import types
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


@case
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


TINY = "q" + "Zx" + str(7 * 11)  # too short for a search of the blobs, so only hashing can keep it out


def settings(secret=TINY):
    return types.SimpleNamespace(gain=2.0, password=secret)


@case
def short_attribute(compile):
    config = settings()
    return compile(lambda x: x * config.gain if config.password else x)(torch.ones(2))


@case
def short_attribute_that_is_returned(compile):
    config = settings()
    return compile(lambda x: (x + 1, config.password))(torch.ones(2))


@case
def short_items_of_containers(compile):
    pair, names, options = (TINY, 1), [TINY], {"password": TINY, "others": frozenset([TINY])}
    return compile(lambda x: (x * len(pair[0] + names[0]) * len(options["others"]), pair, options["password"]))(
        torch.ones(2)
    )


@case
def short_attribute_of_a_class_and_value_of_an_enum(compile):
    return compile(lambda x: (x * len(Login.USER.value), Defaults.password))(torch.ones(2))


class Defaults:
    password = TINY


class Login(enum.Enum):
    USER = TINY


@case
def short_default_and_argument(compile):
    return compile(lambda x, given, default=TINY: x * len(given + default))(torch.ones(2), TINY)


@case
def short_key_with_a_dynamic_size(compile):
    return compile(lambda batch: {key: x * 2 for key, x in batch.items()}, dynamic=True)({TINY: torch.ones(3)})


@case(backend="eager")
def short_key_of_an_input_of_an_eager_graph(compile):
    return compile(lambda batch: [x * 2 for x in batch.values()])({TINY: torch.ones(3)})


@case
def short_key_that_is_missing(compile):
    config, table = settings(), {"other": 3}
    return compile(lambda x: x * table.get(config.password, 2) * table.get(f"{config.password}.gain", 3))(torch.ones(2))


@case
def short_name_of_a_submodule(compile):
    heads = torch.nn.ModuleDict({TINY: torch.nn.Linear(2, 2)})
    return compile(lambda x: [head(x) for head in heads.values()])(torch.ones(2))


@case
def short_attribute_that_is_given_to_an_op(compile):
    config = settings()
    return compile(lambda x: sign(x, config.password))(torch.ones(2))


@case(backend="inductor")
def short_attribute_that_is_given_to_an_op_in_inductors_wrapper(compile):
    config = settings()
    return compile(lambda x: sign(x, config.password))(torch.ones(2))


@case(fallback="may be a secret")
def text_that_is_built_from_a_short_attribute(compile):
    config = settings()
    return compile(lambda x: (x + 1, config.password[::-1].upper()))(torch.ones(2))


@case(fallback="may be a secret")
def text_that_is_built_from_a_short_attribute_and_given_to_an_op(compile):
    config = settings()
    return compile(lambda x: sign(x, f"user:{config.password}"))(torch.ones(2))


@case
def text_that_is_built_from_public_words(compile):
    config = settings()
    return compile(lambda x: {f"loss_{index}": x * len(config.password) for index in range(2)})(torch.ones(2))


CONFIG, GAINS = settings(), {TINY: 3}


@functools.cache
def length_of(text):
    return len(text)


@torch.compiler.allow_in_graph
def untraced(x):
    return sign(x, CONFIG.password) * GAINS[CONFIG.password] * length_of(f"user:{CONFIG.password}")


@case
def short_attribute_that_untraced_code_uses(compile):
    return compile(lambda x: untraced(x))(torch.ones(2))


@case
def short_label_and_key_of_the_cache(compile):
    with torch.fx.traceback.preserve_node_meta(), torch.fx.traceback.annotate({"user": TINY}):
        return compile(lambda x: x * 2, extra_key=TINY)(torch.ones(2))
