"""Real servers on loopback, for the tests and the benchmarks."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

INSTALLED = Path(__file__).parents[2] / ".servers/env/bin"
PASSWORD = "dummy-redis-password"
S3_KEY, S3_SECRET = "dummy-access-key", "dummy-secret-key"
PORTS = {}  # of the servers that run until the tests end


class Missing(Exception):
    pass


def find(*names):
    for name in names:
        if path := shutil.which(name, path=f"{INSTALLED}{os.pathsep}{os.environ.get('PATH', '')}"):
            return path
    raise Missing(f"{' or '.join(names)} is not installed; .ci/install-servers installs it")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def until(condition, seconds=60):
    """Poll for a state that another thread or process brings about."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {seconds} s")
        time.sleep(0.01)
    return result


@contextmanager
def _running(command, folder, is_ready):
    log = Path(folder, "log")
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)

    def started():
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} ended:\n{log.read_text()[-2000:]}")
        return is_ready()

    try:
        until(started, 120)
        yield
    finally:
        process.kill()
        process.wait()


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


@contextmanager
def redis():
    """Yields the port of a server that asks for PASSWORD."""
    program, [port] = find("valkey-server", "redis-server"), free_ports(1)
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", PASSWORD]
    with tempfile.TemporaryDirectory() as folder, _running(command, folder, lambda: _listens(port)):
        yield port


@contextmanager
def redis_cluster(count):
    """Yields the port of one of so many nodes, which share the slots."""
    from redis import Redis

    program, ports = find("valkey-server", "redis-server"), free_ports(2 * count)
    with ExitStack() as stack:
        nodes = []
        for number, (port, bus) in enumerate(zip(ports[:count], ports[count:], strict=True)):
            command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", PASSWORD]
            command += ["--cluster-enabled", "yes", "--cluster-port", str(bus), "--cluster-announce-ip", "127.0.0.1"]
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            stack.enter_context(_running(command, folder, lambda port=port: _listens(port)))
            nodes.append(stack.enter_context(Redis.from_url(redis_url(port))))
            nodes[-1].execute_command(
                "CLUSTER", "ADDSLOTS", *range(number * 16384 // count, (number + 1) * 16384 // count)
            )
            nodes[-1].execute_command("CLUSTER", "MEET", "127.0.0.1", ports[0], ports[count])
        until(lambda: all(node.cluster("info")["cluster_state"] == "ok" for node in nodes))
        yield ports[0]


def redis_url(port, password=PASSWORD):
    return f"redis://:{password}@127.0.0.1:{port}/0"


def s3_url(port, prefix, secret=S3_SECRET):
    query = f"endpoint=http://127.0.0.1:{port}&region=us-east-1&access_key_id={S3_KEY}&secret_access_key={secret}"
    return f"s3://cache/{prefix}?{query}"


@contextmanager
def s3():
    """Yields the port of a server with the bucket `cache`, once it takes writes."""
    program = find("weed")
    services = [f"{name}.port{suffix}" for name in ("s3", "master", "volume", "filer") for suffix in ("", ".grpc")]
    ports = dict(zip(services, free_ports(len(services)), strict=True))
    port = ports["s3.port"]
    with tempfile.TemporaryDirectory() as folder:
        identity = {"name": "test", "credentials": [{"accessKey": S3_KEY, "secretKey": S3_SECRET}]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
        command = [
            *(program, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-s3", "-s3.ip.bind=127.0.0.1", "-s3.config=s3.json", "-s3.port.iceberg=0"),
            *(f"-s3.localSocket={folder}/s3.sock", f"-filer.localSocket={folder}/filer.sock"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"),
            *(f"-{service}={number}" for service, number in ports.items()),
        ]
        with _running(command, folder, lambda: _listens(port) and _takes_writes(port)):
            yield port


def _takes_writes(port):
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    client = S3Store(
        "cache",
        endpoint=f"http://127.0.0.1:{port}",
        region="us-east-1",
        access_key_id=S3_KEY,
        secret_access_key=S3_SECRET,
        client_options={"allow_http": True},
    )
    try:
        # The server makes a bucket at an administrator's first write, and stalls one of the next for 20 s.
        for number in range(10):
            client.put(f"ready/{number}", bytes(100_000))
    except (BaseError, OSError):
        time.sleep(0.5)
        return False
    return True


class Proxy:
    """Passes a loopback port on to another. Holds each answer back by `delay`, and all while not `flowing`."""

    def __init__(self, upstream):
        self.delay = 0.0
        self.flowing = threading.Event()
        self.flowing.set()
        self._upstream = upstream
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.port = self._sockets[0].getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._sockets[0].accept()
                server = socket.create_connection(("127.0.0.1", self._upstream))
                self._sockets += [client, server]
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, is_answer):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.flowing.wait()
                time.sleep(self.delay * is_answer)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def close(self):
        for end in self._sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
        self.flowing.set()
