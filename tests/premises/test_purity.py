"""One policy says whether a call is pure, repeated at load or refused, whoever saw the call."""

import math
import os
import random
import threading
import time

import pytest
import torch

from magicache.premises.purity import Verdict, judge

PURE, REPEAT, REFUSE = Verdict


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        *((function, PURE) for function in (math.sqrt, len, "a".upper, os.path.join, torch.broadcast_shapes)),
        *((function, REPEAT) for function in (os.path.exists, torch.get_num_threads)),
        *((function, REFUSE) for function in (time.time, random.random, os.getpid, threading.get_ident, torch.seed)),
    ],
)
def test_a_call_has_one_verdict_in_a_trace_and_in_untraced_code(function, verdict, is_folded):
    assert judge(function, [], is_folded) is verdict


def test_a_part_of_torch_is_trusted_to_compute_but_not_to_give_a_constant():
    assert judge(torch.nn.functional.relu, [torch.ones(1)]) is PURE
    assert judge(torch.nn.functional.relu, [], is_folded=True) is REFUSE
