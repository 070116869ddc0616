"""Each difference gets its code and fields. The words are tested here, and other tests need not repeat them."""

import json

import pytest

from magicache.explain import changes, words
from magicache.explain.reasons import Code, Reason
from magicache.store.records import Event, Table
from tests.cli.records import FACTORS, MESH, tensor

DIGEST, OTHER = f"#{'a' * 32}", f"#{'b' * 32}"


@pytest.mark.parametrize(
    "before, now, code, text",
    [
        ({}, {"code": OTHER}, Code.CODE, "model.Net.forward (model.py:12): code changed"),
        ({}, {"code": OTHER, "python": "cpython 3.13.1"}, Code.FACTOR, "Python 3.11.7 → 3.13.1"),
        ({"torch": "2.13.0 a"}, {"torch": "2.16.0 b"}, Code.FACTOR, "torch 2.13.0 → 2.16.0"),
        ({"torch": "2.13.0 a"}, {"torch": "2.13.0 b"}, Code.OTHER_COMMIT, "torch 2.13.0: built from commit a → b"),
        ({"cpu": f"x86 {DIGEST}"}, {"cpu": f"x86 {OTHER}"}, Code.OTHER_CPU, Code.OTHER_CPU.value),
        ({"$TRITON_X": DIGEST}, {"$TRITON_X": OTHER}, Code.HIDDEN, "$TRITON_X: value changed"),
        (
            {"blocks.0.w: placements": f"Shard(dim=0) on {MESH}"},
            {"blocks.0.w: placements": f"Replicate() on {MESH}"},
            Code.PLACEMENTS,
            "blocks.0.w: placements Shard(0) → Replicate()",
        ),
        ({}, {"w: placements": f"Shard(dim=1) on {MESH}"}, Code.PLACEMENTS, "w: placements none → Shard(1)"),
    ],
)
def test_the_root_cause_among_factors_comes_first(before, now, code, text):
    reason = changes.of_factors(FACTORS | before, FACTORS | now, "model.py:12")[0]
    assert (reason.code, reason.text) == (code, text)


@pytest.mark.parametrize(
    "source, kind, before, now, text",
    [
        ("L['x']", "tensor", tensor(), tensor((3, 4)), "x: size[0] 2 → 3; declare it in dynamic_arg_dims"),
        ("L['self']._buffers['mask']", "tensor", tensor(), tensor((3, 4)), "mask: size[0] 2 → 3"),
        ("L['x']", "tensor", tensor((None, 4)), tensor((2, 4, 1)), "x: size [dynamic, 4] → [2, 4, 1]"),
        ("L['x']", "tensor", tensor(), tensor(dtype="torch.bfloat16"), "x: dtype float32 → bfloat16"),
        ("type(L['self']._modules['0'])", "is", f"A {DIGEST}", f"B {OTHER}", "self[0]: class A → B"),
        ("L['self']._modules['blocks']._modules", "keys", "['0']", "['0', '1']", "blocks.1 was added"),
        ("G['PROMPT']", "equals", f"text {DIGEST}", f"text {OTHER}", "global PROMPT: text changed"),
        ("G['os'].environ._data[b'KEY']", "secret", DIGEST, OTHER, "environment variable KEY: value changed"),
    ],
)
def test_a_premise_is_told_in_the_users_terms_and_survives_as_an_event(source, kind, before, now, text):
    premise = [0, kind, None, before]
    reason = changes.of_premise(Table({}, [[source, -1]], [premise], [], [], {}), premise, now, {})
    assert reason.text == text
    assert Reason.of(Event(**json.loads(json.dumps(vars(reason.event("miss", "Net")))))) == reason


def test_switches_that_only_follow_another_are_left_out():
    before = {"autocast": [], "autocast defaults": [15], "dispatch keys": ["a"]}
    now = {"autocast": ["float16 on device type 1"], "autocast defaults": [5], "dispatch keys": ["b"]}
    assert [reason.text for reason in words.of_state(before, now)] == ["autocast: off → float16 on cuda"]


def test_no_two_codes_have_the_same_words():
    """An enum would silently make the second an alias of the first."""
    assert len(Code.__members__) == len(Code)
