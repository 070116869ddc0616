"""`magicache stats`: count what the cache has done, over all processes that use the store."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import click

from magicache.cli import display, selection
from magicache.store import counters, journal, prometheus

# field -> the metric's name, its label if the field is a table, and its help
_METRICS = {
    "hits_by_tier": ("loads_total", "tier", "Frames and graphs that were loaded."),
    "hits": ("frame_hits_total", "", "Whole frames that were loaded."),
    "graph_hits": ("graph_hits_total", "", "Graphs that were loaded for a traced frame."),
    "misses_by_cause": ("misses_total", "cause", "Frames that were not found."),
    "graph_misses": ("graph_misses_total", "", "Graphs that were compiled."),
    "uncompiled_calls": ("uncompiled_calls_total", "", "Calls that ran uncompiled after a miss."),
    "fallbacks": ("fallbacks_total", "", "Frames that could not be stored whole."),
    "errors": ("errors_total", "", "Cache faults."),
    "timeouts": ("timeouts_total", "", "Waits for a lock or the remote that were given up."),
    "remote_errors": ("remote_errors_total", "", "Faults and timeouts of the remote."),
    "saved_seconds": ("saved_seconds_total", "", "Compile time that hits saved."),
    "compile_seconds": ("compile_seconds_total", "", "Time spent compiling."),
    "size": ("size_bytes", "", "Size of the local store."),
    "max_size": ("max_size_bytes", "", "Size limit of the local store."),
}


@click.command()
@click.option("--zero", is_flag=True, help="Print the counts, then start them anew.")
@click.option(
    "--format", "form", type=click.Choice(["text", "json", "prometheus"]), default="text", help="Of the output."
)
@display.json_option
def stats(zero: bool, form: str, as_json: bool) -> None:
    """Count hits, misses by cause, and the time saved."""
    settings, local = selection.open_local(changing=zero)
    data = _totals(journal.summary_of(local).counts)
    if zero:
        for log in journal.logs_of(local):
            log.merge(zero=True)
    files = chain(local.folder.records(), local.folder.blobs())
    data |= {"size": sum(status.st_size for _, status in files), "max_size": settings.max_size, "dir": settings.dir}
    if as_json or form == "json":
        display.print_json(data)
    elif form == "prometheus":
        click.echo("\n".join(_prometheus_lines(data)))
    else:
        _print(data)
    if zero:
        click.echo("The counts are now zero.", err=True)


def _totals(models: counters.ByModel) -> dict[str, Any]:
    counts = counters.total(models.values())
    remote = counts["remote_hits"]
    return {
        **counts,
        "hits_by_tier": {"local": counts["hits"] + counts["graph_hits"] - remote, "remote": remote},
        "misses_by_cause": dict(sorted(counts["misses_by_cause"].items(), key=lambda item: -item[1])),
        "models": models,
    }


def _print(data: dict[str, Any]) -> None:
    rows: list[tuple[str, int | str]] = [
        ("Hits", data["hits"] + data["graph_hits"]),
        *((f"  {tier}", count) for tier, count in data["hits_by_tier"].items()),
        ("  of a graph only (JIT)", data["graph_hits"]),
        ("Misses", data["misses"]),
        *((f"  {cause}", count) for cause, count in data["misses_by_cause"].items()),
        ("Uncompiled calls", data["uncompiled_calls"]),
        ("Fallbacks", data["fallbacks"]),
        ("Errors", data["errors"]),
        ("Timeouts", data["timeouts"]),
        ("Compile time saved", display.duration(data["saved_seconds"])),
        ("Compile time spent", display.duration(data["compile_seconds"])),
        ("Size", f"{display.size(data['size'])} of {display.size(data['max_size'])}"),
        ("Store", data["dir"]),
    ]
    display.fields(((name, f"{value:,}" if isinstance(value, int) else value) for name, value in rows), indent=0)


def _prometheus_lines(data: dict[str, Any]) -> Iterator[str]:
    for field, (name, label, about) in _METRICS.items():
        samples = [({label: value}, count) for value, count in data[field].items()] if label else [({}, data[field])]
        yield from prometheus.family(name, about, samples)
    yield from prometheus.of_models(data["models"])
