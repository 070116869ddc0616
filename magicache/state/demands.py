"""What a program can ask of torch's compiler that stored code would not give it, read without importing the compiler.

Each function gives the reason in words, or an empty string.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Mapping

import torch

from magicache.errors import warn_once
from magicache.policy import Policy
from magicache.torch_compat import torch_compile
from magicache.torch_compat.releases import if_imported

# Names in TORCH_LOGS whose lines come from tracing. Any other needs the whole compile.
_LOGS_OF_A_TRACE = frozenset(
    """bytecode graph graph_breaks graph_code graph_code_verbose graph_sizes guards recompiles recompiles_verbose
    side_effects trace_bytecode trace_call trace_source verbose_guards""".split()
)
_LOGGERS_OF_A_TRACE = ("torch._dynamo", "torch.fx.experimental", "torch._subclasses")
_LOGGERS_OF_A_COMPILE = ("torch._functorch", "torch._inductor")
# These packages load their graphs as quickly as magicache would, and rely on torch's own caches and wrapper for that.
_WITH_THEIR_OWN_CACHE = {"vllm": "vLLM"}
# Variables that ask for files about a compile -> the values that ask for none.
DEBUG_VARIABLES = {
    **dict.fromkeys(("TORCH_TRACE", "TORCH_DTRACE", "TORCHDYNAMO_REPRO_AFTER"), ("",)),
    **dict.fromkeys(("TORCH_COMPILE_DEBUG", "TORCH_COMPILE_CPROFILE"), ("", "0")),
}


def is_compiled_autograd_on() -> bool:
    flags = ("compiled_autograd_enabled", "in_compiled_autograd_region")
    return any(if_imported(f"torch._dynamo.compiled_autograd.{flag}") for flag in flags)


def of_torchs_wrapper() -> str:
    """Return why only torch's own wrapper will do, if a feature is on that lives in what torch.compile returns."""
    config = sys.modules.get("torch._dynamo.config")  # this also runs on a release of torch that is not supported
    if getattr(config, "caching_precompile", os.environ.get("TORCH_CACHING_PRECOMPILE") == "1"):
        return "TORCH_CACHING_PRECOMPILE asks for torch's own cache of frames"
    if getattr(config, "compiled_autograd", False):
        return "compiled autograd is on"
    if os.environ.get("TORCH_BISECT_BACKEND"):
        return "TORCH_BISECT_BACKEND is set"
    return ""


def of_the_caller() -> str:
    """Return why this call of torch.compile is left to torch, if the calling package has a cache of its own."""
    name = _WITH_THEIR_OWN_CACHE.get(torch_compile.calling_package())
    return f"{name} has a compile cache of its own" if name else ""


def of_a_compile(options: Mapping[str, object]) -> str:
    """Return why the frame has to be compiled afresh, if it has to."""
    if torch.compiler.config.force_disable_caches or options.get("force_disable_caches"):
        return "torch's force_disable_caches is set"
    return "compiled autograd is on" if is_compiled_autograd_on() else ""


def of_a_trace() -> str:
    """Return why Dynamo has to trace the frame, if it has to."""
    return "a bytecode hook has to see it" if if_imported("torch._dynamo.convert_frame._bytecode_hooks") else ""


def logs_of_a_compile(options: Mapping[str, object]) -> str:
    """Return which request for logs or debug files needs a whole compile, if one does."""
    for name, unset in DEBUG_VARIABLES.items():
        if os.environ.get(name, "") not in unset:
            return f"{name} asks for a record of its compile"
    if options.get("trace.enabled") or getattr(if_imported("torch._inductor.config.trace"), "enabled", False):
        return "Inductor's trace.enabled asks for a record of its compile"
    artifacts, loggers = _logs()
    of_compile = (name for name in loggers if name == "torch" or name.startswith(_LOGGERS_OF_A_COMPILE))
    return _asked_for([*(artifacts - _LOGS_OF_A_TRACE), *of_compile])


def logs_of_a_trace() -> str:
    """Return which request for logs needs a trace, if one does."""
    artifacts, loggers = _logs()
    return _asked_for([*artifacts, *(name for name in loggers if name.startswith(_LOGGERS_OF_A_TRACE))])


def _logs() -> tuple[set[str], list[str]]:
    """Return what TORCH_LOGS or `set_logs` turned on: artifacts, and loggers that say more than warnings."""
    state = torch._logging._internal.log_state
    return state.artifact_names, [name for name, level in state.get_log_level_pairs() if level < logging.WARNING]


def _asked_for(names: list[str]) -> str:
    return f"TORCH_LOGS asks for {min(names)}" if names else ""


def applied(policy: Policy, options: Mapping[str, object]) -> tuple[Policy, str]:
    """Return the policy for the next frame, and why that frame must not use the store, if it must not.

    Logs yield to a setting that forbids the work: a server does not fail or stall because its fleet sets TORCH_TRACE.
    """
    to_compile, to_trace = logs_of_a_compile(options), logs_of_a_trace()
    unmet = (not policy.may_compile and to_compile) or (not policy.may_trace and to_trace)
    if unmet:
        warn_once(f"{unmet}, but {policy.on_miss}, so there is none for what is loaded")
    refusal = of_a_compile(options) or (to_compile if policy.may_compile else "")
    why = of_a_trace() or (to_trace if policy.may_trace else "")
    return policy.tracing(why) if why else policy, refusal
