"""The clouds' remotes, against servers and stand-ins on loopback that act as their documentation says."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from magicache.cli.doctor.checks import CHECKS
from magicache.store import counters
from magicache.store.remote.direct import DirectRemote
from tests.store.samples import KEY, hex32, loadable, noise, put
from tests.store.servers import redis_url, s3_url


class Cloud(BaseHTTPRequestHandler):
    """A bucket that lists nothing, takes one write a second to a name, as GCS does, and hands out tokens."""

    def answer(self, status, body=b"", generation=1):
        self.server.requests.append((self.command, self.path, status, self.headers.get("Authorization", "")))
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{generation}"')
        self.send_header("x-goog-generation", str(generation))
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_GET(self):
        if self.server.stalls:
            self.server.stalls.pop().wait()
        if "?" in self.path:
            self.answer(200, b"<ListBucketResult></ListBucketResult>")
        elif found := self.server.objects.get(self.path):
            self.answer(200, *found)
        else:
            self.answer(404)

    def do_PUT(self):
        body, server = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        time.sleep(server.write_seconds)
        with server.lock:
            _, generation = server.objects.get(self.path, (b"", 0))
            if server.is_overloaded or time.monotonic() - server.written.get(self.path, -9) < 1:
                return self.answer(429)
            if self.headers.get("x-goog-if-generation-match") not in (None, str(generation)):
                return self.answer(412)
            server.written[self.path] = time.monotonic()
            server.objects[self.path] = (body, time.time_ns()) if self.command == "PUT" else (b"", 0)
            self.answer(200, generation=server.objects[self.path][1])
            if self.command == "DELETE":
                del server.objects[self.path]

    do_HEAD, do_DELETE = do_GET, do_PUT

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.answer(200, json.dumps({"access_token": "dummy-token", "expires_in": 3600}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def cloud():
    with ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as server:
        server.requests, server.written, server.url = [], {}, f"http://127.0.0.1:{server.server_port}"
        server.objects, server.lock, server.write_seconds, server.is_overloaded = {}, threading.Lock(), 0, False
        server.stalls = []  # an event for each of the next reads to wait for
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def gcs(cloud, monkeypatch):
    """The URL of an anonymous bucket on the stand-in, which is also the machine's metadata server."""
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"):
        monkeypatch.setenv(name, cloud.url.removeprefix("http://"))
    return f"gs://cache/x?base_url={cloud.url}&skip_signature=true"


@pytest.fixture
def gcs_with_key(cloud, gcs):
    key = {"private_key": "dummy", "private_key_id": "dummy", "client_email": "dummy", "disable_oauth": True}
    return f"gs://cache/x?base_url={cloud.url}&service_account_key={quote(json.dumps(key))}"


def test_the_throttled_losers_of_a_race_wait_for_the_lease(machine, cloud, gcs_with_key, warnings):
    cloud.write_seconds, together, holders, most = 0.05, threading.Barrier(3), set(), []

    def compile_on(store):
        list(store.variants(KEY))
        together.wait()
        with store.lock(KEY, "model"):
            holders.add(store)
            time.sleep(0.5)
            most.append(len(holders))
            holders.remove(store)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(compile_on, [machine(gcs_with_key) for _ in range(3)]))
    assert most == [1, 1, 1] and counters.stats()["errors"] == 0
    assert 429 in [status for _, _, status, _ in cloud.requests]


def test_a_bucket_that_throttles_every_claim_is_waited_for_once(machine, cloud, gcs_with_key, monkeypatch, warnings):
    monkeypatch.setattr("magicache.store.remote.lease._LONGEST_THROTTLING", 1.0, raising=False)
    cloud.is_overloaded, store, claims = True, machine(gcs_with_key), []
    for key in (KEY, hex32(2)):
        with store.lock(key, "model"):
            claims.append(sum(method == "PUT" and key in path for method, path, *_ in cloud.requests))
    assert claims[0] > claims[1] > 0
    assert ["did not take a write" in warning for warning in warnings()] == [True]


