"""Questions that Dynamo answers without a guard, mostly about something that was not there. The answer changes."""

import collections
import inspect
import os
import sys
import types
from unittest import mock

import torch
from torch import nn

from tests.support.inside import CHANGED, RUN, case

ADDED = {"gain": 3} if CHANGED else {"other": 3}
if CHANGED:
    LATE_GAIN = 3


def x():
    return torch.randn(2, 4)


def scaled_by(compile, read, *values, absent=KeyError):
    def scaled(x):
        try:
            return x * read(*values)
        except absent:
            return x + 1

    return compile(scaled)(x())


def under_environment(compile, variables, read):
    with mock.patch.dict(os.environ, variables):
        return scaled_by(compile, read)


@case(why="environment variable GAIN: unset → set")
def variable_is_set(compile):
    return under_environment(compile, {"GAIN": "3"} if CHANGED else {}, lambda: int(os.environ.get("GAIN", "2")))


@case(why="environment variable GAIN: unset → set")
def variable_comes_to_be_in_the_environment(compile):
    return under_environment(compile, {"GAIN": ""} if CHANGED else {}, lambda: 3 if "GAIN" in os.environ else 2)


@case(why="environment variable GAIN: value changed")
def getenv_gives_another_value(compile):
    return under_environment(compile, {"GAIN": str(RUN)}, lambda: int(os.getenv("GAIN")))


@case(why="environment variable GAIN: set → unset")
def getenv_gives_its_default(compile):
    return under_environment(compile, {} if CHANGED else {"GAIN": "3"}, lambda: int(os.getenv("GAIN", "2")))


@case(why="['gain'] was added")
def key_that_raised_is_added(compile):
    return scaled_by(compile, lambda table: table["gain"], ADDED)


@case(why="['gain'] was added")
def key_is_added_to_the_front_of_a_chain(compile):
    return scaled_by(compile, lambda table: table["gain"], collections.ChainMap(ADDED, {"gain": 2}))


@case(why="['gain'] was added")
def submodule_that_raised_is_added(compile):
    heads = nn.ModuleDict({name: nn.LeakyReLU(3) for name in ADDED})
    return scaled_by(compile, lambda heads: heads["gain"].negative_slope, heads)


@case(why="sys.modules['optional'] was added")
def module_that_raised_is_imported(compile):
    with mock.patch.dict(sys.modules, {"optional": types.ModuleType("optional")} if CHANGED else {}):
        return scaled_by(compile, lambda: 2 + bool(sys.modules["optional"]))


@case(why="['other'] → ['gain']")
def merged_dict_has_other_keys(compile):
    return scaled_by(compile, lambda table: (table | {}).get("gain", 2), ADDED)


@case(why="'gain'")
def dict_is_no_longer_empty(compile):
    return scaled_by(compile, lambda table: table.popitem()[1], {"gain": 3} if CHANGED else {})


@case(why=".gain was added")
def attribute_read_through_vars_is_added(compile):
    layer = nn.Identity()
    vars(layer).update(ADDED)
    return scaled_by(compile, lambda layer: vars(layer).get("gain", 2), layer)


class Slotted:
    __slots__ = ("gain",)


@case(why=".gain was added")
def slot_is_filled(compile):
    def scaled(x, settings):
        try:
            return x * settings.gain
        except AttributeError:
            return x + 1

    settings = Slotted()
    if CHANGED:
        settings.gain = 3
    return compile(scaled)(x(), settings)


# Earlier releases break the graph there.
if torch.__version__ >= "2.14":

    @case(why="LATE_GAIN was added")
    def global_is_defined(compile):
        return scaled_by(compile, lambda: LATE_GAIN, absent=NameError)


def annotated(size: float if CHANGED else int):
    pass


@case(why="annotations")
def annotation_changed(compile):
    return scaled_by(compile, lambda: 2 if inspect.signature(annotated).parameters["size"].annotation is int else 3)


@case(why="text changed")
def module_prints_differently(compile):
    return scaled_by(compile, lambda layer: len(str(layer)), nn.Linear(1, 10**RUN))
