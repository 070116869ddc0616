"""The compiler's configuration, read so that it comes out the same whether or not Inductor is imported.

Defaults follow from the torch build and the environment, so those stand for them. What is left is
what the program changed, and a program that changed something has imported the module it is in.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils import _config_module

from magicache.errors import Unportable
from magicache.keys import distributed
from magicache.keys.behaviour import behaviour
from magicache.keys.compiler_names import is_relevant_setting, is_relevant_variable
from magicache.keys.names import functions_in, home, is_library
from magicache.keys.values import describe, digest

MODULES = (
    "torch._dynamo.config",
    "torch._functorch.config",
    "torch._inductor.config",
    "torch._inductor.config_comms",
    "torch.compiler.config",
    "torch.distributed.config",
    "torch.fx.experimental._config",
)
_COLLECTIVE = (
    *("compiler_collectives", "decision_cross_ranks", "across_all_distributed_ranks"),
    *("enable_overlap_scheduling", "distributed_max_autotune"),
)
_REGISTRIES = {
    "torch._inductor.lowering": "lowerings",
    "torch._inductor.decomposition": "decompositions",
    "torch._inductor.codegen.common": "custom_backend_passes",
}
_PASS_MODULES = ("split_cat", "pre_grad", "joint_graph", "post_grad", "freezing_patterns")  # each before its importers
_SHARDING_TABLES = ("op_to_rules", "op_strategy_funcs", "op_single_dim_strategy_funcs")


def variables() -> dict[str, str]:
    """Values are kept as digests only: the environment is where secrets live."""
    return {f"${name}": f"#{digest(os.environ[name])}" for name in sorted(os.environ) if is_relevant_variable(name)}


def overrides(options: dict[str, Any]) -> dict[str, str]:
    """What the program changed, custom passes included, and the options of this compile."""
    found = dict(_changed_settings()) | dict(_registered_code()) | dict(_sharding_rules())
    found |= dict(_added_patterns())
    found |= {
        f"options[{name!r}]": value for name, value in options.items() if is_relevant_setting(name.replace("-", "_"))
    }
    return {name: fingerprint(name, value) for name, value in sorted(found.items())}


def fingerprint(name: str, value: object) -> str:
    if value is None or isinstance(value, bool | int | float | str):
        return describe(value)
    try:
        return f"#{behaviour(value, pure=False)}"
    except Unportable as error:
        raise Unportable(f"{name} cannot be fingerprinted: {error}") from None


def _changed_settings() -> list[tuple[str, object]]:
    # Where settings are not local to a thread, those of another thread's compile must not be taken for ours.
    dynamo = None if hasattr(_config_module, "ContextVar") else sys.modules.get("torch._dynamo.convert_frame")
    with getattr(dynamo, "compile_lock", contextlib.nullcontext()):
        return list(_differences_from_defaults())


def _differences_from_defaults() -> Iterator[tuple[str, object]]:
    unset = _config_module._UNSET_SENTINEL
    for module_name in MODULES:
        for name, entry in getattr(sys.modules.get(module_name), "_config", {}).items():
            value = entry.user_override
            if type(value).__name__ == "ContextVar":
                value = value.get()
            if value is unset or entry.env_value_force is not unset or not is_relevant_setting(name):
                continue
            default = entry.default if entry.env_value_default is unset else entry.env_value_default
            if value is not default and value != default:
                yield f"{module_name}.{name}", value


def _registered_code() -> Iterator[tuple[str, object]]:
    """Lowerings, decompositions and device passes that the program added to Inductor's tables."""
    for module_name, table in _REGISTRIES.items():
        for target, code in list(getattr(sys.modules.get(module_name), table, {}).items()):
            if code is not None and not is_library(getattr(getattr(code, "func", code), "__module__", None) or "torch"):
                yield f"{module_name}.{table}[{target}]", code


def _added_patterns() -> Iterator[tuple[str, object]]:
    """What the program added to Inductor's own passes, as with `register_graph_pattern`."""
    passes: dict[int, tuple[str, Any]] = {}
    for module in _PASS_MODULES:
        for name, value in list(
            getattr(sys.modules.get(f"torch._inductor.fx_passes.{module}"), "__dict__", {}).items()
        ):
            members = (
                value.items() if type(value) is dict else enumerate(value) if type(value) is list else [("", value)]
            )
            for place, member in members:
                if type(member).__name__ == "PatternMatcherPass":
                    passes.setdefault(id(member), (f"{module}.{name}[{place}]".removesuffix("[]"), member))
    for name, matcher in passes.values():
        by_target = sorted(matcher.patterns.items(), key=lambda item: str(item[0]))
        if entries := [entry for _, entries in by_target for entry in entries if _is_users_pattern(entry)]:
            yield f"patterns added to Inductor's {name}", entries


def _is_users_pattern(entry: Any) -> bool:
    if id(entry) not in _pattern_owners:
        functions = (function for part in vars(entry).values() for function in functions_in(part))
        _pattern_owners[id(entry)] = (entry, any(home(f) and not is_library(home(f)) for f in functions))
    return _pattern_owners[id(entry)][1]


_pattern_owners: dict[int, tuple[object, bool]] = {}  # Inductor has thousands of its own


def _sharding_rules() -> Iterator[tuple[str, object]]:
    """What the program told DTensor about an op, as with `register_sharding`. It decides the collectives."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    propagator = vars(dtensor._op_dispatcher.sharding_propagator) if dtensor and distributed.has_ranks() else {}
    for table in _SHARDING_TABLES:
        for op, rule in list(propagator.get(table, {}).items()):
            parts = (getattr(rule, "func", rule), *getattr(rule, "args", ()))
            if not all(is_library(home(part)) for part in parts):
                yield f"DTensor's rule for {op}", [part for part in parts if not is_library(home(part))]


def collective_switch(factors: dict[str, str]) -> str:
    """The name of a setting among `factors` that makes torch run collectives while it compiles."""
    on = (name for name, text in factors.items() if text in ("True", f"#{digest('1')}"))
    return next((name for name in on if any(word in name.lower() for word in _COLLECTIVE)), "")
