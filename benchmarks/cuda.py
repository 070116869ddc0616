"""On a GPU, or under the tests' double of one: the first result of a warm process, and the cost of later calls."""

import importlib.util
import statistics
import sys

from benchmarks import edit, start, steady
from benchmarks.harness import IS_DOUBLE, TOLERANCE, Bar, Result

CASES = [("plain", 12, "inference"), ("llama", 12, "inference"), ("plain", 12, "training")]
CASES += [("decoder", 12, "inference"), ("decoder", 12, "training")]  # with CUDA graphs
ROUNDS, SPEED_UP = 5, 20


def warm_starts(case, folder):
    """Samples by tool. magicache starts on a new machine, with no C compiler; torch.compile has its caches."""
    for tool in ("torch_compile", "magicache"):
        start.measure(tool, case, folder, TRITON_CACHE_DIR=folder / "triton")
    samples = {"eager": [], "magicache": [], "torch_compile": []}
    for turn in range(ROUNDS):
        samples["eager"].append(start.measure("eager", case, folder))
        samples["magicache"].append(start.on_new_machine("magicache", case, folder))
        if turn % 2 == 0:
            samples["torch_compile"].append(
                start.measure("torch_compile", case, folder, TRITON_CACHE_DIR=folder / "triton")
            )
    return samples


def main(folder, everything):
    result = Result()
    for case in CASES:
        title, place = "{}, {} layers, {}".format(*case), folder / "-".join(map(str, case))
        if case[0] == "llama" and not importlib.util.find_spec("transformers"):
            print(f"left out: {title}, as transformers is not installed", flush=True)
            continue
        print(f"starting {title} ...", file=sys.stderr, flush=True)
        samples = warm_starts(case, place)
        seconds = {tool: statistics.median(run["seconds"] for run in runs) for tool, runs in samples.items()}
        result.rows += [
            {"case": f"{title}, first result", "tool": tool, "seconds": value, "times eager": value / seconds["eager"]}
            for tool, value in seconds.items()
        ]
        ours = samples["magicache"]
        memory = {tool: max(run["gpu_bytes"] for run in runs) for tool, runs in samples.items()}
        result.bars += [
            Bar(f"{title}: times faster to start", seconds["torch_compile"] / seconds["magicache"], SPEED_UP, True),
            Bar(f"{title}: peak of the GPU's memory, over torch's", memory["magicache"] / memory["torch_compile"], 1),
            Bar(f"{title}: hits that traced", sum(run["traced"] for run in ours), 0),
        ]
        if not IS_DOUBLE:
            result.bars.append(Bar(f"{title}: difference from eager", max(r["difference"] for r in ours), TOLERANCE))
        caches = {
            "MAGICACHE_DIR": place / "magicache/store",
            "TORCHINDUCTOR_CACHE_DIR": place / "torch_compile/torch",
            "TRITON_CACHE_DIR": place / "triton",
        }
        steady.compare(result, f"{title}, later calls", case[0], case[2], place, **caches)
    for task in ("inference", "training"):
        edit.Bench(folder, result, task, 12, "pieces", "plain").later("both")
    return result
