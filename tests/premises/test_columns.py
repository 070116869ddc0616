"""A check goes through equal blocks in columns, and finds what a check of one premise after the other finds."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from magicache.capture.trace.builder import TableBuilder
from magicache.capture.trace.secrets import Secrets
from magicache.capture.trace.trace import Trace
from magicache.premises import kinds
from magicache.premises.check import Checks, check, differences
from magicache.store.records import ROOT

LAYERS = 4


class Block:
    def __init__(self):
        self.eps, self.hooks, self.weights = 0.5, {}, {"w": torch.ones(3)}


class Impostor:
    """Its getters record that they ran."""

    def __init__(self):
        self.ran = []

    def __getattr__(self, name):
        self.ran.append(name)
        return getattr(Block(), name)


def frame_of(blocks, **more):
    return SimpleNamespace(f_locals={"blocks": blocks, **more}, f_globals={}, f_builtins={})


def new_blocks(layers=LAYERS):
    return [Block() for _ in range(layers)]


def builder_for(frame, before_block=lambda table, index: None):
    table = TableBuilder(frame, Secrets(Trace()), {}, {})
    for index in range(len(frame.f_locals["blocks"])):
        before_block(table, index)
        block = table.source(f"{{0}}[{index}]", table.source("L['blocks']"))
        table.type_of(block)
        table.require_value(table.source("{0}.eps", block))
        table.require(table.source("{0}.hooks", block), kinds.LENGTH)
        table.require(table.source("{0}['w']", table.source("{0}.weights", block)), kinds.TENSOR, [[3], [1]])
    return table


def stored(table):
    objects = [source for source, value in enumerate(table.values) if isinstance(value, dict | torch.Tensor)]
    return Checks.from_bytes(Checks.of(table._close({}, objects), []).to_bytes())


def row_by_row(table, frame):
    """The places of the premises that fail, leaving out what lies under a value that differs in more than sizes."""
    found, failed = [], set()
    for place, (source, kind, argument, observed) in enumerate(table.premises):
        path = itertools.takewhile(ROOT.__ne__, _ancestors(table, source))
        if failed.isdisjoint(path):
            now = kinds.BY_NAME[kind].observe(eval(table.expression(source), {"L": frame.f_locals}), argument)
            if now != observed:
                found.append(place)
                failed.add(source)
    return found


def _ancestors(table, source):
    while True:
        yield source
        source = table.sources[source][1]


CHANGES = [
    "blocks[{}].eps = 0.25",
    "blocks[{}].hooks[1] = print",
    "blocks[{}].weights['w'] = torch.ones(4)",
    "blocks[{}].weights['w'] = torch.ones(3).double()",
]


def test_equal_blocks_add_no_column():
    few, many = (stored(builder_for(frame_of(new_blocks(layers)))) for layers in (3, 30))
    assert len(many.columns) == len(few.columns) < len(few.table.sources)


def test_the_columns_give_the_table_back():
    blocks = new_blocks()
    blocks[2].eps, blocks[3].hooks = 2.0, blocks[1].hooks
    table = builder_for(frame_of(blocks))
    whole = table._close({}, [*range(len(table.values))])
    assert Checks.from_bytes(Checks.of(whole, []).to_bytes()).table == whole


def test_any_two_changes_are_found_in_the_order_of_the_table():
    checks = stored(builder_for(frame_of(new_blocks())))
    assert check(checks, frame_of(new_blocks()), {}).difference is None
    changes = [change.format(index) for change in CHANGES for index in range(LAYERS)]
    for both in itertools.combinations_with_replacement(changes, 2):
        frame = frame_of(new_blocks())
        exec("\n".join(both), {"torch": torch, **frame.f_locals})
        expected = row_by_row(checks.table, frame)
        assert expected and [each.held for each in differences(checks, frame, {})] == expected, both


@pytest.mark.parametrize("index", range(LAYERS))
def test_no_getter_runs_on_an_object_of_another_class(index):
    checks, blocks = stored(builder_for(frame_of(new_blocks()))), new_blocks()
    blocks[index] = Impostor()
    table, premise, *_ = check(checks, frame_of(blocks), {}).difference
    assert table.expression(premise.source) == f"type(L['blocks'][{index}])"
    assert blocks[index].ran == []


@pytest.mark.parametrize("error", [AttributeError, StopIteration])
def test_a_getter_that_raises_for_one_block_is_a_difference(monkeypatch, error):
    checks, blocks = stored(builder_for(frame_of(new_blocks()))), new_blocks()

    def eps(block):
        if block is blocks[2]:
            raise error
        return 0.5

    monkeypatch.setattr(Block, "eps", property(eps), raising=False)
    table, premise, now, _ = check(checks, frame_of(blocks), {}).difference
    assert table.expression(premise.source) == "L['blocks'][2].eps" and type(now.error) is error


def test_no_source_is_fetched_ahead_of_a_call_that_precedes_it():
    def before_block(table, index):
        if index == 2:
            table.source("L['prepare']()")

    checks = stored(builder_for(frame_of(new_blocks(), prepare=lambda: None), before_block))
    blocks = new_blocks()
    result = check(checks, frame_of(blocks, prepare=lambda: setattr(blocks[3], "eps", None)), {})
    assert result.difference.table.expression(result.difference.premise.source) == "L['blocks'][3].eps"


@pytest.mark.parametrize("was_shared", [False, True])
def test_which_blocks_share_an_object_has_to_be_the_same(was_shared):
    def blocks(are_sharing):
        made = new_blocks()
        made[3].weights["w"] = made[1].weights["w"] if are_sharing else torch.ones(3)
        return frame_of(made)

    checks = stored(builder_for(blocks(was_shared)))
    assert check(checks, blocks(was_shared), {}).difference is None
    table, premise, *_ = check(checks, blocks(not was_shared), {}).difference
    assert (premise.kind, table.expression(premise.source)) == (kinds.SAME, "L['blocks'][3].weights['w']")
