"""A class or an object comes to answer differently, in a way that none of Dynamo's guards sees."""

import enum
from unittest import mock

import torch
from torch import nn

from tests.support.inside import CHANGED, case

GAIN = 3 if CHANGED else 2


def scaled_by(compile, read, *values):
    return compile(lambda x: x * read(*values))(torch.randn(2, 4))


def returning(value):
    return lambda self: value


class Base(nn.Module):
    gain = 2


class Derived(Base):
    if CHANGED:
        gain = 3


@case(why="gain")
def value_that_getattr_finds_is_overridden(compile):
    return scaled_by(compile, lambda layer: getattr(layer, "GAIN".lower()), Derived())


class Wrapper(nn.Module):
    def __getattr__(self, name):
        return 2 if name == "gain" else super().__getattr__(name)


@case(why=".gain was added")
def attribute_comes_to_hide_a_fallback(compile):
    layer = Wrapper()
    if CHANGED:
        layer.gain = 3
    return scaled_by(compile, lambda layer: layer.gain, layer)


class Counter:
    def count(*arguments):
        return 2 + len(arguments)

    if CHANGED:
        count = staticmethod(count)


@case(why="count")
def method_becomes_static(compile):
    return scaled_by(compile, lambda counter: counter.count(), Counter())


class Settings:
    gain = GAIN
    held = returning(GAIN)
    activation = staticmethod(torch.sin if CHANGED else torch.cos)

    def default(self, table={"gain": GAIN}):  # noqa: B006
        return table["gain"]


class Inheriting(Settings):
    def inherited(self):
        return super().gain


@case(why=".gain: 2 → 3")
def constant_of_a_class_changed(compile):
    return scaled_by(compile, lambda: Settings.gain)


@case(why=".gain: 2 → 3")
def constant_that_a_new_object_inherits_changed(compile):
    return scaled_by(compile, lambda: Inheriting().inherited())


@case(why="a value in its closure changed")
def closure_of_a_method_of_a_new_object_changed(compile):
    return scaled_by(compile, lambda: Settings().held())


@case(why="Settings.default")
def default_of_a_method_of_a_new_object_changed(compile):
    return scaled_by(compile, lambda: Settings().default())


@case(why=".activation")
def static_function_of_a_new_object_changed(compile):
    return compile(lambda x: Settings().activation(x))(torch.randn(2, 4))


class Meta(type):
    gain = GAIN


class Configured(metaclass=Meta):
    pass


if torch.__version__[:4] != "2.12":  # which leaves the whole frame to Python

    @case(why="gain")
    def constant_of_a_metaclass_changed(compile):
        return scaled_by(compile, lambda: Configured.gain)


class Level(enum.Enum):
    LOW = 1

    __format__ = (lambda self, spec: "3") if CHANGED else (lambda self, spec: "2")


@case(why="Level.__format__")
def special_method_of_an_enum_is_edited(compile):
    return scaled_by(compile, lambda level: int(f"{level}"), Level.LOW)


class Ranked:
    __lt__ = (lambda self, other: True) if CHANGED else (lambda self, other: False)


RANKING = [Ranked(), Ranked()]


@case(why="Ranked.__lt__")
def order_of_objects_is_edited(compile):
    return compile(lambda x: x * (2 + (sorted(RANKING)[0] is RANKING[0])))(torch.randn(2, 4))


@(torch.enable_grad if CHANGED else torch.no_grad)()
def doubled(x):
    return x * 2


@case(why="doubled")
def decorator_of_a_helper_changed(compile):
    return compile(lambda x: doubled(x) + 1)(torch.randn(2, 4, requires_grad=True))


@case(why="_is_param")
def tensor_comes_to_count_as_a_parameter(compile):
    weight = torch.ones(1)
    if CHANGED:
        weight._is_param = True
    return scaled_by(compile, lambda weight: 2 + isinstance(weight, nn.Parameter), weight)


@case(why="untyped_storage")
def storage_under_a_view_grew(compile):
    return scaled_by(compile, lambda view: view.untyped_storage().size(), torch.ones(GAIN + 2)[:2])


class AskedByName:
    def __getattribute__(self, name):
        overrides = super().__getattribute__("__dict__").get("overrides")
        return overrides[name] if overrides and name in overrides else super().__getattribute__(name)


@case(why="overrides")
def key_that_a_dunder_dict_was_asked_for_is_added(compile):
    config = AskedByName()
    config.gain = 2
    if CHANGED:
        config.overrides = {"gain": 3}
    return scaled_by(compile, lambda config: config.gain, config)


class Named:
    def __hash__(self):
        return hash("named")


@case(fallback="its result differs in each process")
def hash_of_an_object_is_used_as_a_number(compile):
    with mock.patch.dict("os.environ", PYTHONHASHSEED="random"):
        return scaled_by(compile, lambda named: hash(named) % 1000, Named())
