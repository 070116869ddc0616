"""`magicache run`: cache an unchanged script."""

import os
import re
import resource
import signal
import sys
from contextlib import suppress

import click

from magicache.cli import display, failures
from magicache.cli.job_build import MAX_WORLD_SIZE, JobBuild
from magicache.cli.launch import Outcome, launch
from magicache.config import WARM_UP_VARIABLE, WITHOUT_WEIGHTS_VARIABLE, Settings
from magicache.policy import Policy
from magicache.store.journal import LEFT_TO_TORCH, WARM_UP


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--warm-up", is_flag=True, help="Once the script has made its models, build every call recorded for them."
)
@click.option(
    "--without-weights",
    metavar="DEVICE",
    help="Build for models with meta or fake weights, as if those were on this device. Their results are meaningless.",
)
@click.option(
    "--world-size",
    type=click.IntRange(1, MAX_WORLD_SIZE),
    metavar="RANKS",
    help="With --without-weights: build for a job of this size, by running each rank that differs on a fake group.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def run(warm_up: bool, without_weights: str | None, world_size: int | None, command: tuple[str, ...]) -> None:
    """Run a command with its torch.compile calls cached.

    Every Python process that it starts calls magicache.install() once it has imported torch. AOT is
    on unless MAGI_COMPILE_AOT is set. The exit code is the command's.

    \b
      magicache run -- python serve.py
      magicache run -- torchrun --nproc-per-node 8 train.py
      magicache run --warm-up -- python model.py
      magicache run --without-weights cuda -- python warm_up.py
      magicache run --without-weights cuda --world-size 512 -- torchrun --nproc-per-node 8 train.py
    """
    settings = Settings.from_environment()  # a wrong setting is told once, not by every worker
    device = None if without_weights is None else without_weights.strip().lower()
    if device is not None and not re.fullmatch(r"[a-z]+(:\d+)?", device):
        raise click.BadParameter("expected a device, such as cuda or cpu", param_hint="--without-weights")
    if world_size and not device:
        raise click.UsageError("--world-size needs --without-weights DEVICE, as the results of a build are meaningless")
    environ = os.environ | ({WITHOUT_WEIGHTS_VARIABLE: device} if device else {})
    environ |= {WARM_UP_VARIABLE: "1"} if warm_up else {}
    outcome = JobBuild(command, environ, world_size, settings).run() if world_size else launch(command, environ)
    with suppress(OSError):  # the terminal may be gone
        click.echo(f"magicache: {_summary(outcome, settings)}", err=True)
    if outcome.code < 0:
        _die_of_signal(-outcome.code)
    if warm_up and not outcome.code:
        _conclude_warm_up(outcome)
    sys.exit(outcome.code)


def _conclude_warm_up(outcome: Outcome) -> None:
    """Say how many recorded calls were built, and fail unless that is all of them."""
    builds = [event.fields for event in outcome.events if event.cause == WARM_UP]
    if not builds:
        raise failures.Failure("nothing was built, as the command made no model that has recorded calls")
    built, failed = (sum(build[name] for build in builds) for name in ("calls", "failures"))
    if failed:
        raise failures.Failure(f"{failed:,} of {display.count(built + failed, 'recorded call')} could not be built")
    click.echo(f"magicache: built {display.count(built, 'recorded call')}", err=True)


def _summary(outcome: Outcome, settings: Settings) -> str:
    if not outcome.events:
        if not Policy.of(settings).is_cached:
            return f"nothing was cached: MAGICACHE_MODE is {settings.mode}"
        return "no compiled code ran on this machine; other nodes are not counted"
    if all(event.cause == LEFT_TO_TORCH for event in outcome.events):
        return f"nothing was cached, and torch.compile did the work: {outcome.events[0].message}"
    counts = outcome.counts
    parts = [display.count(counts["hits"], "hit")] if counts["hits"] or not counts["graph_hits"] else []
    if counts["graph_hits"]:
        parts.append(display.count(counts["graph_hits"], "graph hit"))
    parts.append(display.count(counts["misses"], "miss", "misses"))
    if counts["uncompiled_calls"]:
        parts.append(display.count(counts["uncompiled_calls"], "uncompiled call"))
    troubles = {"fallback": counts["fallbacks"], "error": counts["errors"], "timeout": counts["timeouts"]}
    parts += [display.count(number, noun) for noun, number in troubles.items() if number]
    line = f"{', '.join(parts)}; {display.duration(counts['saved_seconds'])} of compiling saved"
    if counts["misses"]:
        line += f", {display.duration(counts['compile_seconds'])} spent"
    is_surprise = any(
        event.kind in ("miss", "fallback") and event.cause not in ("new", LEFT_TO_TORCH) for event in outcome.events
    )
    return line + ("; see `magicache explain`" if is_surprise else "")


def _die_of_signal(number: int) -> None:
    """End as the command did, so that a shell or a scheduler sees the same signal."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core file must not replace the command's
    with suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    sys.exit(128 + number)  # process 1 of a container ignores it
