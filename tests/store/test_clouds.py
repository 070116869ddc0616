"""The clouds' remotes, against servers and stand-ins on loopback that act as their documentation says."""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from magicache.cli.doctor.checks import CHECKS
from magicache.store import counters
from magicache.store.remote.direct import DirectRemote
from tests.store.samples import KEY, loadable, noise, put
from tests.store.servers import redis_url, s3_url


class Cloud(BaseHTTPRequestHandler):
    """An empty bucket that takes one write a second to a name, as GCS does, and hands out tokens."""

    def answer(self, status, body=b""):
        self.server.requests.append((self.command, self.path, status, self.headers.get("Authorization", "")))
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.server.stalls:
            self.server.stalls.pop().wait()
        self.answer(200, b"<ListBucketResult></ListBucketResult>")

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_too_soon = time.monotonic() - self.server.written.get(self.path, -9) < 1
        if not is_too_soon:
            self.server.written[self.path] = time.monotonic()
        self.answer(429 if is_too_soon else 200)

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.answer(200, json.dumps({"access_token": "dummy-token", "expires_in": 3600}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def cloud():
    with ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as server:
        server.requests, server.written, server.url = [], {}, f"http://127.0.0.1:{server.server_port}"
        server.stalls = []  # an event for each of the next reads to wait for
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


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


@pytest.mark.parametrize("refused", ["", "hget", "hset", "lindex", "rpush", "rename", "multi", "eval"])
def test_doctor_finds_a_command_that_the_acl_refuses(machine, redis_client, redis_port, refused):
    rules = ["reset", "on", ">dummy", "~magicache:*", "+@all", "-cluster", *[f"-{refused}"] * bool(refused)]
    redis_client.execute_command("ACL", "SETUSER", "limited", *rules)
    status, message = CHECKS["remote"](machine(f"redis://limited:dummy@127.0.0.1:{redis_port}").settings)
    assert (status == "ok") == (not refused) and (refused in message.lower() or "script" in message)
    assert refused or redis_client.keys() == []
