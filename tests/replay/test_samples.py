"""A slice of torch's own samples. `python -m tests.replay.samples` runs them all."""

import re

import pytest
import torch

from tests.replay.samples import judge


@pytest.mark.slow
def test_a_seeded_slice_shows_cold_and_warm_what_torch_compile_shows(project):
    output = project.run("-m", "tests.replay.samples", "--count", 5, "--seed", 0).stdout
    held, compiled = map(int, re.search(r"^(\d+) of \1 hold .* torch compiled (\d+)", output, re.MULTILINE).groups())
    assert held >= 15 and compiled >= 10


def test_the_judge_tells_each_way_of_failing():
    right = (["facts"], [torch.ones(2)])
    warm = {"ok": right, "raised": "Error", "differs": (["others"], right[1]), "WRONG": (right[0], [torch.zeros(2)])}
    assert [judge((right, True), (right, True), (seen, False))[0] for seen in warm.values()] == list(warm)
    assert judge(*[(right, True)] * 3)[0] == "retraced"
