"""Generate the check of later calls, as straight-line code. `premises/binding.py` binds it to live objects.

The call's own arguments come first: torch tries a frame's variants one by one, and they mostly differ in those.

Equal blocks of a model share one function, so the code that a hit has to load hardly grows with their number:

    def block0(L, v12, c5): ...          # all that lies under a layer; it returns the layer's tensors
    v90 = block0(L, v12, c5)             # each layer has its own constants
    v91 = block0(L, v13, c6)
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CodeType

from magicache.premises import rechecks
from magicache.premises.rechecks import Recheck
from magicache.store.records import ROOT, Premise, Table, escaped

Guard = tuple[Premise, Recheck]
Test = tuple[str, str]  # an expression over `{v}` and `{c}`, and the name of the constant that only this test uses
Steps = dict[int, list[str]]  # the lines that fetch and test each source, parents first
_SINGLETONS = ("None", "True", "False")
_MAX_TENSORS_CHECKED_FIRST = 4
_MIN_ITEMS_TO_WATCH_VERSION = 16  # of a dict
_STEPS_IN_A_PART = 2000  # Python takes kilobytes a line to compile a function, so a big model's is made in parts
_MIN_STEPS_IN_A_BLOCK = 24  # a call costs about as much as two steps
_AFTER_ARGUMENTS, _LAST = -2, -3  # keys of the two steps that fetch no source
_VARIABLE = re.compile(r"\bv(\d+)\b")
_IMMUTABLE = re.compile(r"-?\d[\d.e+-]*|text #\w+|None|True|False")  # as a fingerprint spells it
_ARGUMENT, _ITEM = re.compile(r"L\['(?!self')\w+'\]"), re.compile(r"\{0\}\[(\d+|'[^']*'|texts\['\w+'\])\]")
_HIDDEN_ITEM = re.compile(r"^\{0\}\[key_of\(\{0\}, ('\w+')\)\]$")


def generate(table: Table, guards: list[Guard], pairs: list[tuple[int, int]], has_state: bool) -> list[CodeType]:
    """Compile the check of these premises of the table. `pairs` are sources that must stay one object."""
    table = _with_keys_at_hand(table)
    tests, kept = _tests(table, guards)
    tensors = sorted(premise.source for premise, recheck in guards if recheck is rechecks.TENSOR_GUARDS)
    named = {*tensors, *(source for pair in pairs for source in pair)}
    steps, arguments = _fetch_and_test(table, tests, named), _arguments(table)
    watched = _skip_unchanged_dicts(table, guards, steps, named)
    steps, blocks = _Blocks(table, tests, named, steps).shared(staying=arguments | watched)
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
    texts = (constants, *blocks, *_functions(steps, guarded))
    return [compile(text, "<magicache premises>", "exec") for text in texts]


def _with_keys_at_hand(table: Table) -> Table:
    """Return a table that looks up each hidden key by its hash, as the first check has found them all."""
    sources = [(_HIDDEN_ITEM.sub(r"{0}[texts[\1]]", template), parent) for template, parent in table.sources]
    return table.replace(sources=sources)


def _tests(table: Table, guards: list[Guard]) -> tuple[dict[int, list[Test]], dict[str, tuple[int, str]]]:
    """Return the tests of each source, and for each of their constants the source and the recheck that make it."""
    tests: dict[int, list[Test]] = defaultdict(list)
    kept: dict[str, tuple[int, str]] = {}
    firsts, paths = dict(zip(table.objects, table.firsts, strict=True)), Counter(table.firsts)
    for index, ((source, _, argument, observed), recheck) in enumerate(guards):
        if recheck is rechecks.EQUALITY and observed in _SINGLETONS:
            tests[source].append((f"{{v}} is {observed}", ""))
        elif recheck is rechecks.LENGTH and observed == 0:
            tests[source].append(("not {v}", ""))
        elif recheck is rechecks.IDENTITY and paths[firsts.get(source, ROOT)] > 1:
            name = f"object{firsts[source]}"
            tests[source].append((recheck.test.format(v="{v}", c=name), ""))
            kept[name] = (source, recheck.name)
        elif recheck is not rechecks.TENSOR_GUARDS:
            a, w = (escaped(repr(part)) for part in (argument, observed))
            name = f"c{index}" if "{c}" in recheck.test else ""
            tests[source].append((recheck.test.format(v="{v}", c="{c}", a=a, w=w), name))
            if name:
                kept[name] = (source, recheck.name)
    return tests, kept


def _variables(sources: list[int]) -> str:
    return "".join(f"v{source}, " for source in sources)


def _functions(steps: Steps, tensors: set[int]) -> Iterator[str]:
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


def _skip_unchanged_dicts(table: Table, guards: list[Guard], steps: Steps, named: set[int]) -> set[int]:
    """Change `steps` so that the many constants in a dict are compared again only after a write to it.

    Return the sources of those dicts.
    """
    uses = Counter([*named, *(parent for _, parent in table.sources), *(premise.source for premise, _ in guards)])
    items = defaultdict(list)
    for (source, _, _, observed), recheck in guards:
        template, parent = table.sources[source]
        is_constant_item = recheck is rechecks.EQUALITY and _ITEM.fullmatch(template) and _IMMUTABLE.fullmatch(observed)
        if is_constant_item and uses[source] == 1:
            items[parent].append(source)
    watched = {parent for parent, sources in items.items() if len(sources) >= _MIN_ITEMS_TO_WATCH_VERSION}
    for parent in watched:
        lines = [*(line for source in items[parent] for line in steps.pop(source)), f"versions[{parent}] = version"]
        steps[parent] += [f"if (version := version_of(v{parent})) != versions.get({parent}):"]
        steps[parent] += [f"    {line}" for line in lines]
    return watched


def _fetch_and_test(table: Table, tests: dict[int, list[Test]], named: set[int]) -> Steps:
    """Return the lines that fetch and test each source, parents first."""
    needed = {*tests, *named}
    for index in reversed(range(len(table.sources))):
        if index in needed:
            needed.add(table.sources[index][1])
    parents = {table.sources[index][1] for index in needed - {ROOT}}
    steps: Steps = {}
    for index in sorted(needed - {ROOT}):
        lines = steps[index] = []
        template, parent = table.sources[index]
        value, own = template.format(f"v{parent}"), tests.get(index, [])
        if index in named or index in parents or "".join(test for test, _ in own).count("{v}") != 1:
            lines.append(f"v{index} = {value}")
            value = f"v{index}"
        lines += [f"if not ({test.format(v=f'({value})', c=name)}): return False" for test, name in own]
    return steps


class _Blocks:
    """Finds the sources under which the same is fetched and tested, and moves their steps into one function."""

    def __init__(self, table: Table, tests: dict[int, list[Test]], named: set[int], steps: Steps) -> None:
        self._table, self._tests, self._named, self._steps = table, tests, named, steps
        self._children: dict[int, list[int]] = defaultdict(list)
        for source in steps:
            self._children[table.sources[source][1]].append(source)

    def shared(self, staying: set[int]) -> tuple[Steps, list[str]]:
        """Return the steps that are left, and the text of each function. No block holds a source that is `staying`."""
        shapes = self._shapes_of_blocks(staying)
        steps: Steps = {}
        functions: dict[int, str] = {}
        moved: set[int] = set()
        for source, lines in self._steps.items():
            if source in moved:
                continue
            steps[source] = lines
            if source in shapes:
                inner, name = self._under(source), f"block{shapes[source]}"
                moved.update(inner)
                constants = [constant for each in inner for _, constant in self._tests.get(each, ()) if constant]
                call = f"{name}({', '.join(['L', f'v{source}', *constants])})"
                returned = [each for each in inner if each in self._named]
                if shapes[source] not in functions:
                    functions[shapes[source]] = self._function(call, inner, returned)
                result = len(self._table.sources) + source  # a variable that no source has
                steps[result] = [f"v{result} = {call}", f"if v{result} is False: return False"]
                steps |= {each: [f"v{each} = v{result}[{place}]"] for place, each in enumerate(returned)}
        return steps, list(functions.values())

    def _shapes_of_blocks(self, staying: set[int]) -> dict[int, int]:
        """Return a number for each source that is worth a function. It is equal where the steps under them are."""
        numbers: dict[object, int] = {}
        shapes: dict[int, int] = {}
        sizes: dict[int, int] = {}
        for source in reversed(self._steps):
            children = self._children[source]
            likeness = source if source in staying else tuple((self._step(each), shapes[each]) for each in children)
            shapes[source] = numbers.setdefault(likeness, len(numbers))
            sizes[source] = sum(sizes[each] + 1 for each in children)
        counts = Counter(shapes.values())
        large = (source for source, size in sizes.items() if _MIN_STEPS_IN_A_BLOCK <= size <= _STEPS_IN_A_PART)
        return {source: shapes[source] for source in large if counts[shapes[source]] > 1}

    def _step(self, source: int) -> tuple[object, ...]:
        """Return all that decides the lines of a source, but for the names of its variables and constants."""
        template, _ = self._table.sources[source]
        return template, source in self._named, *(test for test, _ in self._tests.get(source, ()))

    def _under(self, source: int) -> list[int]:
        """Return the sources under this one, parents first, in an order that is the same for equal blocks."""
        found = list(self._children[source])
        for each in found:
            found += self._children[each]
        return found

    def _function(self, head: str, inner: list[int], returned: list[int]) -> str:
        lines = [*(line for source in inner for line in self._steps[source]), f"return ({_variables(returned)})"]
        return f"def {head}:\n" + "".join(f"    {line}\n" for line in lines)
