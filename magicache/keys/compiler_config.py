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
from magicache.keys.names import home, is_library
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
_VARIABLE_PREFIXES = (
    *("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_COMPILE", "TORCH_DYNAMO_", "TORCH_DISTRIBUTED_COMPILE", "TRITON_"),
    *("PYTORCH_REORDER_", "PYTORCH_SINK_", "UNSAFE_SKIP_", "FAKE_ALLOW_", "CPP_FAKETENSOR"),
    *("CUTLASS_", "CUTEDSL_", "FLYDSL_", "ENABLE_PERSISTENT_TMA", "ENABLE_TEMPLATE_", "ENABLE_TMA_", "ENABLE_XPU_"),
    *("ENABLE_HOST_SIDE_TMA", "TORCH_CACHING_PRECOMPILE", "TORCH_STRICT_PRECOMPILE"),
)
# Settings with these words say where torch caches, how it logs or how many workers it uses, which differs
# between machines and does not change the code. A hit needs no C++ compiler, so which one is left out too.
_IRRELEVANT = (
    *("_dir", "_path", "_home", "compile_threads", "worker_", "verbose", "job_id", "cxx", "force_disable_caches"),
    *("fx_graph_cache", "autograd_cache", "remote_cache", "local_cache", "redis", "precompile_headers"),
    *("trace.", "log_", "repro_", "torch_compile_debug", "cprofile", "gc_", "progress"),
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
_SHARDING_TABLES = ("op_to_rules", "op_strategy_funcs", "op_single_dim_strategy_funcs")


def is_relevant(name: str) -> bool:
    return not any(word in name.lower() for word in _IRRELEVANT)


def is_compiler_variable(name: str) -> bool:
    return name.startswith(_VARIABLE_PREFIXES) and is_relevant(name)


def variables() -> dict[str, str]:
    """Values are kept as digests only: the environment is where secrets live."""
    return {f"${name}": f"#{digest(os.environ[name])}" for name in sorted(os.environ) if is_compiler_variable(name)}


def overrides(options: dict[str, Any]) -> dict[str, str]:
    """What the program changed, custom passes included, and the options of this compile."""
    found = dict(_changed_settings()) | dict(_registered_code()) | dict(_sharding_rules())
    found |= {f"options[{name!r}]": value for name, value in options.items() if is_relevant(name)}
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
            if value is unset or entry.env_value_force is not unset or not is_relevant(name):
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
