"""A job with DTensors: how often it traces, how soon a warm rank has its first step, and what grows with its size."""

import json
import os
import re
import statistics
import sys

from benchmarks.harness import ROOT, TOLERANCE, Bar, Result, run, summary
from magicache.config import Settings
from magicache.store import open_store
from tests.support.project import FORKED, torchrun

MODES = """simple-fsdp simple-replicate simple-hsdp full-dtensor ddp fsdp2 fsdp2-hsdp tensor tensor-fsdp2 expert"""
RANK = ROOT / "benchmarks/job_rank.py"
ROUNDS, SMALL, LARGE = 5, 8, 8192
SETTINGS = {"MAGI_COMPILE_AOT": 1, "GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_COMPILE_THREADS": 1}
SETTINGS["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "examples")])  # `--run-path` adds no script's folder


def on_ranks(count):
    return [*torchrun(count), FORKED, "--run-path"]


def remote_in(folder):
    return {"MAGICACHE_REMOTE": f"file://{folder}/remote", "MAGICACHE_SIGNING_KEY": "the-key-of-a-benchmark"}


def reports(arguments, folder, **settings):
    output = run(arguments, folder, **SETTINGS | settings)
    return [json.loads(line[7:]) for line in output.splitlines() if line.startswith("REPORT ")]


def stored_graphs(store_folder):
    """Return the code of each stored frame's graphs, without the names of groups."""
    store = open_store(Settings.from_environment().replace(dir=str(store_folder)))
    keys = (path.name for path in (store_folder / "v1/variants").iterdir())
    frames = [variant for key in keys for variant in store.variants(key) if variant.is_frame]
    summaries = [json.loads(store.read(frame, "summary")) for frame in frames if "summary" in frame.blobs]
    rows = ([node["code"] for graph in each.values() for node in graph["nodes"]] for each in summaries)
    return [re.sub(r"'\d+'", "group", "\n".join(lines)) for lines in rows]


def traces(result, folder, mode):
    """Train cold on 4 ranks. Then build on one machine, and train on two new nodes where nothing may be traced."""
    flags = ["--parallel", mode, "--backend", "aot_eager", "--steps", "3", "--layers", "1"]
    train = [*on_ranks(4), ROOT / "examples/train.py", *flags]
    cold = run(train, folder / "cold", **SETTINGS)
    graphs = stored_graphs(folder / "cold/store")
    remote = remote_in(folder)
    build = ["-m", "magicache", "run", "--without-weights", "cpu", "--world-size", "4", "--", sys.executable]
    run([*build, *train], folder / "build", **SETTINGS, **remote)
    on_nodes = [*on_ranks(4), ROOT / "benchmarks/job_on_nodes.py", *flags]
    warm = run(on_nodes, folder / "job", **SETTINGS, **remote)
    events = [path.read_text() for path in folder.glob("job/store-of-node-*/v1/events/*")]
    misses = sum('"kind": "miss"' in event for event in events)
    steps = [re.findall(r"step: .* grad_norm: \S+", output) for output in (cold, warm)]
    facts = {"cold": len(graphs), "distinct graphs": len(set(graphs)), "after a build": misses}
    result.rows.append({"case": "traces on 4 ranks", "mode": mode, **facts})
    result.bars += [
        Bar(f"{mode}: traces for each distinct graph", len(graphs) / len(set(graphs)), 1),
        Bar(f"{mode}: traces after a build", misses, 0),
        Bar(f"{mode}: hits after a build", sum('"kind": "hit"' in event for event in events), 4, at_least=True),
        Bar(f"{mode}: steps that are equal bit for bit", sum(map(str.__eq__, *steps)), 3, at_least=True),
    ]


def first_step(result, folder, blocks):
    """Time the slower of 2 gloo ranks."""
    samples = {tool: [] for tool in ("eager", "magicache", "torch_compile")}
    for round_ in range(ROUNDS + 1):
        for tool, taken in samples.items():
            if tool != "torch_compile" or round_ <= 2:
                taken.append(reports([*on_ranks(2), RANK, tool, blocks], folder))
    warm = {tool: taken[1:] for tool, taken in samples.items()}
    seconds = {tool: statistics.median(max(r["seconds"] for r in job) for job in jobs) for tool, jobs in warm.items()}
    result.rows += [{"case": f"first step, {blocks} blocks", "tool": t, "seconds": s} for t, s in seconds.items()]
    losses = {tool: jobs[0][0]["loss"] for tool, jobs in warm.items()}
    result.bars += [
        Bar(f"{blocks} blocks: warm first step, times eager's", seconds["magicache"] / seconds["eager"], 1),
        Bar(f"{blocks} blocks: warm traces", sum(rank["traced"] for job in warm["magicache"] for rank in job), 0),
        Bar(f"{blocks} blocks: difference from eager", abs(losses["magicache"] / losses["eager"] - 1), TOLERANCE),
    ]


def later_steps(result, folder):
    samples = reports([*on_ranks(2), RANK, "later", 12], folder)[0]["samples"]
    times = {tool: summary([1e6 * seconds for seconds in taken]) for tool, taken in samples.items()}
    result.rows += [{"case": "later steps, µs", "tool": tool, **figures} for tool, figures in times.items()]
    ratio = summary(
        [ours / theirs for ours, theirs in zip(samples["magicache"], samples["torch_compile"], strict=True)]
    )
    is_undecided = ratio["low"] <= 1 < ratio["high"]
    result.bars.append(Bar("later steps, times torch.compile's", ratio["median"], 1, noisy=is_undecided))


def growth(result, folder):
    """Compare a job of 8 with one of 8,192, on the fake group. Rank 0 compiles, and the last rank loads."""
    remote = remote_in(folder)
    figures = {world: {} for world in (SMALL, LARGE)}
    for world, found in figures.items():
        own = {"MAGICACHE_DIR": folder / f"store-{world}"}
        reports([RANK, "magicache", 12, world, 0], folder, **remote, **own)
        found["bytes"] = sum(path.stat().st_size for path in own["MAGICACHE_DIR"].rglob("*") if path.is_file())
        new_node = {"MAGICACHE_DIR": folder / f"new-{world}"}
        [fetched] = reports([RANK, "requests", 12, world, world - 1], folder, **remote, **new_node)
        found["remote requests"] = fetched["requests"]["remote"]
    hits = {world: [] for world in figures}
    for _ in range(ROUNDS):
        for world, taken in hits.items():
            taken += reports([RANK, "magicache", 12, world, world - 1], folder, MAGICACHE_DIR=folder / f"store-{world}")
    for world, found in figures.items():
        found["hit"] = statistics.median(report["seconds"] for report in hits[world])
        result.rows.append({"case": "size of the job", "ranks": world, **found})
    for name, limit in {"bytes": 1.2, "hit": 1.2, "remote requests": 1}.items():
        result.bars.append(
            Bar(f"{name}, at {LARGE} ranks against {SMALL}", figures[LARGE][name] / figures[SMALL][name], limit)
        )
    result.bars.append(Bar("traces of the last rank", sum(r["traced"] for taken in hits.values() for r in taken), 0))


def store_requests(result, folder):
    """Count a warm rank's requests to the TCPStore, which needs real ranks. It polls for as long as another is late."""
    for count in (2, 4):
        jobs = [reports([*on_ranks(count), RANK, "requests", 2], folder) for _ in range(2)]
        requests = [rank["requests"]["store"] for rank in jobs[1]]
        result.rows.append(
            {"case": "requests to the TCPStore", "ranks": count, "fewest": min(requests), "most": max(requests)}
        )


def main(folder, everything):
    result = Result()
    for blocks in (12, 80):
        first_step(result, folder / "start", blocks)
    later_steps(result, folder / "start")
    growth(result, folder / "growth")
    store_requests(result, folder / "requests")
    for mode in MODES.split():
        traces(result, folder / mode, mode)
    return result
