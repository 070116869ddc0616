"""Generate the check of later calls, as straight-line code. `premises/binding.py` binds it to live objects.

The call's own arguments come first: torch tries a frame's variants one by one, and they mostly differ in those.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CodeType

from magicache.premises import rechecks
from magicache.premises.rechecks import Recheck
from magicache.store.records import ROOT, Premise, Table, escaped

Guard = tuple[Premise, Recheck]
_SINGLETONS = ("None", "True", "False")
_MAX_TENSORS_CHECKED_FIRST = 4
_MIN_ITEMS_TO_WATCH_VERSION = 16  # of a dict
_STEPS_IN_A_PART = 2000  # Python takes kilobytes a line to compile a function, so a big model's is made in parts
_AFTER_ARGUMENTS, _LAST = -2, -3  # keys of the two steps that fetch no source
_VARIABLE = re.compile(r"\bv(\d+)\b")
_IMMUTABLE = re.compile(r"-?\d[\d.e+-]*|text #\w+|None|True|False")  # as a fingerprint spells it
_ARGUMENT, _ITEM = re.compile(r"L\['(?!self')\w+'\]"), re.compile(r"\{0\}\[(\d+|'[^']*')\]")


def generate(table: Table, guards: list[Guard], pairs: list[tuple[int, int]], has_state: bool) -> list[CodeType]:
    """Compile the check of these premises of the table. `pairs` are sources that must stay one object."""
    tests: dict[int, list[str]] = defaultdict(list)
    firsts = dict(zip(table.objects, table.firsts, strict=True))
    kept: dict[str, tuple[int, str]] = {}  # a constant of the code -> the source and the recheck that it is made for
    tensors: list[int] = []
    for index, ((source, _, argument, observed), recheck) in enumerate(guards):
        if recheck is rechecks.TENSOR_GUARDS:
            tensors.append(source)
        elif recheck is rechecks.EQUALITY and observed in _SINGLETONS:
            tests[source].append(f"{{v}} is {observed}")
        elif recheck is rechecks.LENGTH and observed == 0:
            tests[source].append("not {v}")
        else:
            a, w = (escaped(repr(part)) for part in (argument, observed))
            constant = f"object{firsts[source]}" if recheck is rechecks.IDENTITY and source in firsts else f"c{index}"
            tests[source].append(recheck.test.format(v="{v}", c=constant, a=a, w=w))
            if "{c}" in recheck.test:
                kept[constant] = (source, recheck.name)
    tensors.sort()
    named = {*tensors, *(source for pair in pairs for source in pair)}
    steps, arguments = _fetch_and_test(table, tests, named), _arguments(table)
    _skip_unchanged_dicts(table, guards, steps, named)
    first = [source for source in tensors if source in arguments][:_MAX_TENSORS_CHECKED_FIRST]
    early = [f"if not first({_variables(first)}): return False"] if first else []
    steps = {
        **{source: lines for source, lines in steps.items() if source in arguments},
        _AFTER_ARGUMENTS: [*early, "if not state(): return False"] if has_state else early,
        **steps,
        _LAST: [f"if v{a} is not v{b}: return False" for a, b in pairs],
    }
    guarded = set(tensors)
    checked = {"first": first, "tensors": [source for source in steps if source in guarded]}
    constants = f"KEPT, TENSORS, versions = {kept}, {checked}, {{}}"
    return [compile(text, "<magicache premises>", "exec") for text in (constants, *_functions(steps, guarded))]


def _variables(sources: list[int]) -> str:
    return "".join(f"v{source}, " for source in sources)


def _functions(steps: dict[int, list[str]], tensors: set[int]) -> Iterator[str]:
    """Yield the text of `recheck`, and of the parts that it calls first.

    The parts pass on values in `V`, and tensors in `T`.
    """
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
        head, own = "recheck(L)", _variables([source for source in sources if source in tensors])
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
    """Return the sources that are an argument other than `self`, or an item of one."""
    found: set[int] = set()
    for index, (template, parent) in enumerate(table.sources):
        if _ARGUMENT.fullmatch(template) if parent == ROOT else parent in found and _ITEM.fullmatch(template):
            found.add(index)
    return found


def _skip_unchanged_dicts(table: Table, guards: list[Guard], steps: dict[int, list[str]], named: set[int]) -> None:
    """Change `steps` so that the many constants in a dict are compared again only after a write to it."""
    uses = Counter([*named, *(parent for _, parent in table.sources), *(premise.source for premise, _ in guards)])
    items = defaultdict(list)
    for (source, _, _, observed), recheck in guards:
        template, parent = table.sources[source]
        is_constant_item = recheck is rechecks.EQUALITY and _ITEM.fullmatch(template) and _IMMUTABLE.fullmatch(observed)
        if is_constant_item and uses[source] == 1:
            items[parent].append(source)
    for parent, sources in items.items():
        if len(sources) >= _MIN_ITEMS_TO_WATCH_VERSION:
            lines = [*(line for source in sources for line in steps.pop(source)), f"versions[{parent}] = version"]
            steps[parent] += [f"if (version := version_of(v{parent})) != versions.get({parent}):"]
            steps[parent] += [f"    {line}" for line in lines]


def _fetch_and_test(table: Table, tests: dict[int, list[str]], named: set[int]) -> dict[int, list[str]]:
    """Return the lines that fetch and test each source, parents first."""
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
