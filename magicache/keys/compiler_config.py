"""The compiler's configuration as factors of the key, the same whether or not Inductor is imported.

Defaults follow from the torch build and the environment, so only what the program changed or added is listed.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from magicache.config import STORED_BACKENDS
from magicache.errors import Unportable
from magicache.fingerprint.depths import Depth, definition, fingerprint
from magicache.fingerprint.values import digest
from magicache.state import distributed, dtensor, operators, settings, tables
from magicache.state.owners import has_programs_code, is_added_rule, is_programs
from magicache.state.settings import is_relevant_setting, is_relevant_variable


def variables() -> dict[str, str]:
    """Return the compiler's environment variables. Values are kept only as digests, since they may be secrets."""
    return {f"${name}": f"#{digest(os.environ[name])}" for name in sorted(os.environ) if is_relevant_variable(name)}


def backend(given: object) -> object:
    """Return what identifies a backend: the name for one of torch's three, and also the code for any other."""
    return (given, settings.backend_named(given)) if isinstance(given, str) and given not in STORED_BACKENDS else given


def overrides(options: dict[str, Any], backend: object = "inductor") -> dict[str, object]:
    """Return what the program changed in the compiler, custom passes included, and the options of this compile."""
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
    """Return the factors for these values, and the values that hold the program's code. See Note [Untraced code]."""
    factors, with_code = {}, {}
    for name, value in values.items():
        if value is None or isinstance(value, bool | int | float | str):
            factors[name] = str(value) if name == "backend" else fingerprint(value, Depth.STATELESS)
            continue
        try:
            found = definition([value])
        except Unportable as error:
            raise Unportable(f"{name} cannot be fingerprinted: {error}") from None
        factors[name] = found.digest
        if found.parts:
            with_code[name] = value
    return factors, with_code


def _added_to_inductor() -> Iterator[tuple[str, object]]:
    """Yield the lowerings, decompositions, patterns and the like that the program has added to Inductor.

    Those for a custom op are left out, as they are part of that op's definition.
    """
    for name, table in tables.inductor_tables().items():
        for target, code in list(table.items()):
            is_operator = isinstance(target, operators.OPERATORS)
            is_added = is_added_rule(code) if is_operator else has_programs_code(code)
            if is_added and not (is_operator and operators.is_custom(target)):
                yield f"{name}[{target}]", code
    for name, matcher in tables.pattern_passes():
        by_target = sorted(matcher.patterns.items(), key=lambda item: str(item[0]))
        entries = (entry for _, entries in by_target for entry in entries)
        if added := [entry for entry in entries if any(map(has_programs_code, filter(callable, vars(entry).values())))]:
            yield f"patterns added to Inductor's {name}", added


def _sharding_rules() -> Iterator[tuple[str, object]]:
    """Yield the program's code that DTensor calls while it is traced. For torch's, see Note [The state of DTensor]."""
    if not distributed.has_ranks():
        return
    for name, table in dtensor.tables().items():
        for op, rule in table.items():
            if callable(rule) and has_programs_code(function := dtensor.function_of(rule)):
                yield f"DTensor's rule for {op} in {name}", function
    if is_programs(tracker := dtensor.rng_tracker()):
        yield "DTensor's RNG tracker", tracker


def collective_switch(factors: dict[str, str]) -> str:
    """Return the name of a setting among `factors` that makes torch run collectives while it compiles."""
    on = (name for name, text in factors.items() if text in ("True", f"#{digest('1')}"))
    return next((name for name in on if any(word in name.lower() for word in settings.COLLECTIVE)), "")
