"""export, import, push and pull."""

import pytest

from magicache.store import Store
from tests.cli.records import data, frame, ids, snapshot
from tests.store import servers
from tests.store.samples import SIGNING_KEY, blob_path, files, loadable, noise

KEY = SIGNING_KEY.decode()


def test_a_bundle_carries_the_chosen_frames_with_their_graphs(store, cli, tmp_path):
    chosen, _ = frame(store, 1), frame(store, 2)
    bundle, other = tmp_path / "net.bundle", tmp_path / "other"
    assert data(cli("export", bundle, chosen.public_id[:8], "--json"))["variants"] == 1
    cli("import", bundle, dir=other)
    assert ids(cli, dir=other) == {chosen.public_id}
    assert len(files(other, "variants")) == 2
    cli("import", "-", input=cli("export", "-").stdout_bytes, dir=other)
    assert ids(cli, dir=other) == ids(cli)


@pytest.mark.parametrize(
    "spoil, settings, cause",
    [(lambda whole: whole[:-50], {}, "cut short"), (lambda whole: whole, {"signing_key": KEY}, "not signed")],
)
def test_a_bad_bundle_is_one_line_and_changes_nothing(store, cli, tmp_path, spoil, settings, cause):
    frame(store, 1), frame(store, 2)
    bundle = tmp_path / "net.bundle"
    bundle.write_bytes(spoil(cli("export", "-").stdout_bytes))
    before = snapshot(tmp_path)
    [line] = cli("import", bundle, dir=tmp_path / "other", code=4, **settings).stderr.splitlines()
    assert cause in line and "nothing was imported" in line
    assert snapshot(tmp_path) == before


def test_export_replaces_only_a_bundle_and_only_with_a_whole_one(store, cli, tmp_path):
    variant = frame(store)
    (tmp_path / "train.py").write_text("precious")
    cli("export", tmp_path / "net.bundle")
    blob_path(store, variant.blobs["graph"]).unlink()
    before = snapshot(tmp_path)
    cli("export", tmp_path / "train.py", code=2)
    cli("export", tmp_path / "net.bundle", code=4)
    assert snapshot(tmp_path) == before


def test_what_is_pushed_is_listed_pulled_and_hit(store, cli, remote, tmp_path):
    signed = Store(store.settings.replace(signing_keys=(SIGNING_KEY,)))
    big, small = frame(signed, 1, tag="big", graph=noise(5_000_000)), frame(signed, 2, tag="small")
    settings = {"remote": remote, "signing_key": KEY}
    assert "Would push 2 variants" in cli("push", "--dry-run", **settings).stdout
    assert data(cli("ls", "--remote", "--json", **settings)) == []
    assert "Pushed 1 variant" in cli("push", "big", **settings).stdout
    assert data(cli("push", "--json", **settings))["already_there"] == 1
    rows = {row["tag"]: row for row in data(cli("ls", "--remote", "--json", **settings))}
    assert 5_000_000 < rows["big"]["size"] < 5_020_000 and rows["small"]["variants"] == 1

    other = tmp_path / "other"
    cli("pull", "big", dir=other, **settings)
    assert ids(cli, dir=other) == {big.public_id}
    cli("verify", dir=other, **settings)
    assert "MAGICACHE_MAX_SIZE" in cli("pull", dir=other, max_size="1MB", code=1, **settings).stderr
    reader = Store(signed.settings.replace(dir=str(tmp_path / "empty"), remote=remote, remote_timeout=30.0))
    assert small in loadable(reader, small.key)
    reader.close()


def test_a_damaged_variant_is_skipped_and_the_rest_is_pushed(store, cli, tmp_path):
    damaged, whole = frame(store, 1), frame(store, 2)
    blob_path(store, damaged.blobs["kernel-0"]).unlink()
    result = cli("push", remote=tmp_path / "remote", trust=1, code=4)
    assert f"Skipped {damaged.public_id[:8]}" in result.stderr
    assert ids(cli, dir=tmp_path / "remote", trust=1) == {whole.public_id}


def test_a_remote_that_is_unset_readonly_or_refusing_is_one_line(store, cli, redis_port):
    frame(store)
    url = servers.redis_url(redis_port, "dummy-wrong-password")
    for result, cause in [
        (cli("pull", code=2), "set MAGICACHE_REMOTE"),
        (cli("push", remote=url, trust=1, remote_mode="readonly", code=2), "MAGICACHE_REMOTE_MODE"),
        (cli("ls", "--remote", remote=url, trust=1, code=1), f"redis://127.0.0.1:{redis_port}/0 failed"),
    ]:
        [line] = result.stderr.splitlines()
        assert cause in line and "dummy" not in line
