"""Run the benchmarks. The exit status is 1 if a bar is missed, or a run is too noisy to judge."""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    age,
    background,
    blocks,
    cuda,
    edit,
    harness,
    job,
    overhead,
    report,
    stability,
    start,
    steady,
    throughput,
    titan,
)

USUAL = {"start": start, "steady": steady, "stability": stability, "throughput": throughput}
OF_EDITS = {"edit": edit, "blocks": blocks, "overhead": overhead}
SUITES = USUAL | OF_EDITS | {"age": age, "background": background, "cuda": cuda, "titan": titan, "job": job}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; the first four by default")
    parser.add_argument("--all", action="store_true", help="also start Llama training and a diffusion model")
    parser.add_argument(
        "--gpu", action="store_true", help="fail if there is no GPU, where the default is to use the CPU"
    )
    parser.add_argument("--out", type=Path, default=harness.ROOT / "benchmarks/results", help="for JSON and plots")
    flags = parser.parse_args()
    machine = harness.machine()
    if unknown := set(flags.suites) - SUITES.keys():
        parser.error(f"no suite is called {unknown.pop()}")
    if (flags.gpu or "cuda" in flags.suites) and not machine["gpu"]:
        parser.error("torch sees no CUDA device")
    print(", ".join(f"{name} {value}" for name, value in machine.items() if value), flush=True)
    flags.out.mkdir(parents=True, exist_ok=True)
    verdicts = []
    for name in flags.suites or USUAL:
        with tempfile.TemporaryDirectory() as scratch:
            result = SUITES[name].main(Path(scratch), flags.all)
        bars = [dataclasses.asdict(bar) | {"verdict": bar.verdict} for bar in result.bars]
        (flags.out / f"{name}.json").write_text(
            json.dumps({"machine": machine, "rows": result.rows, "bars": bars}, indent=1)
        )
        report.show(name, result)
        report.plot(name, result, flags.out / f"{name}.png")
        verdicts += [bar.verdict for bar in result.bars]
        sys.stdout.flush()
    return int(any(verdict != "met" for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
