"""The check that later calls make, once a set of premises has held in this process.

It compares with the live objects of that first call, not with fingerprints, and is one function of
straight-line code that is generated when the variant is stored.
"""

import weakref
from collections import defaultdict
from types import CodeType
from typing import Any

from magicache.premises.kinds import KINDS
from magicache.premises.scope import scope_of
from magicache.store.records import ROOT, Table
from magicache.torch_compat.frame_hook import Recheck
from magicache.torch_compat.private import TensorGuards
from magicache.torch_compat.thread_state import BoundState

_SINGLETONS = ("None", "True", "False")


def generate(table: Table, pairs: list[tuple[int, int]]) -> CodeType:
    """`pairs` are sources that must stay one object."""
    tests: dict[int, list[str]] = defaultdict(list)
    for index, (source, kind, argument, observed) in enumerate(table.premises):
        if kind == "equals" and observed in _SINGLETONS:
            tests[source].append(f"{{v}} is {observed}")
        elif kind == "length" and observed == 0:
            tests[source].append("not {v}")
        elif recheck := KINDS[kind].recheck:
            a, w = (repr(part).replace("{", "{{").replace("}", "}}") for part in (argument, observed))
            tests[source].append(recheck.format(v="{v}", c=f"c{index}", a=a, w=w))
    tensors = [source for source, kind, _, _ in table.premises if kind == "tensor"]
    last = [f"v{a} is v{b}" for a, b in pairs]
    last += [f"tensors({', '.join(f'v{source}' for source in tensors)})"] if tensors else []
    named = {*tensors, *(source for pair in pairs for source in pair)}
    lines = [*_fetch_and_test(table, tests, named), f"return {' and '.join(last) or True}"]
    body = "".join(f"        {line}\n" for line in ["if not state(): return False", *lines])
    text = f"def recheck(L):\n    try:\n{body}    except Exception:\n        return False\n"
    return compile(text, "<magicache premises>", "exec")


def _fetch_and_test(table: Table, tests: dict[int, list[str]], named: set[int]) -> list[str]:
    needed = {*tests, *named}
    for index in reversed(range(len(table.sources))):
        if index in needed:
            needed.add(table.sources[index][1])
    parents = {table.sources[index][1] for index in needed - {ROOT}}
    lines = []
    for index in sorted(needed - {ROOT}):
        template, parent = table.sources[index]
        value, own = template.format(f"v{parent}"), tests.get(index, [])
        if index in named or index in parents or "".join(own).count("{v}") != 1:
            lines.append(f"v{index} = {value}")
            value = f"v{index}"
        lines += [f"if not ({test.format(v=f'({value})')}): return False" for test in own]
    return lines


def bind(table: Table, code: CodeType, values: list[Any], frame: Any, graphs: list[str]) -> Recheck:
    """`graphs` are the frame's globals that hold its graph, which may hold tensors such as an optimizer's state."""
    scope, frame_globals = scope_of(frame), frame.f_globals

    def release(_: object) -> None:
        """An object that a premise is about has died, so it can never hold again."""
        scope.clear()
        for name in graphs:
            frame_globals.pop(name, None)

    tensors, sizes, strides = [], [], []
    for index, (source, kind, argument, _) in enumerate(table.premises):
        if keep := KINDS[kind].keep:
            kept = scope[f"c{index}"] = keep(values[source], argument)
            if isinstance(kept, weakref.ref) and kept is not values[source]:
                scope[f"c{index}"] = weakref.ref(values[source], release)
        elif kind == "tensor":
            tensors.append(values[source])
            sizes.append(argument[0])
            strides.append(argument[1])
    if tensors:
        guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        scope["tensors"] = guards.check  # it also requires that no two of them are one tensor
    scope["state"] = BoundState().holds
    exec(code, scope)
    return scope["recheck"]
