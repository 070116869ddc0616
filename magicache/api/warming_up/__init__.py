"""`warm_up`: load or compile every call that is recorded for a model. See Note [Recorded calls]."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from magicache.api.warming_up.work import Work, alive_objects, with_submodules, work_for
from magicache.config import FAKE_JOB_VARIABLE, Settings
from magicache.errors import CacheMissError, ConfigError, log, plain
from magicache.explain.calls import spelt
from magicache.policy import Policy
from magicache.runtime import weightless
from magicache.runtime.calls.rebuilding import CannotRebuild, parts
from magicache.runtime.calls.replaying import Replayer
from magicache.runtime.calls.snapshot import Snapshot, random_state_restored
from magicache.state import distributed
from magicache.store.journal import note_build

_AMONG_RANKS = (
    "magicache.warm_up cannot run in a job of several ranks, which may have recorded other calls and would then wait "
    "for each other. Build with `magicache run --warm-up --without-weights DEVICE --world-size RANKS`"
)


class WarmUp(NamedTuple):
    """What `warm_up` did."""

    built: int  # the signatures that are now loaded or compiled
    failures: list[str]  # each of the others, with the reason


def warm_up(*targets: object, device: torch.device | str | None = None) -> WarmUp:
    """Load or compile each call that earlier processes have recorded, the most used first.

    The calls really run, on zeros. Afterwards the models and the random state are as they were.

    Args:
        targets: Compiled functions, and models that are compiled or hold something that is. By default, all there are.
        device: For a model without weights, as in `without_weights`. By default that of the recorded calls.
    """
    for target in targets:
        if isinstance(target, type) or not (callable(target) or hasattr(target, "__dict__")):
            raise ConfigError(f"magicache.warm_up takes models and compiled functions, not {target!r}")
    if not Policy.of(Settings.from_environment()).is_cached:
        return WarmUp(0, [])
    if distributed.has_ranks() and torch.distributed.get_world_size() > 1 and not os.environ.get(FAKE_JOB_VARIABLE):
        raise ConfigError(_AMONG_RANKS)
    alive = alive_objects()
    given = [each for target in targets for each in with_submodules(target)] if targets else alive
    work = sorted(work_for(given, everything=not targets), key=lambda each: -each.calls.times)
    if not work:
        log.warning("warm_up has found no recorded calls; `magicache calls` lists those of the store")
        return WarmUp(0, [])
    errors = _build(work, given, alive, device)
    failures = [plain(f"{each.tag}{spelt(each.calls.signature)}: {_one_line(error)}") for each, error in errors]
    for failure in failures:
        log.warning("could not build %s", failure)
    note_build(len(failures), len(work) - len(failures))
    if refused := next((error for _, error in errors if isinstance(error, CacheMissError)), None):
        raise refused
    return WarmUp(len(work) - len(failures), failures)


def _build(work: list[Work], given: list[Any], alive: list[Any], device: Any) -> list[tuple[Work, Exception]]:
    """Make the calls, and return those that failed with their errors."""
    modules = [each for each in given if isinstance(each, torch.nn.Module)]
    # A compiled function may use a model or an optimizer that it is not given.
    has_function = any(owner is None for each in work for _, owner in each.functions)
    reachable = [*given, *alive] if has_function else given
    if lazy := [each for each in modules if any(map(torch.nn.parameter.is_lazy, each.parameters(recurse=False)))]:
        raise ConfigError(f"magicache.warm_up would make the weights of a {type(lazy[0]).__name__}; call it once first")
    errors = []
    with random_state_restored(), contextlib.ExitStack() as stack:
        empty = [each for each in reachable if isinstance(each, torch.nn.Module) and _lacks_weights(each)]
        if empty and not weightless.builds:
            stack.enter_context(weightless.without_weights(device=device or _recorded_device(work)))
        if weightless.builds:
            weightless.builds[-1].fill(empty)
        snapshot = Snapshot(reachable)
        stack.callback(snapshot.restore_parameters)
        replayer = Replayer(modules, snapshot)
        for each in _with_progress(work):
            if error := replayer.build(json.loads(each.calls.signature), each.varying, each.functions):
                errors.append((each, error))
    return errors


def _lacks_weights(module: torch.nn.Module) -> bool:
    return any(map(weightless.has_no_values, (*module.parameters(recurse=False), *module.buffers(recurse=False))))


def _recorded_device(work: list[Work]) -> str | None:
    """Return the accelerator that the recorded calls had tensors on, or else the CPU if they had any tensor."""
    tensors = (tensor for each in work for tensor in parts(json.loads(each.calls.signature), "tensor"))
    return min({tensor["device"] for tensor in tensors}, key=lambda name: (name == "cpu", name), default=None)


def _with_progress(work: list[Work]) -> Iterator[Work]:
    """Yield the signatures, with a progress bar if stderr is a terminal or a notebook's."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    # With no thread and no redirected stream, the process stays as the compiled code will find it.
    quiet: dict[str, Any] = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, disable=not (console.is_terminal or console.is_jupyter), **quiet) as bar:
        for number, each in enumerate(bar.track(work, description="Building recorded calls"), 1):
            log.info("building %d of %d: %s%s", number, len(work), each.tag, spelt(each.calls.signature))
            yield each


def _one_line(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, CannotRebuild | CacheMissError) else f"{type(error).__name__}: {text}"
