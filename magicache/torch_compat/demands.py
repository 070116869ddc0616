"""What a program can ask of torch's compiler that stored code would not give it, read without importing the compiler.

Each function gives the reason in words, or an empty string.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

from magicache.torch_compat.autograd import is_compiled_autograd_on

# Names in TORCH_LOGS whose lines come from tracing. Any other needs the whole compile.
_LOGS_OF_A_TRACE = frozenset(
    """bytecode graph graph_breaks graph_code graph_code_verbose graph_sizes guards recompiles recompiles_verbose
    side_effects trace_bytecode trace_call trace_source verbose_guards""".split()
)
_LOGGERS_OF_A_TRACE = ("torch._dynamo", "torch.fx.experimental", "torch._subclasses")
_LOGGERS_OF_A_COMPILE = ("torch._functorch", "torch._inductor")
# Variables that ask for files about a compile -> the values that ask for none.
DEBUG_VARIABLES = {
    **dict.fromkeys(("TORCH_TRACE", "TORCH_DTRACE", "TORCHDYNAMO_REPRO_AFTER"), ("",)),
    **dict.fromkeys(("TORCH_COMPILE_DEBUG", "TORCH_COMPILE_CPROFILE"), ("", "0")),
}


def _setting(module: str, name: str, default: object = None) -> Any:
    return getattr(sys.modules.get(module), name, default)


def of_torchs_wrapper() -> str:
    """Features that live in the wrapper which torch.compile returns, so that only torch's own will do."""
    dynamo = "torch._dynamo.config"
    if _setting(dynamo, "caching_precompile", os.environ.get("TORCH_CACHING_PRECOMPILE") == "1"):
        return "TORCH_CACHING_PRECOMPILE asks for torch's own cache of frames"
    if _setting(dynamo, "compiled_autograd"):
        return "compiled autograd is on"
    if os.environ.get("TORCH_BISECT_BACKEND"):
        return "TORCH_BISECT_BACKEND is set"
    return ""


def of_a_compile(options: Mapping[str, object]) -> str:
    if torch.compiler.config.force_disable_caches or options.get("force_disable_caches"):
        return "torch's force_disable_caches is set"
    return "compiled autograd is on" if is_compiled_autograd_on() else ""


def of_a_trace() -> str:
    return "a bytecode hook has to see it" if _setting("torch._dynamo.convert_frame", "_bytecode_hooks") else ""


def logs_of_a_compile(options: Mapping[str, object]) -> str:
    for name, unset in DEBUG_VARIABLES.items():
        if os.environ.get(name, "") not in unset:
            return f"{name} asks for a record of its compile"
    if options.get("trace.enabled") or getattr(_setting("torch._inductor.config", "trace"), "enabled", False):
        return "Inductor's trace.enabled asks for a record of its compile"
    artifacts, loggers = _logs()
    of_compile = (name for name in loggers if name == "torch" or name.startswith(_LOGGERS_OF_A_COMPILE))
    return _asked_for([*(artifacts - _LOGS_OF_A_TRACE), *of_compile])


def logs_of_a_trace() -> str:
    artifacts, loggers = _logs()
    return _asked_for([*artifacts, *(name for name in loggers if name.startswith(_LOGGERS_OF_A_TRACE))])


def _logs() -> tuple[set[str], list[str]]:
    """What TORCH_LOGS or `set_logs` turned on: artifacts, and loggers that say more than warnings."""
    state = torch._logging._internal.log_state
    return state.artifact_names, [name for name, level in state.get_log_level_pairs() if level < logging.WARNING]


def _asked_for(names: list[str]) -> str:
    return f"TORCH_LOGS asks for {min(names)}" if names else ""
