"""Show a comparison, to people or as JSON."""

import math
from collections.abc import Sequence
from typing import Any

from magicache.cli import display
from magicache.cli.compare.steps import Point
from magicache.cli.compare.verdict import Deviation, Run, metrics_of

_MAX_ROWS = 24


def print_tables(runs: Sequence[Run], found: Sequence[Deviation]) -> None:
    """Print a table for each metric. A long run shows its ends, and the steps around the first difference."""
    points = sorted({point for run in runs for point in run.steps})
    has_ranks = len({point.rank for point in points}) > 1
    shown = _rows_to_show(points, found[0].point if found else None)
    notes = {(d.point, d.metric): f"{d.run} ≠ {d.against}" for d in reversed(found)}
    places = ["step", "rank"] if has_ranks else ["step"]
    headings = [name.upper() for name in (*places, *(run.name for run in runs))]
    for metric in metrics_of(runs):
        rows = []
        for point in shown:
            if point is None:
                rows.append(["..."] + [""] * len(headings))
                continue
            values = [repr(run.steps[point][metric]) if metric in run.steps.get(point, ()) else "-" for run in runs]
            rows.append([*(str(getattr(point, name)) for name in places), *values, notes.get((point, metric), "")])
        display.heading(metric)
        display.table([*headings, ""], rows, right=headings)


def _rows_to_show(points: list[Point], first: Point | None) -> list[Point | None]:
    """Choose the points to print, with None for each gap."""
    if len(points) <= _MAX_ROWS:
        return [*points]
    centre = points.index(first) if first else 0
    shown: list[Point | None] = []
    for index, point in enumerate(points):
        if index < 8 or index >= len(points) - 4 or abs(index - centre) <= 4:
            shown.append(point)
        elif shown[-1] is not None:
            shown.append(None)
    return shown


def as_data(runs: Sequence[Run], found: Sequence[Deviation]) -> dict[str, Any]:
    return {
        "runs": {
            run.name: {
                "exit_code": run.outcome.code,
                "seconds": run.outcome.seconds,
                "stats": run.outcome.counts,
                "steps": [_point_as_json(point) | _values_as_json(values) for point, values in run.steps.items()],
            }
            for run in runs
        },
        "first_difference": _deviation_as_json(found[0]) if found else None,
    }


def _deviation_as_json(first: Deviation) -> dict[str, Any]:
    values = _values_as_json({first.run: first.value, first.against: first.expected})
    return _point_as_json(first.point) | {"metric": first.metric, "values": values}


def _point_as_json(point: Point) -> dict[str, Any]:
    return {"step": point.step, "rank": point.rank if point.rank >= 0 else None}


def _values_as_json(values: dict[str, float]) -> dict[str, Any]:
    return {name: value if math.isfinite(value) else repr(value) for name, value in values.items()}  # JSON has no NaN
