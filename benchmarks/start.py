"""Seconds from a built model to its first result, in new processes: cold, warm and on a new machine."""

import compileall
import importlib.util
import shutil
import statistics
import sys
import time

from benchmarks.harness import ROOT, TOLERANCE, Bar, Failed, Result, child

TORCH_TOOLS = ["torch_compile", "cache_artifacts", "aot_compile", "precompile"]
AOTI = ["aoti_load_package", "aoti_loader"]  # two ways to load what AOTInductor built; it cannot train
ROUNDS = 5
# The first result is held against eager's and AOTInductor's only here. On a small model it is mostly our import.
LARGE = ("llama", 80, "inference")
# Model, layers, task, and the speed-up over the best of TORCH_TOOLS that is asked of it.
USUAL = [("plain", 12, "inference", 50), ("llama", 12, "inference", 50), ("plain", 12, "training", 30), (*LARGE, None)]
MORE = [("llama", 12, "training", None), ("diffusion", 12, "inference", None)]


def measure(tool, case, folder, **settings):
    started = time.time()
    facts = child("first_result", tool, *case, folder=folder / tool, **settings)
    return facts | {"process_seconds": facts["finished_at"] - started}


def first_runs(case, folder):
    """Cold samples by tool, and the tools that fail on this case. Later tools reuse torch.compile's kernels."""
    cold = {tool: [measure(tool, case, folder)] for tool in ("torch_compile", "magicache")}
    failed = {}
    for tool in TORCH_TOOLS[1:]:
        try:
            if tool == "precompile" and not importlib.util.find_spec("torch.compiler.precompile"):
                raise Failed("this torch release does not have it")
            shutil.copytree(folder / "torch_compile", folder / tool, symlinks=True)
            for _ in ("saves", "loads"):
                measure(tool, case, folder)
        except Failed as error:
            failed[tool] = str(error)[:120]
    try:
        if case[2] == "training":
            raise Failed("it has no backward")
        measure(AOTI[0], case, folder)
        shutil.copytree(folder / AOTI[0], folder / AOTI[1], symlinks=True)
    except Failed as error:
        failed |= dict.fromkeys(AOTI, str(error)[:120])
    return cold, failed


def on_new_machine(tool, case, folder):
    """torch's cache is empty. magicache has no C++ compiler either, which torch's tools could not do without."""
    shutil.rmtree(empty := folder / "empty", ignore_errors=True)
    return measure(
        tool, case, folder, TORCHINDUCTOR_CACHE_DIR=empty, **({"PATH": "/nonexistent"} if tool == "magicache" else {})
    )


def run_case(case, folder, judged):
    cold, failed = first_runs(case, folder)
    tools = ["eager", *(tool for tool in TORCH_TOOLS + AOTI if tool not in failed), "magicache"]
    samples = {(tool, "cold"): runs for tool, runs in cold.items()}
    for turn in range(ROUNDS):
        # A start costs torch seconds, and on a new machine a build of its kernels, so it gets fewer turns.
        is_middle = turn == ROUNDS // 2
        torchs_turn = turn % 2 == 0 if judged else is_middle
        for tool in (tool for tool in tools if torchs_turn or tool not in (*TORCH_TOOLS, AOTI[0])):
            samples.setdefault((tool, "warm"), []).append(measure(tool, case, folder))
            # For torch.compile, a new machine is its cold run.
            if tool == "magicache" or (is_middle and tool in TORCH_TOOLS[1:]):
                samples.setdefault((tool, "new machine"), []).append(on_new_machine(tool, case, folder))
    title = f"{case[0]}, {case[1]} layers, {case[2]}"
    rows = [
        {
            "case": title,
            "tool": tool,
            "run": run,
            **{name: statistics.median(s[name] for s in runs) for name in ("seconds", "process_seconds", "peak_mb")},
            "difference": max(s["difference"] for s in runs),
            "traced": any(s["traced"] for s in runs),
            "imported": any(s["imported"] for s in runs),
        }
        for (tool, run), runs in sorted(samples.items(), key=lambda item: tools.index(item[0][0]))
    ]
    return rows + [{"case": title, "tool": tool, "run": f"fails: {why}"} for tool, why in failed.items()]


def judge(rows, case, speed_up):
    title, by = rows[0]["case"], {(row["tool"], row["run"]): row for row in rows if "seconds" in row}
    ours = [by["magicache", run] for run in ("warm", "new machine")]
    best = min(row["seconds"] for (tool, run), row in by.items() if tool in TORCH_TOOLS and run == "warm")
    bars = [Bar(f"{title}: difference from eager", max(row["difference"] for row in by.values()), TOLERANCE)]
    bars.append(Bar(f"{title}: hits that traced", sum(row["traced"] for row in ours), 0))
    for row in ours if speed_up else ():
        bars.append(
            Bar(f"{title}: {row['run']}, times faster than torch.compile", best / row["seconds"], speed_up, True)
        )
    warm, eager = ours[0], by["eager", "warm"]
    bars.append(Bar(f"{title}: whole process, times eager's", warm["process_seconds"] / eager["process_seconds"], 1.2))
    if case == LARGE:
        bars.append(Bar(f"{title}: warm, times eager's", warm["seconds"] / eager["seconds"], 2))
        for tool in (tool for tool in AOTI if (tool, "warm") in by):
            faster = by[tool, "warm"]["seconds"] / warm["seconds"]
            bars.append(Bar(f"{title}: warm, times faster than {tool}", faster, 1.5, True))
    if case[0] == "plain":
        bars.append(Bar(f"{title}: hits that imported the compiler", sum(row["imported"] for row in ours), 0))
    if case == ("plain", 12, "inference"):
        bars.append(Bar(f"{title}: peak MB above eager", warm["peak_mb"] - eager["peak_mb"], 30))
    return bars


def main(folder, everything):
    # An installed package has its bytecode. No timed process is to compile a module that only a hit imports.
    compileall.compile_dir(ROOT / "magicache", quiet=1)
    measure("magicache", ("two_ops", 1, "inference"), folder / "first")  # torch precompiles its C++ headers once
    result, warm, cold = Result(), {}, {"magicache": 0.0, "torch_compile": 0.0}
    for *case, speed_up in USUAL + MORE if everything else USUAL:
        print("starting {}, {} layers, {} ...".format(*case), file=sys.stderr, flush=True)
        rows = run_case(case := tuple(case), folder / "-".join(map(str, case)), judged=bool(speed_up))
        result.rows += rows
        result.bars += judge(rows, case, speed_up)
        warm[case] = next(row["seconds"] for row in rows if (row["tool"], row["run"]) == ("magicache", "warm"))
        for row in (row for row in rows if row["run"] == "cold"):
            cold[row["tool"]] += row["seconds"]
    result.bars.append(Bar("cold, all cases: times torch.compile's", cold["magicache"] / cold["torch_compile"], 1.1))
    growth = warm[LARGE] / warm["llama", 12, "inference"]
    result.bars.append(Bar("warm at 80 layers: times that at 12", growth, 80 / 12))
    return result
