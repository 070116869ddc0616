"""Do cold machines that share a remote compile once? `python -m benchmarks.fleet [ENGINE ...]`

Starts processes with a local store and torch cache folders of their own, and lets them call the same
model at the same moment. One more starts afterwards, as a machine that joins later does.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tests.store import servers
from tests.store.samples import SIGNING_KEY, environment, finish

MACHINE = """
import json, sys, time
import torch
import magicache

torch.manual_seed(0)
torch.set_grad_enabled(False)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64), torch.nn.Linear(64, 8))
x = torch.randn(4, 64)
expected = model(x)

@magicache.compile(backend=sys.argv[1])
def predict(x):
    return model(x).softmax(-1)

print("ready", flush=True)
sys.stdin.readline()
began = time.perf_counter()
result = predict(x)
seconds = time.perf_counter() - began
torch.testing.assert_close(result, expected.softmax(-1))
print(json.dumps(magicache.stats() | {"seconds": seconds}))
"""


@contextmanager
def serve(engine: str, folder: str) -> Iterator[str]:
    if engine == "folder":
        yield f"file://{folder}/remote"
    elif engine == "redis":
        with servers.redis() as port:
            yield servers.redis_url(port)
    else:
        with servers.s3() as port:
            yield servers.s3_url(port, "fleet")


def race(count: int, remote: str, folder: str, backend: str) -> list[dict[str, Any]]:
    script = Path(folder, "machine.py")
    script.write_text(MACHINE)
    machines = []
    for _ in range(count):
        own = tempfile.mkdtemp(dir=folder)
        env = environment(dir=f"{own}/store", remote=remote, signing_key=SIGNING_KEY.decode())
        env |= {"MAGI_COMPILE_AOT": "1", "TORCHINDUCTOR_CACHE_DIR": f"{own}/torch", "OMP_NUM_THREADS": "1"}
        pipe = subprocess.PIPE
        command = [sys.executable, str(script), backend]
        machines.append(subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=pipe, text=True))
    try:
        for machine in machines:
            assert machine.stdout and machine.stdout.readline() == "ready\n", finish(machine)
        for machine in machines:
            print(file=machine.stdin, flush=True)
        outputs = [finish(machine) for machine in machines]
    finally:
        for machine in machines:
            machine.kill()
    sys.stderr.writelines(errors for _, errors in outputs)
    return [json.loads(output) for output, _ in outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engines", nargs="*", metavar="ENGINE", help="folder, redis or s3; all by default")
    parser.add_argument("--machines", type=int, default=8)
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()
    if unknown := set(options.engines) - {"folder", "redis", "s3"}:
        parser.error(f"unknown engine {min(unknown)}: choose from folder, redis and s3")

    print("engine  compiled  remote hits  errors  first result  last result  later machine")
    held = True
    for engine in options.engines or ("folder", "redis", "s3"):
        with tempfile.TemporaryDirectory() as folder, serve(engine, folder) as remote:
            fleet = race(options.machines, remote, folder, options.backend)
            [later] = race(1, remote, folder, options.backend)
        compiled = sum(bool(machine["misses"]) for machine in fleet)
        hits = sum(bool(machine["remote_hits"]) for machine in fleet)
        errors = sum(machine["errors"] + machine["timeouts"] for machine in [*fleet, later])
        seconds = sorted(machine["seconds"] for machine in fleet)
        times = f"{seconds[0]:>12.2f} s{seconds[-1]:>11.2f} s{later['seconds']:>13.3f} s"
        print(f"{engine:<6}{compiled:>10}{hits:>13}{errors:>8}{times}", flush=True)
        held &= (compiled, hits, later["misses"]) == (1, options.machines - 1, 0)
    sys.exit(not held)


if __name__ == "__main__":
    main()
