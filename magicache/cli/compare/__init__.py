"""`magicache compare`: check that training gives the same numbers eager, cold and warm."""

import importlib.util
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Sequence

import click

from magicache.cli import display, failures
from magicache.cli.compare import results, verdict
from magicache.cli.compare.steps import read_steps
from magicache.cli.compare.verdict import Run
from magicache.cli.launch import launch
from magicache.config import Settings
from magicache.errors import MagicacheError

_NOT_INHERITED = ("MAGICACHE_REMOTE", "MAGICACHE_ON_MISS", "MAGICACHE_MAX_SIZE", "MAGICACHE_MODE", "MAGICACHE_DIR")
_LAST_LINES = 30


def _parse_pattern(ctx: click.Context, option: click.Parameter, text: str | None) -> re.Pattern[str] | None:
    if text is None:
        return None
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise click.BadParameter(f"not a regular expression: {error}") from None
    if not pattern.groupindex.keys() - {"step", "rank"}:
        raise click.BadParameter(r"it needs a named group for each number, as in 'it (?P<step>\d+) (?P<loss>\S+)'")
    return pattern


def _parse_command(ctx: click.Context, option: click.Parameter, text: str | None) -> list[str] | None:
    if text is None:
        return None
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise click.BadParameter(str(error).lower()) from None
    if not words:
        raise click.BadParameter("it is empty")
    return ["env", *words] if re.match(r"\w+=", words[0]) else words


def _check_plot_file(ctx: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """Check that the plot can be written now, and not after three training runs."""
    if path is not None:
        if importlib.util.find_spec("matplotlib") is None:
            raise failures.Failure("--plot needs matplotlib: pip install matplotlib", failures.USAGE)
        from magicache.cli.compare.plot import can_write

        if not can_write(path):
            raise click.BadParameter("its name must end in .png, .svg, .pdf or another image type")
        if not os.path.isdir(os.path.dirname(path) or "."):
            raise click.BadParameter(f"there is no folder {os.path.dirname(path)}")
    return path


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--assert-equal", is_flag=True, help="Fail unless warm is exactly cold, and both are close to eager.")
@click.option("--rtol", type=click.FloatRange(0), default=1e-3, show_default=True, help="Relative tolerance.")
@click.option("--atol", type=click.FloatRange(0), default=1e-4, show_default=True, help="Absolute tolerance.")
@click.option(
    "--baseline", metavar="COMMAND", callback=_parse_command, help="Compare with this command in place of eager."
)
@click.option(
    "--pattern", metavar="REGEX", callback=_parse_pattern, help="A step's line, with a named group per number."
)
@click.option(
    "--plot", type=click.Path(dir_okay=False), callback=_check_plot_file, help="Draw the curves into this image."
)
@click.option("--logs", type=click.Path(file_okay=False), help="Keep each run's output in this folder.")
@display.json_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def compare(
    command: tuple[str, ...],
    assert_equal: bool,
    rtol: float,
    atol: float,
    baseline: list[str] | None,
    pattern: re.Pattern[str] | None,
    plot: str | None,
    logs: str | None,
    as_json: bool,
) -> None:
    """Train eager, cold and warm, and compare the losses.

    The command runs three times as under `magicache run`, with a scratch cache. It must seed its
    random numbers, and print lines such as `step: 3  loss: 7.1204  grad_norm: 1.4031`.

    \b
      magicache compare --assert-equal -- torchrun --nproc-per-node 2 train.py
    """
    reference = ("baseline", baseline) if baseline else ("eager", list(command))
    runs: list[Run] = []
    with tempfile.TemporaryDirectory(prefix="magicache-compare-", ignore_cleanup_errors=True) as scratch:
        os.makedirs(logs or scratch, exist_ok=True)
        for name, words in (reference, ("cold", list(command)), ("warm", list(command))):
            runs.append(_run(name, words, scratch, os.path.join(logs or scratch, f"{name}.log"), pattern))
            if verdict.fault_of(runs[-1]):
                break

    found = verdict.differences(runs, rtol, atol)
    problems = list(verdict.problems(runs))
    traced = verdict.traced_when_warm(runs)
    passed = not problems and not (assert_equal and found)
    if plot and runs[0].steps:
        from magicache.cli.compare.plot import draw

        draw(runs, found[0] if found else None, plot)
    if as_json:
        display.print_json({"passed": passed, "problems": problems, "traced": traced, **results.as_data(runs, found)})
    else:
        if len(runs) == 3:
            results.print_tables(runs, found)
        display.line()
        if found:
            display.line(f"First difference: {found[0]}.", bold=True)
        for problem in problems:
            display.line(f"Failed: {problem}.", bold=True)
        if traced:
            display.line(f"Note: {traced}.")
        if not (found or problems):
            steps = display.count(len({point.step for point in runs[0].steps}), "step")
            display.line(f"Over {steps}, warm equals cold exactly, and both are close to {reference[0]}.", bold=True)
            display.line(f"Compared {', '.join(verdict.metrics_of(runs))} with rtol {rtol:g} and atol {atol:g}.")
    sys.exit(0 if passed else failures.FAILED)


def _run(name: str, command: Sequence[str], scratch: str, log: str, pattern: re.Pattern[str] | None) -> Run:
    environ = {variable: value for variable, value in os.environ.items() if variable not in _NOT_INHERITED}
    environ["MAGICACHE_DIR"] = os.path.join(scratch, "cache" if name in ("cold", "warm") else name)
    environ["MAGICACHE_MODE"] = "eager" if name == "eager" else "readwrite"
    Settings.from_environment(environ)
    click.echo(f"Running {name} ... ", nl=False, err=True)
    with open(log, "w+b") as file:
        try:
            outcome = launch(command, environ, file)
        except failures.Failure:
            click.echo(err=True)
            raise
        file.seek(0)
        output = file.read().decode(errors="replace")
    if outcome.signalled and outcome.code:
        raise click.Abort
    try:
        run = Run(name, outcome, read_steps(output, pattern))
    except MagicacheError as error:
        run = Run(name, outcome, {}, str(error))
    steps = display.count(len({point.step for point in run.steps}), "step")
    click.echo(f"{steps} in {display.duration(outcome.seconds)}", err=True)
    if output.strip() and (outcome.code or not (run.steps or run.unreadable)):
        click.echo("\n".join(["Its output ends:", *output.splitlines()[-_LAST_LINES:]]), err=True)
    return run
