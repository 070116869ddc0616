"""Questions that Dynamo answers without a guard, mostly about something that was not there. The answer changes."""

import abc
import argparse
import builtins
import collections
import contextlib
import functools
import inspect
import operator
import os
import sys
import types
import weakref
from unittest import mock

import torch
from torch import nn

from tests.support.inside import CHANGED, RUN, case

ADDED = {"gain": 3} if CHANGED else {"other": 3}
if CHANGED:
    LATE_GAIN = 3
else:
    EXTENSION = [1]
    torch.library.define("missing::attend", "(Tensor x) -> Tensor")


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


FILLED = {"gain": 3} if CHANGED else {}


@case(why="'gain'")
def truth_of_a_dict_changed(compile):
    return scaled_by(compile, lambda table: 2 + bool(table), FILLED)


@case(why="'gain'")
def unpacked_dict_gains_a_key(compile):
    return scaled_by(compile, lambda table: 2 + len([*table]), FILLED)


@case(why="'gain'")
def dict_that_became_a_set_gains_a_key(compile):
    return scaled_by(compile, lambda table: 2 + len(set(table)), FILLED)


@case(why="'gain'")
def printed_dict_gains_a_key(compile):
    return scaled_by(compile, lambda table: len(repr(table)), FILLED)


@case(why=".data")
def weak_dict_gains_a_key(compile):
    owner = Options()
    table = weakref.WeakKeyDictionary({owner: 3} if CHANGED else {})
    return scaled_by(compile, lambda table, owner: table.get(owner, 2), table, owner)


@case(why=".gain was added")
def attribute_read_through_vars_is_added(compile):
    layer = nn.Identity()
    vars(layer).update(ADDED)
    return scaled_by(compile, lambda layer: vars(layer).get("gain", 2), layer)


class Asking(nn.Module):
    def gain_or(self, default):
        return super().__getattribute__("__dict__").get("gain", default)


def marked_layer():
    layer = Asking()
    vars(layer).update({"gain": 3} if CHANGED else {})
    return layer


@case(why="gain")
def attribute_of_a_module_is_looked_for_in_its_dict(compile):
    return scaled_by(compile, lambda layer: layer.__dict__.get("gain", 2), marked_layer())


@case(why="gain")
def attribute_of_a_module_is_looked_for_through_getattr(compile):
    name = "__dict__"
    return scaled_by(compile, lambda layer: getattr(layer, name).get("gain", 2), marked_layer())


@case(why="gain")
def attribute_of_a_module_is_looked_for_through_vars_by_another_name(compile):
    attributes = vars
    return scaled_by(compile, lambda layer: attributes(layer).get("gain", 2), marked_layer())


@case(why="gain")
def attribute_of_a_module_is_looked_for_through_super(compile):
    return scaled_by(compile, lambda layer: layer.gain_or(2), marked_layer())


class Slotted:
    __slots__ = ("gain",)


def with_added(owner):
    if CHANGED:
        owner.gain = 3
    return owner


def scaled_by_gain(compile, owner, read=lambda owner: owner.gain):
    return scaled_by(compile, read, owner, absent=AttributeError)


@case(why=".gain was added")
def slot_is_filled(compile):
    return scaled_by_gain(compile, with_added(Slotted()))


@case(why=".gain was added")
def attribute_that_raised_is_added(compile):
    return scaled_by_gain(compile, with_added(types.SimpleNamespace()))


@case(why=".gain was added")
def attribute_that_raised_is_added_to_the_class(compile):
    return scaled_by_gain(compile, with_added(type("Settings", (), {}))())


@case(why="values[0].gain")
def attribute_that_raised_is_added_to_the_class_of_a_new_object(compile):
    return scaled_by_gain(compile, with_added(type("Settings", (), {})), lambda cls: cls().gain)


@case(why=".gain was added")
def buffer_that_raised_is_added(compile):
    layer = nn.Identity()
    layer.register_buffer("gain" if CHANGED else "other", torch.tensor(3.0))
    return scaled_by_gain(compile, layer)


@case(why=".gain was added")
def attribute_that_raised_in_a_getter_is_added(compile):
    return scaled_by_gain(compile, with_added(nn.Identity()), lambda layer: operator.attrgetter("gain")(layer))


@case(why=".gain was added")
def attribute_that_a_partial_asked_for_is_added(compile):
    function = with_added(lambda: None)
    return scaled_by_gain(compile, function, lambda owner: functools.partial(getattr, owner)("GAIN".lower(), 2))


@case(why=".gain was added")
def name_that_failed_to_import_is_added(compile):
    def read():
        from optional import gain

        return gain

    with mock.patch.dict(sys.modules, optional=with_added(types.ModuleType("optional"))):
        return scaled_by(compile, read, absent=(ImportError, AttributeError))


@case(why=".gain was added")
def argument_comes_to_be_in_a_namespace(compile):
    return scaled_by(compile, lambda arguments: 3 if "gain" in arguments else 2, with_added(argparse.Namespace()))


class Defaults:
    if CHANGED:
        gain = 3


class Options(Defaults):
    pass


@case(why=".gain was added")
def inherited_name_comes_to_be_in_dir(compile):
    return scaled_by(compile, lambda: 3 if "gain" in dir(Options) else 2)


class Abstract:
    def gain(self):
        raise NotImplementedError


