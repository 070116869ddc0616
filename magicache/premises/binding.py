"""The check that later calls make, once a set of premises has held in this process.

It compares with the live objects of that first call, not with fingerprints, and is straight-line code that is
generated when the variant is stored. The call's own arguments come first: torch tries a frame's variants one by one,
and they mostly differ in those.
"""

import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

from magicache.premises.kinds import KINDS
from magicache.premises.scope import scope_of
from magicache.store.records import ROOT, Table
from magicache.torch_compat.frame_hook import Recheck
from magicache.torch_compat.private import TensorGuards, dict_version
from magicache.torch_compat.thread_state import BoundState

_SINGLETONS = ("None", "True", "False")
_MOST_FIRST_TENSORS, _MANY_ITEMS = 4, 16
_STEPS_IN_A_PART = 2000  # Python takes kilobytes a line to compile a function, so a big model's is made in parts
_BETWEEN, _LAST = -2, -3  # steps that fetch no source
_VARIABLE = re.compile(r"\bv(\d+)\b")
_IMMUTABLE = re.compile(r"-?\d[\d.e+-]*|'.*'|None|True|False")  # as a fingerprint spells it
_ARGUMENT, _ITEM = re.compile(r"L\['(?!self')\w+'\]"), re.compile(r"\{0\}\[(\d+|'[^']*')\]")


def generate(table: Table, pairs: list[tuple[int, int]]) -> list[CodeType]:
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
    named = {*tensors, *(source for pair in pairs for source in pair)}
    steps, arguments = _fetch_and_test(table, tests, named), _arguments(table)
    _skip_unchanged_dicts(table, steps, named)
    first = [source for source in tensors if source in arguments][:_MOST_FIRST_TENSORS]
    early = [f"if not first({_spelt(first)}): return False"] if first else []
    steps = {
        **{source: lines for source, lines in steps.items() if source in arguments},
        _BETWEEN: [*early, "if not state(): return False"],
        **steps,
        _LAST: [f"if v{a} is not v{b}: return False" for a, b in pairs],
    }
    are_tensors = set(tensors)
    constants = f"FIRST, TENSORS = {first}, {[source for source in steps if source in are_tensors]}\nversions = {{}}"
    return [compile(text, "<magicache premises>", "exec") for text in (constants, *_functions(steps, are_tensors))]


def _spelt(sources: list[int]) -> str:
    return "".join(f"v{source}, " for source in sources)


def _functions(steps: dict[int, list[str]], tensors: set[int]) -> Iterator[str]:
    """The text of `recheck`, and of the parts that it calls first. They pass on values in `V`, and tensors in `T`."""
    order = list(steps)
    parts = [order[start : start + _STEPS_IN_A_PART] for start in range(0, len(order), _STEPS_IN_A_PART)]
    held = {source for source, lines in steps.items() if lines and lines[0].startswith(f"v{source} = ")}
    wanted: set[int] = set()
    for number, sources in reversed(list(enumerate(parts))):
        held.difference_update(sources)
        lines = [line for source in sources for line in steps[source]]
        taken = sorted(held.intersection(map(int, _VARIABLE.findall("\n".join(lines)))))
        lines[:0] = [f"v{source} = V[{source}]" for source in taken]
        lines += [f"V[{source}] = v{source}" for source in sources if source in wanted]
        wanted.update(taken)
        head, own = "recheck(L)", _spelt([source for source in sources if source in tensors])
        if sources is not parts[-1]:
            head, lines = f"part{number}(L, V, T)", [*lines, f"T += ({own})", "return True"]
        else:
            if number:
                calls = [f"if not part{earlier}(L, V, T): return False" for earlier in range(number)]
                lines, own = ["V, T = {}, []", *calls, *lines], f"*T, {own}"
            lines.append(f"return tensors({own})" if tensors else "return True")
        body = "".join(f"        {line}\n" for line in lines)
        yield f"def {head}:\n    try:\n{body}    except Exception:\n        return False\n"


def _arguments(table: Table) -> set[int]:
    """The sources that are an argument other than `self`, or an item of one."""
    found: set[int] = set()
    for index, (template, parent) in enumerate(table.sources):
        if _ARGUMENT.fullmatch(template) if parent == ROOT else parent in found and _ITEM.fullmatch(template):
            found.add(index)
    return found


def _skip_unchanged_dicts(table: Table, steps: dict[int, list[str]], named: set[int]) -> None:
    """The many constants in a dict are compared again only after a write to it."""
    uses = Counter([*named, *(parent for _, parent in table.sources), *(premise.source for premise in table.premises)])
    items = defaultdict(list)
    for source, kind, _, observed in table.premises:
        template, parent = table.sources[source]
        if kind == "equals" and uses[source] == 1 and _ITEM.fullmatch(template) and _IMMUTABLE.fullmatch(observed):
            items[parent].append(source)
    for parent, sources in items.items():
        if len(sources) >= _MANY_ITEMS:
            lines = [*(line for source in sources for line in steps.pop(source)), f"versions[{parent}] = version"]
            steps[parent] += [f"if (version := version_of(v{parent})) != versions.get({parent}):"]
            steps[parent] += [f"    {line}" for line in lines]


def _version_of(container: object) -> object:
    """Equal only for one dict that nothing has written to."""
    return dict_version(container) if type(container) is dict else object()


def _fetch_and_test(table: Table, tests: dict[int, list[str]], named: set[int]) -> dict[int, list[str]]:
    """The lines for each source, parents first."""
    needed = {*tests, *named}
    for index in reversed(range(len(table.sources))):
        if index in needed:
            needed.add(table.sources[index][1])
    parents = {table.sources[index][1] for index in needed - {ROOT}}
    steps: dict[int, list[str]] = {}
    for index in sorted(needed - {ROOT}):
        lines = steps[index] = []
        template, parent = table.sources[index]
        value, own = template.format(f"v{parent}"), tests.get(index, [])
        if index in named or index in parents or "".join(own).count("{v}") != 1:
            lines.append(f"v{index} = {value}")
            value = f"v{index}"
        lines += [f"if not ({test.format(v=f'({value})')}): return False" for test in own]
    return steps


def bind(table: Table, parts: list[CodeType], values: list[Any], frame: Any, graphs: list[str]) -> Recheck:
    """`graphs` are the frame's globals that hold its graph, which may hold tensors such as an optimizer's state."""
    scope, frame_globals = scope_of(frame), frame.f_globals

    def release(_: object) -> None:
        """An object that a premise is about has died, so it can never hold again."""
        scope.clear()
        for name in graphs:
            frame_globals.pop(name, None)

    scope["version_of"] = _version_of
    for part in parts:
        exec(part, scope)
    shapes = {}
    for index, (source, kind, argument, _) in enumerate(table.premises):
        if keep := KINDS[kind].keep:
            kept = scope[f"c{index}"] = keep(values[source], argument)
            if isinstance(kept, weakref.ref) and kept is not values[source]:
                scope[f"c{index}"] = weakref.ref(values[source], release)
        elif kind == "tensor":
            shapes[source] = argument
    for name, sources in (("first", scope["FIRST"]), ("tensors", scope["TENSORS"])):
        if sources:  # the check also requires that no two of them are one tensor
            sizes, strides = ([shapes[source][part] for source in sources] for part in (0, 1))
            tensors = (values[source] for source in sources)
            scope[name] = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    scope["state"] = BoundState().holds
    return scope["recheck"]
