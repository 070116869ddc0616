"""Warm up a script's models once it has ended, for `magicache run --warm-up`."""

from __future__ import annotations

import os
import sys
import threading

import torch
from torch.nn.modules import module as nn_module

from magicache.api.entries import cached_entries, kept_for_warm_up
from magicache.api.warming_up import warm_up


def when_the_script_ends() -> None:
    """Keep each model that the script makes, and call `warm_up` before Python waits for its threads."""
    # Their exit hooks then come after ours, so that Inductor's pools still take work.
    import concurrent.futures.process
    import concurrent.futures.thread  # noqa: F401

    def keep(module: torch.nn.Module, name: str, member: object) -> None:
        if not torch.compiler.is_compiling():
            modules[id(module)] = module  # a model that `main` has made is gone when that returns

    def build() -> None:
        for hook in hooks:
            hook.remove()
        script = vars(sys.modules["__main__"])
        if path := getattr(script.get("__loader__"), "path", None):
            script.setdefault("__file__", path)  # which Python has just removed
        has_failed = hasattr(sys, "last_value")
        if os.getpid() == pid and not has_failed and (modules or cached_entries):
            warm_up()

    pid, modules = os.getpid(), dict[int, torch.nn.Module]()
    kept_for_warm_up.append(modules)
    hooks = [
        nn_module.register_module_parameter_registration_hook(keep),
        nn_module.register_module_buffer_registration_hook(keep),
        nn_module.register_module_module_registration_hook(keep),
    ]
    threading._register_atexit(build)  # type: ignore[attr-defined]