class Scaler(Abstract):
    if CHANGED:

        def gain(self):
            return 3

        def check(self):
            raise ValueError(3)

    else:

        def check(self):
            raise ValueError(2)

    hook = None if CHANGED else check


@case(why="Scaler.gain")
def method_that_raised_is_overridden(compile):
    return scaled_by(compile, lambda scaler: scaler.gain(), Scaler(), absent=NotImplementedError)


@case(why="Scaler.check")
def method_that_raises_is_edited(compile):
    def scaled(x, scaler):
        try:
            scaler.check()
        except ValueError as error:
            return x * error.args[0]

    return compile(scaled)(x(), Scaler())


@case(why=".hook")
def method_that_is_never_called_becomes_none(compile):
    return scaled_by(compile, lambda scaler: 3 if scaler.hook is None else 2, Scaler())


# Earlier releases break the graph there, or let the exception through.
if torch.__version__ >= "2.14":

    @case(why="LATE_GAIN was added")
    def global_is_defined(compile):
        return scaled_by(compile, lambda: LATE_GAIN, absent=NameError)

    class Masked:
        __init__ = (lambda self, mask: None) if CHANGED else (lambda self: None)

    @case(why="Masked.__init__")
    def argument_that_did_not_fit_is_accepted(compile):
        return scaled_by(compile, lambda: Masked(mask=True) and 3, absent=TypeError)

    def gain_of(level):
        return 3

    gain_of.__defaults__ = (1,) if CHANGED else None

    @case(why="gain_of")
    def argument_that_was_missing_gets_a_default(compile):
        return scaled_by(compile, lambda: gain_of(), absent=TypeError)

    class Level:
        __slots__ = ("level",) if CHANGED else ()

    @case(why="__slots__")
    def assignment_that_raised_gets_a_slot(compile):
        def assign(owner):
            owner.level = 1
            return 3

        return scaled_by_gain(compile, Level(), assign)


def annotated(size: float if CHANGED else int):
    pass


@case(why="annotations")
def annotation_changed(compile):
    return scaled_by(compile, lambda: 2 if inspect.signature(annotated).parameters["size"].annotation is int else 3)


@case(why="values[0]")
def module_prints_differently(compile):
    return scaled_by(compile, lambda layer: len(str(layer)), nn.Linear(1, 10**RUN))


def doubled_if_there(compile, fetch):
    """What is fetched is not used, so Dynamo never looks at it."""

    def gain():
        try:
            fetch()
        except (ImportError, AttributeError, NameError, TypeError):
            return 1
        return 2

    return compile(lambda x: x.sin() * gain())(x())


def package(**members):
    module = types.ModuleType("fast_kernels")
    vars(module).update(members)
    return module


@contextlib.contextmanager
def installed(module):
    sys.modules["fast_kernels"] = module
    try:
        yield
    finally:
        del sys.modules["fast_kernels"]


@case(why="fast_kernels")
def optional_package_is_gone(compile):
    def fetch():
        import fast_kernels  # noqa: F401

    with installed(None if CHANGED else package()):
        return doubled_if_there(compile, fetch)


@case(why="fast_kernels.attend was removed")
def member_of_an_optional_package_is_gone(compile):
    def fetch():
        from fast_kernels import attend  # noqa: F401

    with installed(package() if CHANGED else package(attend=[1])):
        return doubled_if_there(compile, fetch)


@case(why="EXTENSION was removed")
def unused_global_is_gone(compile):
    return doubled_if_there(compile, lambda: EXTENSION)


@case(why="attend was removed")
def unused_op_is_gone(compile):
    return doubled_if_there(compile, lambda: torch.ops.missing.attend)


@case(why="1 → 2")
def constant_that_is_put_among_the_builtins(compile):
    with mock.patch.object(builtins, "GAIN_FOR_ALL", RUN, create=True):
        return compile(lambda x: x * GAIN_FOR_ALL)(x())  # noqa: F821


@case(why="torch.Tensor: a default argument", new_graph=True)
def default_of_a_method_of_tensors(compile):
    before, torch.Tensor.norm.__defaults__ = torch.Tensor.norm.__defaults__, (RUN, None, False, None)
    try:
        return compile(lambda x: x.norm())(x())
    finally:
        torch.Tensor.norm.__defaults__ = before


if torch.__version__ >= "2.13":  # 2.11 can trace neither

    @case(why="dir(")
    def name_comes_to_be_listed_by_a_module(compile):
        with installed(module := package(**ADDED)):
            return compile(lambda x: x * (3 if "gain" in dir(module) else 2))(x())

    class Plugin(abc.ABC):  # noqa: B024
        def gain(self):
            return 2

        if CHANGED:
            gain = abc.abstractmethod(gain)

    @case(why="Plugin")
    def class_becomes_abstract(compile):
        return doubled_if_there(compile, lambda: Plugin())


@case(why="co_firstlineno: 1 → 2")
def line_of_a_function_is_used(compile):
    function = eval("\n" * (RUN - 1) + "lambda: None")
    return compile(lambda x: x * function.__code__.co_firstlineno)(x())


@case(why="gain: 1 → 2")
def attribute_that_is_put_on_a_function_of_torchs(compile):
    with mock.patch.object(nn.functional.relu, "gain", RUN, create=True):
        return compile(lambda x: x * nn.functional.relu.gain)(x())
