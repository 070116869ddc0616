"""A remote that is down, slow or refusing. benchmarks/store_outage.py measures what each costs in seconds."""

import logging
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from magicache.store import counters
from magicache.store.remote import redact
from magicache.store.remote.redis import RedisBackend
from magicache.store.remote.shared_folder import FolderBackend
from tests.store import servers
from tests.store.samples import KEY, SIGNING_KEY, files, hex32, loadable, noise, put, run, sample
from tests.store.servers import redis_url, s3_url, until


@pytest.fixture
def closed_port():
    with socket.socket() as bound:  # ours, and not listening
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@pytest.fixture
def silent_port():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        yield listening.getsockname()[1]


@pytest.fixture
def refusing_server():
    """Refuses every request, quoting it back as S3 does."""

    class Refuse(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            body = f"<?xml?><Error><Code>AccessDenied</Code>{self.headers}</Error>".encode()
            self.send_response(403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_PUT = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuse) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def work(store, count=5):
    for number in range(count):
        key = hex32(number)
        assert loadable(store, key) == []
        with store.lock(key, "model"):
            assert loadable(store, key) == []
            variant = put(store, key=key)
        assert loadable(store, key) == [variant]
    store.flush()


@pytest.mark.parametrize("url", [redis_url, lambda port: s3_url(port, "x")], ids=["redis", "s3"])
@pytest.mark.parametrize("port", ["closed_port", "silent_port"])
def test_a_dead_remote_costs_one_warning_and_one_count(machine, warnings, request, url, port):
    work(machine(url(request.getfixturevalue(port)), remote_timeout=0.2))
    [warning] = warnings()
    assert "going on with the local store" in warning
    assert counters.stats()["remote_errors"] == 1


@pytest.mark.parametrize("url", [redis_url, lambda port: s3_url(port, "x")], ids=["redis", "s3"])
def test_a_silent_remote_does_not_keep_the_process_from_ending(tmp_path, silent_port, url):
    _, errors = run("put(store)", dir=tmp_path, remote=url(silent_port), trust=1, remote_timeout=0.2)
    assert errors.count("\n") == 1
    assert "too slow" in errors


def test_slow_answers_add_up_to_an_outage(machine, proxy, warnings):
    store = machine(redis_url(proxy.port), remote_timeout=0.5)
    loadable(store)
    proxy.delay = 0.1
    work(store)
    [warning] = warnings()
    assert "too slow" in warning


def test_judging_a_variant_does_not_fetch_its_kernels_and_loading_fetches_all(machine, redis_client, redis_port):
    roles = ("checks", "frame", "graph", "kernel")
    variant = put(writer := machine(redis_url(redis_port)), contents={role: role.encode() for role in roles})
    writer.flush()
    store, fetched = machine(redis_url(redis_port)), []
    redis_client.config_resetstat()
    for role in roles:
        assert store.read(variant, role) == role.encode()
        fetched.append(redis_client.info("commandstats")["cmdstat_lindex"]["calls"])
    assert fetched == [1, 4, 4, 4]


def test_a_local_hit_does_not_ask_the_remote(machine, silent_port):
    variant = put(offline := machine(""))
    store = machine(redis_url(silent_port), dir=offline.settings.dir, remote_timeout=0.2)
    assert next(store.variants(KEY)) == variant
    assert store.read(variant, "code") == b"code 1"
    assert store.used(variant) == "local"
    assert counters.stats()["remote_errors"] == 0


def test_an_outage_during_a_load_is_a_miss_and_the_remote_is_used_again_later(machine, proxy, warnings):
    variant = put(writer := machine(redis_url(proxy.port)))
    writer.flush()
    store = machine(redis_url(proxy.port), remote_timeout=0.5)
    until(lambda: list(store.variants(KEY)))
    proxy.flowing.clear()
    with pytest.raises(OSError, match="not available"):
        store.read(variant, "code")
    proxy.flowing.set()
    assert until(lambda: loadable(store)) == [variant]
    assert len(warnings()) == 1


def test_a_process_does_not_wait_for_its_own_lease(machine, proxy):
    store = machine(redis_url(proxy.port), lock_timeout=0.05)
    with store.lock(KEY, "model"):
        proxy.flowing.clear()
        first = put(store, 1)
    with store.lock(KEY, "model"):
        proxy.flowing.set()
        second = put(store, 2)
    store.flush()
    with (other := machine(redis_url(proxy.port), lock_timeout=0.05)).lock(KEY, "model"):
        assert loadable(other) == [first, second]
    assert counters.stats()["timeouts"] == 0


def test_a_claim_that_stalls_behind_a_rival_is_no_outage(machine, tmp_path, monkeypatch, warnings):
    swap, answer = FolderBackend.swap, threading.Event()

    def lose_slowly(backend, name, old, new, seconds):
        swap(backend, name, None, b"token 0 60 a rival", seconds)
        answer.wait()
        return False

    monkeypatch.setattr(FolderBackend, "swap", lose_slowly)
    with machine(f"file://{tmp_path}/remote", remote_timeout=0.6, lock_timeout=0.8).lock(KEY, "model"):
        answer.set()
    [warning] = warnings()
    assert "MAGICACHE_LOCK_TIMEOUT" in warning


def test_a_full_server_still_serves_hits(machine, redis_client, redis_port, warnings):
    variant = put(writer := machine(redis_url(redis_port)))
    writer.flush()
    redis_client.config_set("maxmemory", 1)
    try:
        work(store := machine(redis_url(redis_port)), count=2)
        redis_client.config_resetstat()
        assert loadable(store) == [variant]
        assert "cmdstat_multi" not in redis_client.info("commandstats")  # Redis up to 7.2 refuses those when full
    finally:
        redis_client.config_set("maxmemory", 0)
    [warning] = warnings()
    assert "did not take a write" in warning
    assert redis_client.exists(f"magicache:v1/variants/{hex32(0)}") == 0


def test_a_large_blob_is_one_redis_key_of_small_parts(machine, redis_client, redis_port):
    put(store := machine(redis_url(redis_port)), contents={"large": noise(7_000_000)})
    store.flush()
    [name] = redis_client.keys("magicache:v1/[bt]*")
    assert redis_client.ttl(name) == -1
    assert max(map(len, redis_client.lrange(name, 0, -1))) == 2 << 20


@pytest.mark.parametrize("fatal", [MemoryError, AssertionError])
def test_fatal_errors_cross_from_the_clients_thread(machine, closed_port, monkeypatch, fatal):
    def fail(*arguments):
        raise fatal

    monkeypatch.setattr(RedisBackend, "ids", fail)
    with pytest.raises(fatal):
        list(machine(redis_url(closed_port)).variants(KEY))


def assert_told_without(secrets, store, caplog, cause):
    caplog.set_level(logging.DEBUG, "magicache")
    work(store, count=1)
    assert cause in caplog.text
    said = (caplog.text + repr(store.settings)).encode() + b"".join(map(Path.read_bytes, files(store.settings.dir)))
    assert [secret for secret in (*secrets, SIGNING_KEY.decode()) if secret.encode() in said] == []


def test_a_wrong_password_is_told_and_not_shown(machine, redis_port, caplog):
    assert_told_without(["dummy-wrong"], machine(redis_url(redis_port, "dummy-wrong")), caplog, "password")


@pytest.mark.slow
def test_a_wrong_s3_secret_is_told_and_not_shown(machine, s3_port, caplog):
    store = machine(s3_url(s3_port, "x", secret="dummy-wrong"))
    assert_told_without(["dummy-wrong", servers.S3_KEY], store, caplog, "403")


def test_credentials_that_s3_quotes_back_are_not_shown(machine, refusing_server, caplog, monkeypatch):
    secrets = {"AWS_ACCESS_KEY_ID": "dummy-id", "AWS_SECRET_ACCESS_KEY": "dummy-key", "AWS_SESSION_TOKEN": "dummy-pass"}
    for name, value in (secrets | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{refusing_server.server_port}"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{refusing_server.server_port}")
    store = machine(f"s3://cache/x?endpoint=http://127.0.0.1:{refusing_server.server_port}")
    assert_told_without(secrets.values(), store, caplog, "AccessDenied")


def test_an_azure_signature_in_the_url_is_not_shown(machine, refusing_server, caplog):
    address = f"http://127.0.0.1:{refusing_server.server_port}"
    query = f"endpoint={address}&msi_endpoint={address}&account_name=dummy&sas_key=sig%3Ddummy-signature"
    assert_told_without(["dummy-signature"], machine(f"az://cache/x?{query}"), caplog, "403")
    assert "sig=dummy-signature" in refusing_server.paths[0]


@pytest.mark.parametrize("allowed", [False, True])
def test_the_machine_is_asked_for_credentials_only_if_allowed(machine, refusing_server, warnings, allowed):
    address = f"http://127.0.0.1:{refusing_server.server_port}"
    store = machine(f"s3://cache/x?endpoint={address}&metadata_endpoint={address}", instance_credentials=allowed)
    assert store.publish(*sample())
    store.flush()
    assert bool(refusing_server.paths) == allowed
    assert ("MAGICACHE_INSTANCE_CREDENTIALS" in warnings()[0]) != allowed


def test_an_error_that_quotes_the_url_loses_its_secrets():
    url = "redis://user:p%40ss@127.0.0.1:1/0?ssl_password=phrase"
    assert redact.public_url(url) == "redis://127.0.0.1:1/0"
    assert redact.describe(OSError(f"{url} refused p@ss, phrase"), url) == "redis://127.0.0.1:1/0 refused ***, ***"
