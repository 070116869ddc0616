"""`magicache run`: cache an unchanged script."""

import os
import resource
import signal
import sys
from contextlib import suppress

import click

from magicache.cli import display
from magicache.cli.launch import Outcome, launch
from magicache.config import Settings

_LAUNCHERS = ("srun", "sbatch", "salloc", "mpirun", "mpiexec", "aprun", "jsrun", "pdsh", "ssh", "deepspeed")


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def run(command: tuple[str, ...]) -> None:
    """Run a command with its torch.compile calls cached.

    Every Python process that it starts calls magicache.install() once it has imported torch. AOT is
    on unless MAGI_COMPILE_AOT is set. The exit code is the command's.

    \b
      magicache run -- python serve.py
      magicache run -- torchrun --nproc-per-node 8 train.py
    """
    settings = Settings.from_environment()  # a wrong setting is told once, not by every worker
    outcome = launch(command, os.environ)
    with suppress(OSError):  # the terminal may be gone
        click.echo(f"magicache: {_of_this_machine(outcome, settings, command)}", err=True)
    if outcome.code < 0:
        _end_by(-outcome.code)
    sys.exit(outcome.code)


def _of_this_machine(outcome: Outcome, settings: Settings, command: tuple[str, ...]) -> str:
    """Processes report to a file on this machine, which those on other nodes cannot reach."""
    launcher = next((name for name in map(os.path.basename, command) if name in _LAUNCHERS), "")
    has_nodes = any(os.environ.get(name, "1") not in ("", "1") for name in ("SLURM_JOB_NUM_NODES", "SLURM_NNODES"))
    if not (launcher or has_nodes) or settings.mode in ("off", "eager"):
        return _summary(outcome, settings)
    here = _summary(outcome, settings) if outcome.events else "no compiled code ran"
    hint = f"; for each node's counts, run `{launcher} magicache run -- ...`" if launcher else ""
    return f"on this machine, {here}; other nodes are not counted{hint}"


def _summary(outcome: Outcome, settings: Settings) -> str:
    if not outcome.events:
        is_off = settings.mode in ("off", "eager")
        return f"nothing was cached: {f'MAGICACHE_MODE is {settings.mode}' if is_off else 'no compiled code ran'}"
    counters = outcome.counters()
    parts = [display.count(counters["hits"], "hit")] if counters["hits"] or not counters["graph_hits"] else []
    parts += [display.count(counters["graph_hits"], "graph hit")] if counters["graph_hits"] else []
    parts.append(display.count(counters["misses"], "miss", "misses"))
    parts += [display.count(n, name) for name in ("fallback", "error", "timeout") if (n := counters[f"{name}s"])]
    line = f"{', '.join(parts)}; {display.duration(counters['saved_seconds'])} of compiling saved"
    if counters["misses"]:
        line += f", {display.duration(counters['compile_seconds'])} spent"
    is_surprise = any(event.kind in ("miss", "fallback") and event.cause != "new" for event in outcome.events)
    return line + ("; see `magicache explain`" if is_surprise else "")


def _end_by(number: int) -> None:
    """End as the command did, so that a shell or a scheduler sees the same signal."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core file must not replace the command's
    with suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    sys.exit(128 + number)  # process 1 of a container ignores it
