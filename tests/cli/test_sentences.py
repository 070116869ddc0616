import pytest

from magicache.cli.contents import Premises
from magicache.premises import sentences
from tests.cli.records import FACTORS, MESH, tensor

DIGEST, OTHER = f"#{'a' * 32}", f"#{'b' * 32}"


@pytest.mark.parametrize(
    "before, now, sentence",
    [
        ({}, {"code": OTHER}, "model.Net.forward (model.py:12): code changed"),
        ({}, {"code": OTHER, "python": "cpython 3.13.1"}, "Python 3.11.7 → 3.13.1"),
        ({"torch": "2.13.0 a"}, {"torch": "2.16.0 b"}, "torch 2.13.0 → 2.16.0"),
        ({"torch": "2.13.0 a"}, {"torch": "2.13.0 b"}, "torch 2.13.0: built from commit a → b"),
        ({"cpu": f"x86 {DIGEST}"}, {"cpu": f"x86 {OTHER}"}, "cpu: another model, with other feature flags"),
        ({"$TRITON_X": DIGEST}, {"$TRITON_X": OTHER}, "$TRITON_X: value changed"),
        (
            {"process groups": "0", "blocks.0.w: placements": f"Shard(dim=0) on {MESH}"},
            {"process groups": "0; 1", "blocks.0.w: placements": f"Replicate() on {MESH}"},
            "blocks.0.w: placements Shard(0) → Replicate()",
        ),
        ({}, {"w: placements": f"Shard(dim=1) on {MESH}"}, "w: placements none → Shard(1)"),
    ],
)
def test_the_root_cause_among_factors_is_named(before, now, sentence):
    before, now = FACTORS | before, FACTORS | now
    first = sentences.changed_factors(before, now)[0]
    assert sentences.factor_change(first, before, now, "model.py:12") == sentence


@pytest.mark.parametrize(
    "source, kind, before, now, sentence",
    [
        ("L['x']", "tensor", tensor(), tensor((3, 4)), "x: size[0] 2 → 3; declare it in dynamic_arg_dims"),
        ("L['self']._buffers['mask']", "tensor", tensor(), tensor((3, 4)), "mask: size[0] 2 → 3"),
        ("L['x']", "tensor", tensor((None, 4)), tensor((2, 4, 1)), "x: size [dynamic, 4] → [2, 4, 1]"),
        ("L['x']", "tensor", tensor(), tensor(dtype="torch.bfloat16"), "x: dtype float32 → bfloat16"),
        ("type(L['self']._modules['0'])", "is", f"A {DIGEST}", f"B {OTHER}", "self[0]: class A → B"),
        ("L['self']._modules['blocks']._modules", "keys", "['0']", "['0', '1']", "blocks: modules ['0'] → ['0', '1']"),
        ("G['PROMPT']", "equals", f"text {DIGEST}", f"text {OTHER}", "global PROMPT: text changed"),
        ("G['os'].environ._data[b'KEY']", "secret", DIGEST, OTHER, "environment variable KEY: value changed"),
    ],
)
def test_a_premise_is_told_in_the_users_terms(source, kind, before, now, sentence):
    premise = [0, kind, None, before]
    assert sentences.premise_change(Premises({}, [[source, -1]], [premise], [], []), premise, now, {}) == sentence


def test_switches_that_only_follow_another_are_left_out():
    before = {"autocast": [], "autocast defaults": [15], "dispatch keys": ["a"]}
    now = {"autocast": ["float16 on device type 1"], "autocast defaults": [5], "dispatch keys": ["b"]}
    assert sentences.state_changes(before, now) == ["autocast: off → float16 on cuda"]
