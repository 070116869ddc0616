"""However a model is handed to `compile`, and whether its process is cold or warm, a call takes the same time."""

import functools
import json
import sys

from benchmarks.harness import TOLERANCE, Bar, Result, child, is_noisy, summary

SPREAD = 1.2
LAYERS, SEQUENCE = 4, 512
SLOWED = "slowed on purpose"


def spread(name, summaries):
    medians = [s["median"] for s in summaries]
    return Bar(name, max(medians) / min(medians), SPREAD, noisy=is_noisy(*summaries))


def main(folder, everything):
    result = Result()
    for width in (1024, 128):
        runs = {run: child("stability", width, folder=folder / str(width)) for run in ("cold", "warm")}
        times = {
            run: {n: summary([1e3 * s for s in samples]) for n, samples in facts["samples"].items()}
            for run, facts in runs.items()
        }
        for run, figures in times.items():
            result.rows += [{"case": f"width {width}, {run}, ms", "tool": name, **row} for name, row in figures.items()]
        if width != 1024:  # there to show the jitter, not to be judged
            continue
        slowed = {run: figures.pop(SLOWED) for run, figures in times.items()}
        result.bars.append(Bar("difference from eager", max(facts["difference"] for facts in runs.values()), TOLERANCE))
        result.bars.append(Bar("frames that the warm process compiled", runs["warm"]["misses"], 0))
        result.bars += [spread(f"{run}: slowest entry point over fastest", times[run].values()) for run in times]
        pairs = [
            spread("warm against cold, the worst entry point", [times[run][n] for run in times]) for n in times["warm"]
        ]
        result.bars.append(max(pairs, key=lambda bar: (bar.noisy, bar.value)))
        control = spread("", [*times["warm"].values(), slowed["warm"]])
        result.bars.append(Bar(f"the check fails with an entry point {SLOWED}", control.value, SPREAD, at_least=True))
    return result


def entry_points(layers):
    """The four ways in, for a module and for an object that is none."""
    from torch import nn

    import magicache

    compile_ = functools.partial(magicache.compile, aot=True)
    points = {}
    for kind, base, method in (("module", nn.Module, "forward"), ("object", object, "__call__")):

        def new_class(base=base, method=method):
            def run(self, x):
                return layers(x)

            # A class of its own, with code of its own, so that no entry point shares another's compiled frame.
            run.__code__ = run.__code__.replace(co_qualname=f"run_{len(points)}")
            return type("Model", (base,), {method: run})

        points[f"{kind}: class"] = compile_(new_class())()
        points[f"{kind}: instance"] = compile_(new_class()())
        points[f"{kind}: method"] = compile_(getattr(new_class()(), method))
        points[f"{kind}: function"] = functools.partial(compile_(getattr(new_class(), method)), None)
    return points


def measure(width):
    import torch
    from torch import nn

    import magicache
    from benchmarks.models import DEVICE
    from benchmarks.timing import interleaved

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    parts = (part for _ in range(LAYERS) for part in (nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()))
    layers, x = nn.Sequential(*parts).to(DEVICE), torch.randn(SEQUENCE, width, device=DEVICE)
    calls = {name: functools.partial(point, x) for name, point in entry_points(layers).items()}
    difference = torch.stack([call() - layers(x) for call in calls.values()]).abs().nan_to_num(torch.inf).max().item()
    calls[SLOWED] = lambda: (layers[:6](x), calls["module: class"]())
    samples = interleaved(calls, 30)
    print(json.dumps({"samples": samples, "difference": difference, "misses": magicache.stats()["misses"]}))


if __name__ == "__main__":
    measure(int(sys.argv[1]))
