import json
import os

import pytest

from tests.cli.records import MESH, data, frame
from tests.store.samples import files, put, record_path


def test_a_row_counts_frames_and_the_bytes_of_everything(store, cli):
    put(store, 1, contents={"kernel": b"shared"}, compile_seconds=2.0)
    put(store, 2, kind="jit", contents={}, compile_seconds=3.0)
    put(store, 3, kind="graph", contents={"kernel": b"shared", "own": b"own"}, compile_seconds=1.0)
    put(store, 4, kind="skip", contents={})
    [row] = json.loads(cli("ls", "--json").stdout)
    stored = files(store.settings.dir, "variants", "blobs")
    assert row == {
        "tag": "model",
        "variants": 2,
        "mode": "AOT+JIT",
        "placements": [],
        "size": sum(path.stat().st_size for path in stored),
        "compile_seconds": 5.0,
        "last_used": max(path.stat().st_mtime for path in stored),
    }


def test_the_table_has_the_latest_first_and_prints_stored_text_as_text(store, cli):
    os.utime(record_path(store, put(store, 1, tag="old")), (1, 1))
    put(store, 2, tag="[red]new\x1b[2J", compile_seconds=12.34)
    heading, first, second = cli("ls").stdout.splitlines()
    assert heading.split()[:3] == ["TAG", "VARIANTS", "MODE"]
    assert first.split() == ["[red]new\\x1b[2J", "1", "AOT", "3.2", "kB", "12.3", "s", "just", "now"]
    assert second.startswith("old ") and second.endswith(" d ago")


def test_an_empty_store_says_where_it_looked(store, cli):
    assert store.settings.dir in cli("ls").stdout
    assert json.loads(cli("ls", "--json").stdout) == []
    assert not os.path.exists(store.settings.dir)


def test_a_damaged_record_is_told_and_left_in_place(store, cli):
    put(store, 1)
    (path := record_path(store, put(store, 2))).write_bytes(b"damaged")
    result = cli("ls", "--json")
    assert json.loads(result.stdout)[0]["variants"] == 1
    assert "1 unusable" in result.stderr
    assert path.exists()


def test_a_wrong_setting_or_an_untrusted_store_is_one_line(store, cli):
    put(store)
    os.chmod(store.settings.dir, 0o777)
    for result, cause in [(cli("ls", max_size="big", code=2), "MAGICACHE_MAX_SIZE"), (cli("ls", code=1), "_TRUST")]:
        assert result.stderr.count("\n") == 1
        assert cause in result.stderr


def test_placements_are_listed_in_short(store, cli):
    layouts = {"w: placements": f"Replicate(), Shard(dim=0) on {MESH}", "x: placements": f"Partial(sum) on {MESH}"}
    frame(store, factors=layouts)
    assert "P(sum) R,S(0)" in cli("ls").stdout
    assert data(cli("ls", "--json"))[0]["placements"] == ["Partial(sum)", "Replicate(), Shard(0)"]


@pytest.mark.parametrize(
    "options, tags",
    [
        ([], ["b", "a", "ab"]),
        (["a"], ["a"]),
        (["a*"], ["a", "ab"]),
        (["--mode", "JIT"], ["ab"]),
        (["--torch", "2.16"], ["b"]),
        (["--torch", "2.1"], []),
        (["--older-than", "1 week"], ["ab"]),
        (["--sort", "tag"], ["a", "ab", "b"]),
        (["--sort", "time", "--variants"], ["ab", "b", "a"]),
    ],
)
def test_filters_and_orders(store, cli, options, tags):
    frame(store, 1, tag="a", days_unused=1, compile_seconds=1.0)
    frame(store, 2, tag="ab", days_unused=9, kind="jit", compile_seconds=9.0)
    frame(store, 3, tag="b", factors={"torch": "2.16.0 abc"})
    assert [row["tag"] for row in data(cli("ls", "--json", *options))] == tags
