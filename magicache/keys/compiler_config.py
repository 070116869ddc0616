"""The compiler's configuration as factors of the key, the same whether or not Inductor is imported.

Defaults follow from the torch build and the environment, so only what the program changed or added is listed.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from magicache.config import STORED_BACKENDS
from magicache.errors import Unportable
from magicache.keys.contents import definition
from magicache.keys.owners import has_programs_code
from magicache.keys.values import describe, digest
from magicache.torch_compat import distributed, operators, settings, tables
from magicache.torch_compat.settings import is_relevant_setting, is_relevant_variable


def variables() -> dict[str, str]:
    """Values are kept as digests only: the environment is where secrets live."""
    return {f"${name}": f"#{digest(os.environ[name])}" for name in sorted(os.environ) if is_relevant_variable(name)}


def backend(given: object) -> object:
    """One of torch's three stands for itself by its name. Any other is known by its code."""
    return (given, settings.backend_named(given)) if isinstance(given, str) and given not in STORED_BACKENDS else given


def overrides(options: dict[str, Any], backend: object = "inductor") -> dict[str, object]:
    """What the program changed, custom passes included, and the options of this compile."""
    found = settings.changed() | dict(_sharding_rules())
    if backend not in ("aot_eager", "eager"):
        found |= dict(_added_to_inductor())
    for function, substitute in tables.substitutes().items():
        if has_programs_code(substitute):
            found[f"the substitute for {getattr(function, '__qualname__', 'a function')}"] = substitute
    found |= {
        f"options[{name!r}]": value for name, value in options.items() if is_relevant_setting(name.replace("-", "_"))
    }
    return dict(sorted(found.items()))


def fingerprints(values: dict[str, object]) -> tuple[dict[str, str], dict[str, object]]:
    """The factors, and those of the values that hold the program's code. See Note [Untraced code]."""
    factors, with_code = {}, {}
    for name, value in values.items():
        if value is None or isinstance(value, bool | int | float | str):
            factors[name] = str(value) if name == "backend" else describe(value)
            continue
        try:
            found = definition([value])
        except Unportable as error:
            raise Unportable(f"{name} cannot be fingerprinted: {error}") from None
        factors[name] = f"#{found.digest}"
        if found.parts:
            with_code[name] = value
    return factors, with_code


def _added_to_inductor() -> Iterator[tuple[str, object]]:
    """Lowerings, decompositions, patterns and the like. Those for a custom op are part of its definition."""
    for name, table in tables.inductor_tables().items():
        for target, code in list(table.items()):
            is_operator = isinstance(target, operators.OPERATORS)
            if has_programs_code(code) and not (is_operator and operators.is_custom(target)):
                yield f"{name}[{target}]", code
    for name, matcher in tables.pattern_passes():
        by_target = sorted(matcher.patterns.items(), key=lambda item: str(item[0]))
        entries = (entry for _, entries in by_target for entry in entries)
        if added := [entry for entry in entries if any(map(has_programs_code, filter(callable, vars(entry).values())))]:
            yield f"patterns added to Inductor's {name}", added


def _sharding_rules() -> Iterator[tuple[str, object]]:
    if distributed.has_ranks():
        for op, rule in tables.sharding_rules():
            parts = (getattr(rule, "func", rule), *getattr(rule, "args", ()))
            if added := list(filter(has_programs_code, parts)):
                yield f"DTensor's rule for {op}", added


def collective_switch(factors: dict[str, str]) -> str:
    """The name of a setting among `factors` that makes torch run collectives while it compiles."""
    on = (name for name, text in factors.items() if text in ("True", f"#{digest('1')}"))
    return next((name for name in on if any(word in name.lower() for word in settings.COLLECTIVE)), "")
