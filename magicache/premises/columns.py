"""Arrange a table of premises in columns, so that a check goes through all equal blocks of a model at once.

Note [Columns]
Equal blocks have equal premises. A column has the sources that are reached alike and must be alike:

    layers[0]          layers[1]          layers[2]          # one column
    type(layers[0])    type(layers[1])    type(layers[2])    # the next: each is a Block
    layers[0].eps      layers[1].eps      layers[2].eps      # the next: each is 1e-05

A check takes a whole column when it comes to the first source in it, and so fetches the others early. That never takes
a source past its parent, past an earlier attribute of that parent, or past anything that may change the process, such
as an import. If a column does not hold, its sources are checked one by one, each in its place in the table. So the
differences, and their order, are those of a check that goes through the table row by row.
"""

from __future__ import annotations

import functools
import re
from types import CodeType
from typing import Any

from magicache.premises import kinds
from magicache.store.records import ROOT, Table

Requirement = tuple[str, Any, Any]  # a premise without its source
# The sources, their parents and their templates; what each must meet; and the column that has to hold before this one.
# A column is known by its first source.
Column = tuple[list[int], list[int], list[str], list[Requirement], int]

_KEY = r"\[(-?\d+|'[^']*')\]"
_ITEM = re.compile(rf"(\{{0\}}|L|G|B){_KEY}")
_LOOKUP = re.compile(rf"type\(\{{0\}}\)|(\{{0\}}|L|G|B)(\.\w+|{_KEY})*")
_KINDS_WITHOUT_EFFECT = frozenset(
    {
        *(kinds.VALUE, kinds.NOT_NONE, kinds.SOURCE_RESOLVES),
        *(kinds.LENGTH, kinds.KEYS, kinds.CONTAINS, kinds.HASATTR, kinds.HOOKS, kinds.ATTRIBUTES, kinds.NAMESPACE),
        *(kinds.TENSOR, kinds.MARKS, kinds.HINTS, kinds.SUBCLASS, kinds.SPEC, kinds.LAYOUT),
        *(kinds.DEFINITIONS, kinds.CONSTANT, kinds.CLOSURE, kinds.METHOD, kinds.PROTOCOL),
        *(kinds.REGISTERED, kinds.COMPILER_MARKS),
    }
)


def columns_of(table: Table) -> list[Column]:
    """Return the columns of a table, in the order of their first sources. See Note [Columns]."""
    requirements: list[list[Requirement]] = [[] for _ in table.sources]
    for source, kind, argument, observed in table.premises:
        requirements[source].append((kind, argument, observed))
    columns: list[Column] = []
    joinable: dict[tuple[int, str], Column] = {}
    waits_for = {ROOT: ROOT}  # a source -> the column that its next child has to follow
    for source, ((template, parent), required) in enumerate(zip(table.sources, requirements, strict=True)):
        likeness = (waits_for[parent], repr(required))
        may_move = _is_lookup(template) and all(kind in _KINDS_WITHOUT_EFFECT for kind, _, _ in required)
        column = joinable.get(likeness) if may_move else None
        if column is None:
            column = ([], [], [], required, waits_for[parent])
            columns.append(column)
        if may_move:
            joinable[likeness] = column
        else:
            joinable.clear()
        sources, parents, templates, _, _ = column
        sources.append(source)
        parents.append(parent)
        templates.append(template)
        waits_for[source] = sources[0]
        if parent != ROOT and not _is_item(template):
            waits_for[parent] = sources[0]
    return columns


def accessors_of(table: Table) -> CodeType:
    """Compile a dict that has, for each template, a function of the parent's value. Most of these run no Python."""
    templates = dict.fromkeys(template for template, _ in table.sources)
    lines = [f"{template!r}: {_accessor(template)}," for template in templates]
    return compile("\n".join(["{", *lines, "}"]), "<magicache sources>", "eval")


def _accessor(template: str) -> str:
    if template == "type({0})":
        return "type"
    if found := re.fullmatch(r"\{0\}\.(\w+)", template):
        return f"lookups.attrgetter({found[1]!r})"
    if found := re.fullmatch(r"\{0\}\[(-?\d+|'\w*')\]", template):
        return f"lookups.itemgetter({found[1]})"
    return f"lambda v: {template.format('v')}"


@functools.lru_cache(maxsize=1024)
def _is_lookup(template: str) -> bool:
    return bool(_LOOKUP.fullmatch(template))


@functools.lru_cache(maxsize=1024)
def _is_item(template: str) -> bool:
    return bool(_ITEM.fullmatch(template))
