"""`install`: send every later torch.compile through the cache. Dynamo gets the frames that torch would give it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from magicache.api import entries
from magicache.api.arguments import checked_options
from magicache.api.wrappers import CompiledModule, Context
from magicache.config import FAKE_JOB_VARIABLE, WARM_UP_VARIABLE, WITHOUT_WEIGHTS_VARIABLE, Settings
from magicache.errors import log, warn_once
from magicache.policy import Policy
from magicache.runtime.unsupported import MISSING_NAME, leave_to_torch, report, say_left_to_torch
from magicache.startup.import_hook import after_import
from magicache.state import demands
from magicache.torch_compat import torch_compile

__all__ = ["CompiledModule", "install"]  # models that release 0.2.1 pickled name the class by this module
_CACHED_KEYWORDS = ("backend", "mode", "options", "dynamic", "fullgraph", "name", "recompile_limit")


def install() -> None:
    """Cache every later `torch.compile` and `Module.compile` call, those inside libraries too."""
    policy = Policy.of(Settings.from_environment())  # a wrong setting is reported here, not from inside a library
    if entries.missing_from_torch and policy.is_compiled:
        report(entries.missing_from_torch, policy)
    else:
        torch_compile.take_its_place(_compile)
        if device := os.environ.get(WITHOUT_WEIGHTS_VARIABLE):
            from magicache.runtime import weightless

            weightless.builds[:] = weightless.builds or [weightless.Build(device, is_of_process=True)]
        if os.environ.get(FAKE_JOB_VARIABLE):
            from magicache.torch_compat import fake_job

            fake_job.stand_for_one_rank(_list_group)
        if os.environ.get(WARM_UP_VARIABLE) and not entries.kept_for_warm_up:
            from magicache.api.warming_up.at_the_end import when_the_script_ends

            when_the_script_ends()
        if policy.is_cached:
            if "triton" in sys.modules:
                _cache_triton()
            else:
                after_import("triton", _cache_triton)
            with contextlib.suppress(*MISSING_NAME):
                from magicache.torch_compat.cache_artifacts import add_kind

                add_kind("magicache", _save_artifact, _load_artifact)


def _cache_triton() -> None:
    try:
        from magicache.runtime import triton_cache

        triton_cache.take_over()
    except MISSING_NAME as error:
        log.info("Triton's own kernels are not stored, as this release of it lacks something: %s", error)


def _list_group(ranks: list[int]) -> None:
    """Tell `magicache run --world-size` of a process group, by which it knows the dims of the job."""
    with open(os.environ[FAKE_JOB_VARIABLE], "a") as file:
        print(*ranks, file=file)


def _save_artifact() -> bytes:
    from magicache.api.cache_artifacts import save

    return save()


def _load_artifact(content: bytes) -> None:
    from magicache.api.cache_artifacts import load

    load(content)


def _compile(model: Callable[..., Any] | None = None, **keywords: object) -> Any:
    """Do the work of torch.compile after `install`. `keywords` are torch's, which has more with each release."""
    if torch.compiler.is_dynamo_compiling():
        return torch_compile.original(model, **keywords)
    if caller := torch_compile.caller_in_torch():
        if feature := torch_compile.feature_called(caller):
            why = "torch compiles that for itself at each start; inside a compiled function it is stored with the rest"
            warn_once(f"{feature} was called outside compiled code, and is not cached: {why}")
        return torch_compile.original(model, **keywords)
    if model is None:
        return functools.partial(torch.compile, **keywords)
    policy = Policy.of(Settings.from_environment())
    if (policy.is_compiled and not policy.is_cached) or keywords.get("disable"):
        return torch_compile.original(model, **keywords)
    if why := demands.of_the_caller():
        say_left_to_torch(why)
        return torch_compile.original(model, **keywords)
    given = {name: value for name, value in keywords.items() if value is not None}
    given.setdefault("backend", torch_compile.default_backend())
    given["fullgraph"] = bool(given.get("fullgraph"))  # torch takes the 0 or 1 of a command line too
    if why := _uncached(given) or (demands.of_torchs_wrapper() if policy.is_cached else ""):
        leave_to_torch(why, policy)
        return torch_compile.original(model, **keywords)
    cached_keywords = {name: given[name] for name in _CACHED_KEYWORDS if name in given}
    return Context(checked_options(**cached_keywords))(model)


def _uncached(keywords: dict[str, Any]) -> str:
    """Return why these keywords rule out the cache, or an empty string.

    A keyword that this release of torch lacks counts too, so that torch gets to report it.
    """
    cached = torch_compile.KEYWORDS.intersection(_CACHED_KEYWORDS)
    names = [name for name, value in keywords.items() if name not in cached and value is not False]
    options = keywords.get("options")
    if isinstance(options, dict) and "use_aoti" in options:
        names.append("use_aoti")
    return f"{names[0]} is given" if names else ""
