"""Write counts in Prometheus's text format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from magicache.errors import plain
from magicache.store.counters import stats

Sample = tuple[Mapping[str, str], float]  # labels, and a value


def metrics() -> str:
    """Return this process's counts by model and cause, as text for Prometheus."""
    return "".join(f"{line}\n" for line in of_models(stats(per_model=True)))


def of_models(models: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Yield the lines of every metric that has a `model` label."""
    rows = [({"model": tag}, counts) for tag, counts in models.items()]
    hits: list[Sample] = []
    causes: list[Sample] = []
    for model, counts in rows:
        hits += [(model | {"of": loaded}, counts[name]) for loaded, name in _HIT_COUNTS.items()]
        causes += [(model | {"cause": cause}, number) for cause, number in counts["misses_by_cause"].items()]
    yield from family("hits_total", "Whole frames, and graphs of traced frames, that a model loaded.", hits)
    yield from family("model_misses_total", "Frames of a model that were not found.", causes)
    for name, about in _OTHER_COUNTS.items():
        yield from family(f"model_{name}_total", about, [(model, counts[name]) for model, counts in rows])


def family(name: str, about: str, samples: Iterable[Sample]) -> Iterator[str]:
    """Yield the lines of one metric: its help, its type and its samples."""
    yield f"# HELP magicache_{name} {about}"
    yield f"# TYPE magicache_{name} {'counter' if name.endswith('_total') else 'gauge'}"
    for labels, value in samples:
        escaped = {label: plain(text).replace("\\", "\\\\").replace('"', '\\"') for label, text in labels.items()}
        pairs = ",".join(f'{label}="{text}"' for label, text in escaped.items())
        yield f"magicache_{name}{{{pairs}}} {value}" if pairs else f"magicache_{name} {value}"


_HIT_COUNTS = {"frame": "hits", "graph": "graph_hits"}
_OTHER_COUNTS = {
    "uncompiled_calls": "Calls of a model that ran uncompiled after a miss.",
    "fallbacks": "Frames of a model that could not be stored whole.",
    "errors": "Cache faults, by model.",
    "compile_seconds": "Time spent compiling a model.",
}
