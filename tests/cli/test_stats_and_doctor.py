import errno
import fcntl
import os
import socket

import pytest

from magicache.cli.doctor.device import judge
from magicache.explain.reasons import Code
from magicache.store import Event
from tests.cli.records import data, missed
from tests.store.samples import SIGNING_KEY, files


@pytest.fixture
def used(store):
    missed(store, 1, Code.MARKS("shape", name="x"))
    for kind, tier in (("hit", "local"), ("hit", "remote"), ("graph_hit", "local"), ("timeout", "remote")):
        store.note(Event(kind, "Net", tier=tier, seconds=1.5))


def test_stats_counts_by_tier_and_cause(store, used, cli):
    counts = data(cli("stats", "--json"))
    assert counts["hits_by_tier"] == {"local": 2, "remote": 1}
    assert counts["misses_by_cause"] == {"shape": 1}
    assert (counts["timeouts"], counts["errors"], counts["saved_seconds"]) == (1, 0, 3.0)
    assert counts["size"] == sum(path.stat().st_size for path in files(store.settings.dir, "variants", "blobs"))


def test_prometheus_gets_a_type_for_every_sample(used, cli):
    lines = cli("stats", "--format", "prometheus").stdout.splitlines()
    samples = dict(line.split() for line in lines if not line.startswith("#"))
    assert samples['magicache_loads_total{tier="remote"}'] == samples['magicache_misses_total{cause="shape"}'] == "1"
    assert {name.partition("{")[0] for name in samples} == {line.split()[2] for line in lines if "# TYPE" in line}


def test_zero_starts_the_counts_anew_and_explain_still_answers(used, cli):
    assert data(cli("stats", "--zero", "--json"))["misses"] == 1
    assert data(cli("stats", "--json"))["misses"] == 0
    assert data(cli("explain", "--json"))["cause"] == "shape"


def checks(result):
    return {check["name"]: (check["status"], check["message"]) for check in data(result)["checks"]}


def test_doctor_says_where_settings_came_from_and_leaves_no_trace(cli, tmp_path):
    result = cli("doctor", "--json", max_size="5 GB")
    settings = data(result)["settings"]
    assert settings["MAGICACHE_MAX_SIZE"] == {"value": "5.0 GB", "from": "environment"}
    assert settings["MAGICACHE_MODE"] == {"value": "readwrite", "from": "default"}
    assert checks(result)["locking"][0] == checks(result)["permissions"][0] == "ok"
    assert list(tmp_path.iterdir()) == []


def test_doctor_lists_every_wrong_setting_and_an_open_folder(store, cli):
    os.makedirs(f"{store.settings.dir}/v1")
    os.chmod(store.settings.dir, 0o777)
    shown = cli("doctor", max_size="big", mode="fast", remote="/somewhere", code=1).stdout
    for cause in ("MAX_SIZE='big'", "MODE='fast'", "MAGICACHE_REMOTE holds code", "can be written by every user"):
        assert any(line.startswith("fail") and cause in line for line in shown.splitlines())


def test_doctor_warns_of_an_untested_torch_and_of_locks_that_keep_nobody_out(cli, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "3.0.0")
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)
    found = checks(cli("doctor", "--json"))
    assert found["torch"][0] == found["locking"][0] == "warn"

    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert "No locks available" in checks(cli("doctor", "--json"))["locking"][1]


def test_doctor_names_a_device_that_torch_does_not_know(cli):
    status, message = checks(cli("doctor", "--json", "--device", "cudda", code=1))["device"]
    assert status == "fail" and "device string: cudda" in message


@pytest.mark.slow
def test_doctor_stores_loads_and_compares_a_model(cli, tmp_path):
    assert checks(cli("doctor", "--json", "--device", " CPU"))["device"][0] == "ok"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("warm", "status", "words"),
    [
        ({"difference": 0.5}, "fail", "MAGICACHE_DIRECT_LOAD=off"),
        ({"difference": float("nan")}, "fail", "nan"),
        ({"stats": {"hits": 0, "errors": 0}, "log": "the reason"}, "fail", "the reason"),
        ({"imported": ["triton"]}, "warn", "not directly"),
    ],
)
def test_doctor_does_not_pass_a_wrong_or_slow_load(warm, status, words):
    good = {"difference": 0.0, "stats": {"hits": 1, "errors": 0}, "imported": []}
    verdict = judge("cuda", good, good | warm)
    assert verdict[0] == status and words in verdict[1]


def test_doctor_tries_the_remote_and_prints_no_secret(cli, remote, tmp_path):
    (tmp_path / "remote").mkdir()
    result = cli("doctor", "--json", remote=remote, signing_key=SIGNING_KEY.decode(), remote_timeout=30)
    assert "takes writes and leases" in checks(result)["remote"][1]
    assert "dummy" not in result.output


def test_doctor_gives_up_on_a_remote_that_never_answers(cli):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"redis://127.0.0.1:{silent.getsockname()[1]}"
        result = cli("doctor", "--json", remote=url, trust=1, remote_timeout="50ms", code=1)
    assert "gave no answer" in checks(result)["remote"][1]
