import itertools
import logging
import os
import uuid
from collections import Counter
from contextlib import ExitStack

import pytest

from magicache import errors
from magicache.config import Settings
from magicache.store import Store, counters
from tests.store import servers
from tests.store.samples import SIGNING_KEY


@pytest.fixture(autouse=True)
def _fresh_report(monkeypatch, tmp_path):
    monkeypatch.setattr(errors, "_warned", {})
    monkeypatch.setattr(errors, "_repeats", Counter())
    monkeypatch.setattr(counters, "_of_this_process", {})
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")):
            monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "CLOUDSDK_CONFIG"):  # not the user's own
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def new_store(tmp_path):
    """Opens the test's store as a new process would."""
    opened = []

    def open_(**settings):
        opened.append(Store(Settings(**{"dir": str(tmp_path / "store")} | settings)))
        return opened[-1]

    yield open_
    for store in opened:
        store.close()


@pytest.fixture
def store(new_store):
    return new_store()


def _start(server, add_cleanup):
    stack = ExitStack()
    add_cleanup(stack.close)
    try:
        return stack.enter_context(server())
    except servers.Missing as missing:
        (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(str(missing))


def _shared(server, config):
    """One server for tests/store and tests/cli, which each have their own copy of a session's fixture."""
    if server not in servers.PORTS:
        servers.PORTS[server] = _start(server, config.add_cleanup)
    return servers.PORTS[server]


@pytest.fixture(scope="session")
def redis_port(pytestconfig):
    return _shared(servers.redis, pytestconfig)


@pytest.fixture(params=[1, 3], ids=["one node", "three nodes"])
def cluster_port(request):
    return _start(lambda: servers.redis_cluster(request.param), request.addfinalizer)


@pytest.fixture(scope="session")
def s3_port(pytestconfig):
    return _shared(servers.s3, pytestconfig)


@pytest.fixture
def redis_client(redis_port):
    import redis

    with redis.Redis.from_url(servers.redis_url(redis_port), socket_timeout=60) as client:
        client.flushall()
        yield client


@pytest.fixture
def proxy(redis_port, redis_client):
    proxy = servers.Proxy(redis_port)
    yield proxy
    proxy.close()


@pytest.fixture(params=["folder", "redis", pytest.param("s3", marks=pytest.mark.slow)])
def remote(request, tmp_path):
    """The URL of an empty remote, on each engine."""
    if request.param == "folder":
        return f"file://{tmp_path}/remote"
    if request.param == "redis":
        request.getfixturevalue("redis_client")
        return servers.redis_url(request.getfixturevalue("redis_port"))
    return servers.s3_url(request.getfixturevalue("s3_port"), uuid.uuid4().hex)


@pytest.fixture
def machine(new_store, tmp_path):
    """Opens a store with an empty local folder. Its patience keeps a busy test machine from looking like an outage."""
    numbers = itertools.count()

    def open_(remote, **settings):
        defaults = {"dir": str(tmp_path / f"machine{next(numbers)}"), "signing_keys": (SIGNING_KEY,)}
        return new_store(remote=remote, **defaults | {"remote_timeout": 30.0} | settings)

    return open_
