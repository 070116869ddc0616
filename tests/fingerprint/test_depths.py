"""Each depth of a fingerprint notices the changes that it promises to, and no others."""

import os
import subprocess
import sys
import threading

import pytest
import torch

from magicache.errors import Unportable
from magicache.fingerprint.depths import Depth, definition, fingerprint
from magicache.fingerprint.hidden import Texts


class Norm:
    def __init__(self, eps):
        self.eps = eps


def function(body, default=1, doc="Adds."):
    scope = {"__name__": __name__}
    exec(f"def add(x, by={default}):\n    {doc!r}\n    return {body}", scope)
    return scope["add"]


def closure(value):
    return lambda: value


DEEP = "VALUE CONSTANT VARIABLE DEFINITION EVERYTHING"
# A change -> the value before, the value after, and the depths that notice it. Any other is equal or refuses.
CHANGES = {
    "nothing": ({"a": [1, Norm(1)]}, {"a": [1, Norm(1)]}, ""),
    "a docstring": (function("x"), function("x", doc="Returns x."), ""),
    "a number": (1, 2, f"SURFACE OUTLINE STATELESS CODE {DEEP}"),
    "the type of a number": (1, 1.0, f"CLASS SURFACE OUTLINE STATELESS CODE {DEEP}"),
    "the sign of zero": (0.0, -0.0, f"SURFACE OUTLINE STATELESS CODE {DEEP}"),
    "an item of a tuple": ((1, "a"), (1, "b"), f"OUTLINE STATELESS CODE {DEEP}"),
    "the body of a function": (function("x"), function("-x"), f"SURFACE OUTLINE STATELESS CODE {DEEP}"),
    "a default": (function("x + by"), function("x + by", default=2), "CODE DEFINITION EVERYTHING"),
    "a closure": (closure(1), closure(2), "DEFINITION EVERYTHING"),
    "an item of a dict": ({"a": 1}, {"a": 2}, DEEP),
    "the order of a dict": ({"a": 1, "b": 1}, {"b": 1, "a": 1}, DEEP),
    "an object in a dict": ({"a": Norm(1)}, {"a": Norm(2)}, "VALUE CONSTANT VARIABLE EVERYTHING"),
    "which lists are one": ([[1]] * 2, [[1], [1]], "DEFINITION EVERYTHING"),
    "a tensor's size": (torch.ones(2), torch.ones(3), DEEP),
    "a tensor's values": (torch.ones(2), torch.zeros(2), "DEFINITION EVERYTHING"),
    "whether a tensor is a view": (torch.ones(2), torch.ones(3)[1:], "CONSTANT"),
}


def at(value, depth):
    try:
        return fingerprint(value, depth)
    except Unportable:
        return None


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_at_its_depths(change):
    before, after, expected = CHANGES[change]
    assert {depth.name for depth in Depth if at(before, depth) != at(after, depth)} == set(expected.split())


@pytest.mark.parametrize(
    ("value", "depth"),
    [({}, Depth.STATELESS), (os.environ, Depth.EVERYTHING), (threading.local(), Depth.VALUE), (iter([]), Depth.VALUE)],
)
def test_a_value_whose_state_cannot_be_seen_is_refused(value, depth):
    with pytest.raises(Unportable):
        fingerprint(value, depth)


def test_a_definition_lists_the_objects_at_which_it_stops():
    norm, weight = Norm(1), torch.ones(1)
    assert [*map(id, definition({"norm": norm, "more": [weight, 3]}).parts)] == [id(norm), id(weight)]


@pytest.mark.parametrize("depth", sorted(set(Depth) - {Depth.CLASS}))
def test_a_string_is_hashed_and_can_be_recalled(depth):
    with Texts() as texts:
        assert "hunter2" not in fingerprint("hunter2", depth)
    assert "hunter2" in texts.seen


def test_a_set_of_strings_has_one_fingerprint_under_any_hash_seed():
    code = "from magicache.fingerprint.depths import *; print(*(fingerprint(set('abcdefgh'), each) for each in Depth))"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == " ".join(fingerprint(set("hgfedcba"), depth) for depth in Depth)
