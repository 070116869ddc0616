"""Judge the three runs: the reference (eager, or the baseline), cold and warm."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from magicache.cli.compare.steps import Point, Steps
from magicache.cli.launch import Outcome


@dataclass(frozen=True)
class Run:
    name: str
    outcome: Outcome
    steps: Steps
    unreadable: str = ""  # why there are no steps


@dataclass(frozen=True)
class Deviation:
    point: Point
    metric: str
    run: str
    value: float
    against: str
    expected: float

    def __str__(self) -> str:
        return f"{self.point}: {self.metric} is {self.value!r} {self.run}, but {self.expected!r} {self.against}"


def fault_of(run: Run) -> str:
    """Say what makes this run useless whatever the others do, or return "" if nothing does."""
    if code := run.outcome.code:
        return f"the {run.name} run " + (f"failed with exit code {code}" if code > 0 else f"ended by signal {-code}")
    if run.unreadable:
        return f"the {run.name} run cannot be read: {run.unreadable}"
    if not run.steps:
        return f"no steps were found in the output of the {run.name} run; --pattern says what they look like"
    if run.name == "cold" and not run.outcome.counts["graph_misses"]:
        return "magicache compiled nothing in the cold run, so there is nothing to compare"
    return ""


def problems(runs: Sequence[Run]) -> Iterator[str]:
    """Yield each problem that fails a comparison even without --assert-equal."""
    for run in runs:
        if fault := fault_of(run):
            yield fault
            return
        for point, metric, value in _readings(run):
            if not math.isfinite(value):
                yield f"{point}: {metric} is {value} in the {run.name} run"
                break
    printed = {(point, metric): run.name for run in reversed(runs) for point, metric, _ in _readings(run)}
    for run in runs:
        if missing := printed.keys() - {(point, metric) for point, metric, _ in _readings(run)}:
            point, metric = first = min(missing)
            yield f"the {run.name} run has no {metric} for {point}, which the {printed[first]} run has"
    warm = runs[-1].outcome
    if compiles := [event for event in warm.events if event.kind in ("miss", "graph_miss")]:
        event = min(compiles, key=lambda event: not event.message)
        yield f"the warm run compiled {event.tag}" + (f": {event.message}" if event.message else "")
    elif not any(event.kind in ("hit", "graph_hit") for event in warm.events):
        yield "the warm run loaded nothing from the cache"


def traced_when_warm(runs: Sequence[Run]) -> str:
    """Say what the warm run traced without compiling it, or return "" if it traced nothing."""
    events = [event for run in runs if run.name == "warm" for event in run.outcome.events]
    if not (traced := [event for event in events if event.kind in ("fallback", "graph_hit")]):
        return ""
    event = min(traced, key=lambda event: not event.message)
    return f"the warm run traced {event.tag}: {event.message or 'AOT is off, or only its graph is stored'}"


def differences(runs: Sequence[Run], rtol: float, atol: float) -> list[Deviation]:
    """List where warm is not exactly cold, or either is not close to the reference, earliest first."""
    if len(runs) < 3:
        return []
    reference, cold, warm = runs
    found = []
    for run, against, exact in ((warm, cold, True), (cold, reference, False), (warm, reference, False)):
        for point, metric, value in _readings(run):
            expected = against.steps.get(point, {}).get(metric)
            if expected is None or repr(value) == repr(expected):
                continue
            allowed = 0 if exact or not math.isfinite(expected) else atol + rtol * abs(expected)
            if not abs(value - expected) <= allowed:
                found.append(Deviation(point, metric, run.name, value, against.name, expected))
    return sorted(found, key=lambda difference: difference.point)


def metrics_of(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(metric for run in runs for _, metric, _ in _readings(run)))


def _readings(run: Run) -> Iterator[tuple[Point, str, float]]:
    for point, values in run.steps.items():
        for metric, value in values.items():
            yield point, metric, value
