"""`magicache runs`: list what each start of a program did."""

from typing import Any

import click

from magicache.cli import display, selection
from magicache.store import counters, journal
from magicache.store.runs import PHASES, Run

_COUNTS = ("hits", "graph_hits", "misses", "uncompiled_calls", "fallbacks", "errors")


@click.command()
@click.option("--last", "-n", type=click.IntRange(1), default=20, metavar="COUNT", help="How many; 20 unless given.")
@display.json_option
def runs(last: int, as_json: bool) -> None:
    """List the latest starts, with their hits and seconds.

    Each process that used the store has a row, and `magicache explain RUN` says why it missed.
    """
    settings, local = selection.open_local()
    rows = [as_data(name, run) for name, run in journal.summary_of(local).runs.items()]
    rows = sorted(rows, key=lambda row: -row["time"])[:last]
    if as_json:
        display.print_json(rows)
    elif not rows:
        display.line(f"No run has used {settings.dir} yet.")
    else:
        numbers = ("HITS", "MISSES", "UNCOMPILED", "LOAD", "TRACE", "COMPILE")
        display.table(
            ("RUN", "BEGAN", "HOST", *numbers, "COMMAND"), [*map(_cells, rows)], right=numbers, fold=["COMMAND"]
        )


def as_data(name: str, run: Run) -> dict[str, Any]:
    """Return a run as `--json` prints it."""
    counts: Any = counters.total(run["counts"].values())
    return {
        "id": name,
        **{field: run[field] for field in ("time", "host", "pid", "command")},
        **{field: counts[field] for field in _COUNTS},
        **{f"{phase}_seconds": run[phase] for phase in PHASES},
    }


def _cells(row: dict[str, Any]) -> list[str]:
    counts = (f"{row[field]:,}" for field in ("hits", "misses", "uncompiled_calls"))
    seconds = (display.duration(row[f"{phase}_seconds"]) for phase in PHASES)
    return [row["id"], display.age(row["time"]), row["host"] or "-", *counts, *seconds, row["command"] or "-"]
