"""A trace depends on the order of a set exactly if it goes through one. `tests/cases/reads.py` has whole restarts."""

import dataclasses

import pytest
import torch

from magicache.capture.trace.order import ordered_sets, uses_order_of_own_set
from magicache.capture.trace.trace import observing

S = {"a", "b", "c"}
F = frozenset(S)


@dataclasses.dataclass
class Holder:
    names: object


def same(value):
    return value


def changed_in_place():
    names = set()
    names |= S
    names.update(F)
    names.discard("b")
    return len(names)


UNORDERED = """'a' in S; len(F); 1 if S else 0; len(sorted(S)); len(max(S)); any(S); len(S - {'a'}); len(S & F); S <= F
len(same(S)); S.isdisjoint(['a']); {'k': S}.get('k') is None; changed_in_place(); len(Holder(S).names); len({*S})
len(sorted(S | F)); len({'a': 1}.keys() - S); len(list([S])); len(list({same('x'), same('y')}))"""
ORDERED = """len(list(S)[0]); len([*F][0]); len(str(S)); len(repr(F)); len(f'{S}'); len('%s' % S); len(''.join(S))
len(next(iter(S))); len(dict.fromkeys(S)); len(str([S])); len(sorted(S, key=len)[0]); len(S.copy().pop())
len(max([*S][0] for _ in range(2))); len(list(S - {'z'})[0]); len(str({same('x'), same('y')}))"""


def cases(text, is_ordered):
    return [(expression.strip(), is_ordered) for expression in text.replace("\n", ";").split(";")]


@pytest.mark.parametrize(("expression", "is_ordered"), [*cases(UNORDERED, False), *cases(ORDERED, True)])
def test_the_order_counts_only_where_it_is_used(expression, is_ordered):
    function = eval(f"lambda x: x + ({expression})")
    torch.compiler.reset()
    with observing(function.__code__, None, lambda *_, **__: None, lambda: None) as trace:
        torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1))
    assert trace.started
    assert bool(ordered_sets(trace.reads) or uses_order_of_own_set(trace.reads, trace.code)) is is_ordered