@pytest.mark.parametrize("scheme", ["gs", "s3", "az"])
def test_an_anonymous_write_does_not_ask_the_machine(machine, cloud, gcs, monkeypatch, tmp_path, scheme):
    monkeypatch.setenv("HOME", str(tmp_path))
    shared = f"endpoint={cloud.url}&skip_signature=true"
    urls = {
        "gs": gcs,
        "s3": f"s3://cache/x?{shared}&metadata_endpoint={cloud.url}/machine",
        "az": f"az://cache/x?{shared}&msi_endpoint={cloud.url}/machine&account_name=dummy",
    }
    store = machine(urls[scheme])
    put(store)
    store.flush()
    assert [(method, path.startswith("/cache/")) for method, path, *_ in cloud.requests] == [("PUT", True)] * 3


@pytest.mark.parametrize("keys_in", ["environment", "profile"])
@pytest.mark.parametrize("override", ["", "AWS_REGION", "AWS_DEFAULT_REGION", "url"])
def test_the_profiles_region_counts_unless_another_is_given(machine, cloud, tmp_path, monkeypatch, keys_in, override):
    keys = "aws_access_key_id=dummy\naws_secret_access_key=dummy" if keys_in == "profile" else ""
    (tmp_path / "AWS_CONFIG_FILE").write_text(f"[default]\nregion=ap-south-1\n[profile team]\nregion=eu-west-1\n{keys}")
    monkeypatch.setenv("AWS_PROFILE", "team")
    if keys_in == "environment":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    if override.startswith("AWS_"):
        monkeypatch.setenv(override, "us-west-2")
    query = "&region=us-west-2" if override == "url" else ""
    list(machine(f"s3://cache/x?endpoint={cloud.url}&metadata_endpoint={cloud.url}{query}").variants(KEY))
    assert [signed.split("/")[2] for *_, signed in cloud.requests] == ["us-west-2" if override else "eu-west-1"]


def test_a_blob_goes_once_and_a_write_that_comes_too_soon_backs_off(machine, cloud, warnings):
    first, second = (machine(s3_url(cloud.server_port, "x"), remote_timeout=1.0) for _ in range(2))
    for number in (1, 2):
        put(first, number, contents={"kernel": b"shared"})
    first.flush()
    assert [status for method, _, status, _ in cloud.requests if method == "PUT"] == [200] * 3
    cloud.written = dict.fromkeys(cloud.written, time.monotonic() + 0.5)
    put(second, 3, contents={"kernel": b"shared"})
    second.flush()
    assert sum("variants" in path for path in cloud.written) == 3
    assert 429 in [status for _, _, status, _ in cloud.requests] and warnings() == []


