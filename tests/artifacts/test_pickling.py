"""What compiled code refers to comes back from a blob as it was, or is refused."""

import math
import threading

import pytest
import torch
from torch._subclasses import FakeTensorMode

from magicache.artifacts.pickling import Pickler, dumps
from magicache.artifacts.unpickling import loads
from magicache.errors import Unportable
from magicache.fingerprint import hidden


@pytest.mark.parametrize(
    "value", [math, vars(math), torch.ops.aten.add, torch.ops.aten.add.Tensor, torch.ops.higher_order.cond]
)
def test_a_module_or_an_op_is_found_again_and_not_copied(value):
    assert loads(dumps([value]))[0] is value


def test_code_keeps_constants_that_marshal_cannot_write():
    code = compile("1.5", "file.py", "eval")
    code = code.replace(co_consts=tuple(torch.float16 if each == 1.5 else each for each in code.co_consts))
    assert eval(loads(dumps(code))) is torch.float16


def test_a_graph_computes_what_it_did():
    module = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.GELU()))
    x = torch.ones(2)
    assert torch.equal(loads(dumps(module))(x), module(x))


def test_the_globals_of_a_frame_are_replaced_by_those_of_the_loading_frame():
    before, now = {"a": 1}, {"a": 2}
    assert loads(Pickler(before).dumps([before]), now)[0] is now


def test_a_secret_is_stored_as_a_hash_also_where_source_code_quotes_it():
    value = ["hunter2", "check('hunter2', 1)"]
    blob = Pickler(None, {"hunter2"}).dumps(value)
    assert b"hunter2" not in blob
    with hidden.Texts(["hunter2"]):
        assert loads(blob) == value
    with pytest.raises(KeyError):
        loads(blob)


def test_a_live_tensor_is_the_one_that_a_premise_found_and_a_view_of_it_is_refused():
    stored, found = torch.ones(4), torch.zeros(4)
    blob = Pickler(None, live={"table": stored}).dumps(stored)
    hidden.remember_object("table", found)
    assert loads(blob) is found
    with pytest.raises(Unportable, match="a view of a tensor"):
        Pickler(None, live={"table": stored}).dumps(stored[1:])


@pytest.mark.parametrize("value", [object(), threading.Lock(), lambda: 1, FakeTensorMode().from_tensor(torch.ones(1))])
def test_what_means_nothing_in_another_process_is_refused(value):
    with pytest.raises(Unportable):
        dumps(value)
