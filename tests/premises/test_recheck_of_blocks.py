"""Equal blocks share one function in the check of later calls, and each is still compared with its own values."""

import marshal
from types import SimpleNamespace

import pytest
import torch

from magicache.capture.trace import recheck
from magicache.capture.trace.builder import TableBuilder
from magicache.capture.trace.secrets import Secrets
from magicache.capture.trace.trace import Trace
from magicache.premises import binding, kinds, rechecks
from magicache.premises.check import check

LAYERS, LISTS = 4, 30


def arguments(layers=LAYERS):
    config = SimpleNamespace()

    def block(index):
        lists = {f"list{number}": [] for number in range(LISTS)}
        inner = SimpleNamespace(weight=torch.ones(index + 2), config=config)
        return SimpleNamespace(index=index, inner=inner, **lists)

    return {"self": SimpleNamespace(config=config, blocks=[*map(block, range(layers))])}


def checks_of(local_values, has_tensors=True):
    frame = SimpleNamespace(f_locals=local_values, f_globals={}, f_builtins={})
    table = TableBuilder(frame, Secrets(Trace()), {}, {})
    owner = table.source("L['self']")
    config, blocks = table.source("{0}.config", owner), table.source("{0}.blocks", owner)
    for index in range(len(local_values["self"].blocks)):
        block = table.source(f"{{0}}[{index}]", blocks)
        inner = table.source("{0}.inner", block)
        table.require_value(table.source("{0}.index", block), recheck=rechecks.EQUALITY)
        if has_tensors:
            table.require(table.source("{0}.weight", inner), kinds.TENSOR, [[index + 2], [1]])
            table.require_same(config, table.source("{0}.config", inner))
        for number in range(LISTS):
            table.require(table.source(f"{{0}}.list{number}", block), kinds.LENGTH)
    return table.finish({}), frame


def bound(local_values, has_tensors=True):
    checks, frame = checks_of(local_values, has_tensors)
    return binding.bind(check(checks, frame, {}), frame, [])


CHANGES = [
    "block.index = (block.index + 1) % 4",
    "block.list17.append(1)",
    "del block.inner",
    "block.inner.weight = torch.ones(block.index + 3)",
    "block.inner.config = type(block)()",
]


@pytest.mark.parametrize("steps_in_a_part", [2000, LISTS + 4])
@pytest.mark.parametrize("index", [0, LAYERS * 3 - 1])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_one_block_is_noticed(monkeypatch, change, index, steps_in_a_part):
    monkeypatch.setattr(recheck, "_STEPS_IN_A_PART", steps_in_a_part)
    values = arguments(LAYERS * 3)
    holds = bound(values)
    assert holds(values) and holds(arguments(LAYERS * 3))
    exec(change, {"torch": torch, "block": values["self"].blocks[index]})
    assert not holds(values)


def test_a_change_in_a_block_without_tensors_is_noticed():
    holds = bound(values := arguments(), has_tensors=False)
    assert holds(values)
    values["self"].blocks[2].list5.append(1)
    assert not holds(values)


def test_a_block_that_is_checked_differently_keeps_its_own_check():
    values = arguments()
    values["self"].blocks[2].list5.append(1)
    holds = bound(values)
    assert holds(values) and not holds(arguments())


def test_a_block_adds_little_code(monkeypatch):
    def size():
        return len(marshal.dumps(checks_of(arguments(40))[0].recheck))

    shared = size()
    monkeypatch.setattr(recheck, "_MIN_STEPS_IN_A_BLOCK", 1000)
    assert shared < size() / 3
