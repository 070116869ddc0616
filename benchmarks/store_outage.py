"""What does a broken remote cost a process? `python -m benchmarks.store_outage`

Times a whole process that misses, locks and publishes 50 keys, exit included, with the default
MAGICACHE_REMOTE_TIMEOUT, and takes off the time of the same process without a remote.
"""

import socket
import statistics
import sys
import tempfile
import time

from tests.store import servers
from tests.store.samples import run

WORK = """
for number in range(50):
    loadable(store, hex32(number))
    with store.lock(hex32(number), "model"):
        loadable(store, hex32(number))
        put(store, key=hex32(number))
"""


def measure(remote: str) -> tuple[float, int]:
    seconds, warnings = [], []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            _, errors = run(WORK, dir=folder, remote=remote, trust=1)
            seconds.append(time.perf_counter() - began)
            warnings.append(errors.count("\n"))
    return statistics.median(seconds), max(warnings)


def main() -> None:
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent, servers.redis() as port:
        closed.bind(("127.0.0.1", 0))
        slow = servers.Proxy(port)
        slow.delay = 0.3
        cases = {
            "Redis, connection refused": servers.redis_url(closed.getsockname()[1]),
            "Redis, wrong password": servers.redis_url(port, "dummy-wrong"),
            "Redis, 0.3 s an answer": servers.redis_url(slow.port),
            "Redis, never answers": servers.redis_url(silent.getsockname()[1]),
            "S3, connection refused": servers.s3_url(closed.getsockname()[1], "x"),
            "S3, never answers": servers.s3_url(silent.getsockname()[1], "x"),
        }
        baseline, _ = measure("")
        held = True
        for name, remote in cases.items():
            seconds, warnings = measure(remote)
            print(f"{name:<28}{seconds - baseline:5.2f} s more, {warnings} warning")
            held &= seconds - baseline <= 2 and warnings == 1
        slow.close()
    sys.exit(not held)


if __name__ == "__main__":
    main()
