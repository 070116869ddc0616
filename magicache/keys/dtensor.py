"""Fingerprints of DTensor's switches and tables. See Note [The state of DTensor]."""

from __future__ import annotations

import functools
from typing import Any

from magicache.cpython.names import home, load_module
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.values import digest
from magicache.state import dtensor

_OF_INDUCTOR = "prims."  # importing Inductor adds rules for these ops, and a hit may not have imported it
_tables: dict[str, tuple[dict[Any, Any], str]] = {}  # by name: a copy of each table, and its fingerprint


def fingerprints(modules: list[str]) -> dict[str, str]:
    """Fingerprint the state of DTensor in these modules, by name.

    A value of None is left out, as a thread-local is None after its first use and missing before.
    """
    for module in modules:
        load_module(module)
    found: dict[str, str] = {}
    for name, value in dtensor.state(modules):
        if isinstance(value, dict):
            found |= _of_table(name, value)
        elif value is not None:
            found[name] = fingerprint(value, Depth.VALUE)
    return found


def _of_table(name: str, table: dict[Any, Any]) -> dict[str, str]:
    """Fingerprint a table. Handlers are listed op by op, so that a miss can name the op; the many rules are hashed."""
    if "handler" in name:
        return {f"DTensor's handler for {op}": _of_rule(rule) for op, rule in table.items()}
    if name not in _tables or _tables[name][0] != table:
        entries = sorted(f"{op} {_of_rule(rule)}" for op, rule in table.items() if not str(op).startswith(_OF_INDUCTOR))
        _tables[name] = (dict(table), f"#{digest(entries)}")
    return {name: _tables[name][1]}


def _of_rule(rule: Any) -> str:
    """Name a rule. That is enough, as the key has torch's build and the code of each rule that is the program's."""
    rule = dtensor.function_of(rule)
    if isinstance(rule, functools.partial):
        return f"{_of_rule(rule.func)}({', '.join(map(_of_rule, (*rule.args, *rule.keywords.values())))})"
    if hasattr(rule, "__code__"):
        return f"{home(rule)}.{rule.__code__.co_qualname}"
    return fingerprint(rule, Depth.VALUE)