@pytest.mark.parametrize("kind", ["keys", "process", "none"])
def test_aws_profiles_are_used_and_the_machine_is_not_asked(machine, cloud, tmp_path, monkeypatch, warnings, kind):
    keys = {"Version": 1, "AccessKeyId": "dummy-of-process", "SecretAccessKey": "dummy"}
    (tmp_path / "print.py").write_text(f"print({json.dumps(keys)!r})")
    (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(
        "[keys]\naws_access_key_id=dummy-of-keys\naws_secret_access_key=dummy"
    )
    process = f"credential_process={sys.executable} {tmp_path}/print.py"
    (tmp_path / "AWS_CONFIG_FILE").write_text(f"[profile none]\nregion=eu-west-1\n[profile process]\n{process}")
    monkeypatch.setenv("AWS_PROFILE", kind)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", cloud.url)
    list(machine(f"s3://cache/x?endpoint={cloud.url}&metadata_endpoint={cloud.url}").variants(KEY))
    assert [f"Credential=dummy-of-{kind}/" in signed for *_, signed in cloud.requests] == [True] * (kind != "none")
    assert ["no credentials" in warning for warning in warnings()] == [True] * (kind == "none")


def test_one_read_that_stalls_is_sent_again(machine, cloud, warnings):
    cloud.stalls.append(stall := threading.Event())
    list(machine(s3_url(cloud.server_port, "x"), remote_timeout=4.0).variants(KEY))
    assert len(cloud.requests) == 1 and warnings() == []
    stall.set()


def test_a_profiles_endpoint_and_expiry_count_and_its_process_cannot_outlast_the_budget(
    machine, cloud, tmp_path, monkeypatch, warnings
):
    (tmp_path / "print.py").write_text(
        "import json, os, time\n"
        "while os.path.exists(__file__ + '.stall'): time.sleep(0.05)\n"
        "soon = time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(time.time() + 60))\n"
        "key = f'dummy{os.getpid()}'\n"
        "print(json.dumps({'Version': 1, 'AccessKeyId': key, 'SecretAccessKey': 'dummy', 'Expiration': soon}))"
    )
    process = f"credential_process={sys.executable} {tmp_path}/print.py"
    (tmp_path / "AWS_CONFIG_FILE").write_text(f"[default]\nendpoint_url={cloud.url}\n{process}")
    monkeypatch.setenv("HTTPS_PROXY", cloud.url)  # if the profile's endpoint is ignored, nothing leaves this machine
    store = machine("s3://cache/x")
    for _ in range(2):
        list(store.variants(KEY))
    assert len({signed.partition("/")[0] for *_, signed in cloud.requests}) == 2 and warnings() == []

    (stall := tmp_path / "print.py.stall").touch()
    list(machine(f"s3://cache/x?endpoint={cloud.url}", remote_timeout=0.2).variants(KEY))
    stall.unlink()
    assert ["too slow" in warning for warning in warnings()] == [True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_gclouds_default_credentials_are_used(machine, cloud, tmp_path, monkeypatch):
    (tmp_path / "CLOUDSDK_CONFIG").mkdir()
    user = {"type": "external_account_authorized_user", "token_url": f"{cloud.url}/token", "audience": "dummy"}
    user |= dict.fromkeys(("client_id", "client_secret", "refresh_token"), "dummy")
    (tmp_path / "CLOUDSDK_CONFIG/application_default_credentials.json").write_text(json.dumps(user))
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, cloud.url.removeprefix("http://"))
    list(machine(f"gs://cache/x?base_url={cloud.url}").variants(KEY))
    assert cloud.requests[-1][::3] == ("GET", "Bearer dummy-token")


AZURE = "ACCOUNT_KEY ACCESS_KEY MASTER_KEY SAS_KEY SAS_TOKEN TOKEN SKIP_SIGNATURE USE_AZURE_CLI"


@pytest.mark.parametrize("name", [f"AZURE_{part}{name}" for name in AZURE.split() for part in ("", "STORAGE_")])
def test_no_azure_variable_leads_to_the_machines_credentials(machine, cloud, monkeypatch, name):
    monkeypatch.setenv(name, "sig=dummy" if "SAS" in name else "true")
    monkeypatch.setenv("PATH", "/nonexistent")  # no `az` of the user's
    list(
        machine(f"az://cache/x?endpoint={cloud.url}&msi_endpoint={cloud.url}/machine&account_name=dummy").variants(KEY)
    )
    assert not [path for _, path, *_ in cloud.requests if path.startswith("/machine")]
    assert cloud.requests or not name.startswith("AZURE_STORAGE_") or name.endswith(("SIGNATURE", "CLI"))


def test_a_redis_cluster_serves_every_verb(machine, cluster_port):
    writer = machine(redis_url(cluster_port))
    with writer.lock(KEY, "model"):
        variant = put(writer, contents={"large": noise(5_000_000)} | {str(n): noise(9, n) for n in range(9)})
    writer.flush()
    assert loadable(machine(redis_url(cluster_port))) == [variant]
    inventory = DirectRemote(writer.settings).inventory()
    assert ([entry.variant for entry in inventory.entries], len(inventory.blob_bytes)) == ([variant], 10)
    assert CHECKS["remote"](writer.settings)[0] == "ok" and counters.stats()["errors"] == 0


@pytest.mark.parametrize("refused", ["", "hget", "hset", "lindex", "llen", "rpush", "rename", "multi", "eval"])
def test_doctor_finds_a_command_that_the_acl_refuses(machine, redis_client, redis_port, refused):
    rules = ["reset", "on", ">dummy", "~magicache:*", "+@all", "-cluster", *[f"-{refused}"] * bool(refused)]
    redis_client.execute_command("ACL", "SETUSER", "limited", *rules)
    status, message = CHECKS["remote"](machine(f"redis://limited:dummy@127.0.0.1:{redis_port}").settings)
    assert (status == "ok") == (not refused) and (refused in message.lower() or "script" in message)
    assert refused or redis_client.keys() == []
