"""The generated check of later calls, on tables that are built by hand: it notices each change, and nothing else."""

import marshal
import sys
from types import SimpleNamespace

import pytest
import torch

from magicache.capture.trace import recheck
from magicache.capture.trace.builder import TableBuilder
from magicache.capture.trace.secrets import Secrets
from magicache.capture.trace.trace import Trace
from magicache.premises import binding, kinds, rechecks
from magicache.premises.check import check

MANY = 20


def arguments():
    shared = torch.ones(3)
    options = {f"k{index}": index for index in range(MANY)}
    owner = SimpleNamespace(gain=2, flag=None, items=[], text="{0}", weight=torch.ones(3), tied=shared, options=options)
    return {"self": owner, "x": shared, "rest": [torch.ones(3) for _ in range(6)]}


def bound(local_values):
    frame = SimpleNamespace(f_locals=local_values, f_globals={}, f_builtins={})
    table = TableBuilder(frame, Secrets(Trace()), {}, {})
    owner, x, rest = (table.source(f"L[{name!r}]") for name in local_values)
    for name in ("gain", "flag", "text"):
        table.require_value(table.source(f"{{0}}.{name}", owner), recheck=rechecks.EQUALITY)
    table.require(table.source("{0}.items", owner), kinds.LENGTH)
    table.require(owner, kinds.HASATTR, "{extra}")
    for index in range(MANY):
        item = table.source(f"{{0}}['k{index}']", table.source("{0}.options", owner))
        table.require_value(item, recheck=rechecks.EQUALITY)
    for source in (x, table.source("{0}.weight", owner), *(table.source(f"{{0}}[{i}]", rest) for i in range(6))):
        table.require(source, kinds.TENSOR, [[3], [1]])
    table.require_same(x, table.source("{0}.tied", owner))
    return binding.bind(check(table.finish({}), frame, {}), frame, [])


CHANGES = [
    "self.gain = 3",
    "self.gain = 2.0",
    "del self.gain",
    "self.flag = False",
    "self.text = '{1}'",
    "self.items.append(1)",
    "setattr(self, '{extra}', 1)",
    "self.options['k7'] = 8",
    "self.options['k1'] = True",
    "del self.options['k19']",
    "self.options = self.options | {'k0': 1}",
    "self.weight = torch.ones(4)",
    "self.weight = rest[5]",
    "self.tied = torch.ones(3)",
    "x.requires_grad_()",
    "rest[0] = torch.ones(6)[::2]",
    "rest[5] = torch.ones(3).double()",
    "rest[5] = None",
    "rest.pop()",
]


@pytest.fixture(params=[2000, 1, 3], ids=lambda steps: f"parts of {steps}", autouse=True)
def in_parts(request, monkeypatch):
    monkeypatch.setattr(recheck, "_STEPS_IN_A_PART", request.param)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_every_time(change):
    values = arguments()
    check = bound(values)
    assert check(values) and check(values)
    exec(change, {"torch": torch, **values})
    assert not check(values) and not check(values)
    assert check(arguments())


def test_other_values_of_tensors_and_what_was_not_read_do_not_matter():
    check, values = bound(arguments()), arguments()
    values["self"].options["unread"] = values["self"].unread = values["x"].add_(1)
    assert check(values)


def test_the_state_of_the_thread_is_checked():
    check = bound(values := arguments())
    for context in (torch.no_grad(), torch.autocast("cpu"), torch.device("meta")):
        with context:
            assert not check(values)
    assert check(values)


def bound_to_quotas(quotas):
    """The keys of this dict are no text of the program's, so the table has only their hashes."""
    frame, trace = SimpleNamespace(f_locals={"quotas": quotas}, f_globals={}, f_builtins={}), Trace()
    trace.reads.copy(quotas)
    table = TableBuilder(frame, Secrets(trace), {}, {})
    for tenant in quotas:
        item = table.source(f"{{0}}[{tenant!r}]", table.source("L['quotas']"))
        table.require_value(item, recheck=rechecks.EQUALITY)
    checks = table.finish({})
    assert b"tenant" not in checks.table.to_json() + marshal.dumps(checks.recheck)
    return binding.bind(check(checks, frame, {}), frame, [])


def quotas_of(tenants):
    return {f"tenant {number}": number for number in range(tenants)}


@pytest.mark.parametrize("tenants", [2, MANY])
@pytest.mark.parametrize("change", ["quotas['tenant 1'] = 0", "quotas['other'] = quotas.pop('tenant 1')"])
def test_a_change_under_a_hidden_key_is_noticed(change, tenants):
    check = bound_to_quotas(quotas := quotas_of(tenants))
    assert check({"quotas": quotas})
    exec(change, {"quotas": quotas})
    assert not check({"quotas": quotas})
    assert check({"quotas": quotas_of(tenants)})


def test_an_unchanged_dict_with_hidden_keys_takes_no_more_steps_for_more_items():
    def lines_run(tenants):
        check, events = bound_to_quotas(quotas := quotas_of(tenants)), []
        assert check({"quotas": quotas})
        before = sys.gettrace()
        sys.settrace(note := lambda frame, event, _: events.append(event) or note)
        try:
            assert check({"quotas": quotas})
        finally:
            sys.settrace(before)
        return len(events)

    assert lines_run(5 * MANY) == lines_run(MANY)
