"""Draw each metric over the steps. Needs matplotlib, the extra `plot`."""

import os
from collections.abc import Sequence

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from magicache.cli.compare.verdict import Deviation, Run, metrics_of

# Equal curves lie on each other, so each must show through the next.
_STYLES = (("0.75", "-", 6.0, ""), ("tab:blue", "-", 1.5, "o"), ("tab:orange", "--", 1.5, "x"))


def can_write(path: str) -> bool:
    return os.path.splitext(path)[1][1:].lower() in FigureCanvasBase.get_supported_filetypes()


def draw(runs: Sequence[Run], first: Deviation | None, path: str) -> None:
    metrics = metrics_of(runs)
    figure = Figure(figsize=(8, 3 * len(metrics)), layout="constrained")
    rank = first.point.rank if first else min(point.rank for run in runs for point in run.steps)
    for axes, metric in zip(figure.subplots(len(metrics), sharex=True, squeeze=False)[:, 0], metrics, strict=True):
        for run, (colour, dashes, width, marker) in zip(runs, _STYLES, strict=False):
            of_rank = {point.step: values for point, values in run.steps.items() if point.rank == rank}
            curve = {step: values[metric] for step, values in of_rank.items() if metric in values}
            marker = marker if len(curve) <= 50 else ""
            style = {"color": colour, "linestyle": dashes, "linewidth": width, "marker": marker}
            axes.plot(list(curve), list(curve.values()), label=run.name, **style)
        if first:
            axes.axvline(first.point.step, color="tab:red", linestyle=":", label="first difference")
        axes.set_ylabel(metric)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    figure.supxlabel("step" if rank < 0 else f"step (rank {rank})")
    figure.savefig(path)
