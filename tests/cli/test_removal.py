"""verify, prune, rm and clear."""

import os
from pathlib import Path

import pytest

from magicache.explain.reasons import Code
from magicache.store import Store, removal
from tests.cli.records import data, frame, ids, missed, snapshot
from tests.store.samples import OTHER_SIGNING_KEY, SIGNING_KEY, blob_path, files, left_behind, loadable, record_path


@pytest.fixture
def three(store):
    return [
        frame(store, 1, tag="old", days_unused=40),
        frame(store, 2, tag="middle", days_unused=20, factors={"torch": "2.11.0 abc"}),
        frame(store, 3, tag="new"),
    ]


@pytest.mark.parametrize(
    "arguments, left",
    [
        (["prune"], "old middle new"),
        (["prune", "--older-than", "30d"], "middle new"),
        (["prune", "--torch", "2.11"], "old new"),
        (["prune", "--tag", "*d*"], "new"),
        (["prune", "--tag", "m*", "--older-than", "30 days"], "old middle new"),
        (["prune", "--max-size", "30kB"], "middle new"),
        (["prune", "--max-size", "30kB", "--torch", "2.11"], "old new"),
        (["prune", "--max-size", "1kB"], ""),
        (["rm", "new", "old"], "middle"),
    ],
)
def test_only_what_is_meant_goes_and_a_dry_run_foretells_it(store, three, cli, tmp_path, arguments, left):
    before = snapshot(tmp_path)
    size = data(cli("stats", "--json"))["size"]
    foretold = data(cli(*arguments, "--dry-run", "--json"))
    assert snapshot(tmp_path) == before
    assert data(cli(*arguments, "--json")) == foretold | {"dry_run": False}
    assert {row["tag"] for row in data(cli("ls", "--json"))} == set(left.split())
    assert data(cli("stats", "--json"))["size"] == size - foretold["size"]
    assert data(cli("verify", "--json"))["blobs"] == len(files(store.settings.dir, "blobs"))


def test_a_graph_stays_for_as_long_as_a_frame_needs_it(store, cli):
    used = frame(store, 1, graph=b"shared")
    frame(store, 2, graph=b"shared", days_unused=40)
    cli("prune", "--older-than", "30d")
    assert (ids(cli), len(files(store.settings.dir, "variants"))) == ({used.public_id}, 2)
    assert loadable(store, used.key) == [used]
    cli("rm", used.public_id[:8])
    assert files(store.settings.dir, "variants") == []


def test_a_variant_that_is_used_meanwhile_stays_whole(store, three):
    plan = removal.of_everything(store.local.folder)
    store.used(three[0])
    assert len(plan.carry_out()) > 1
    assert loadable(store, three[0].key) == [three[0]]


@pytest.mark.parametrize(
    "arguments, settings, code",
    [
        (["rm", "old", "unknown"], {}, 3),
        (["rm", ""], {}, 3),
        (["prune", "--older-than", "30"], {}, 2),
        (["prune", "--older-than", "3m"], {}, 2),
        (["prune", "--max-size", "5"], {}, 2),
        (["prune", "--tag", ""], {}, 0),
        (["prune", "--torch", ""], {}, 0),
        (["clear"], {}, 2),
        (["clear", "--dry-run"], {}, 0),
        (["clear", "--yes"], {"mode": "readonly"}, 2),
        (["rm", "old"], {"mode": "readonly"}, 2),
        (["import", "-"], {"mode": "readonly"}, 2),
    ],
)
def test_a_doubtful_request_removes_nothing(three, cli, tmp_path, arguments, settings, code):
    before = snapshot(tmp_path)
    cli(*arguments, code=code, **settings)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("arguments", [["clear", "--yes"], ["prune", "--max-size", "1B"], ["rm", "*"]])
def test_files_of_others_stay_even_under_names_like_ours(store, cli, arguments):
    missed(store, 1, Code.NEW("new"))
    names = ("thesis.tex", "v1/notes", f"v1/blobs/cc/{'c' * 64}", f"v1/tmp/{'d' * 32}", "v1/events/mine")
    theirs = [Path(store.settings.dir, name) for name in names]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("precious")
        os.utime(path, (1, 1))
    cli(*arguments)
    cli("verify", "--repair")
    assert [path.read_text() for path in theirs] == ["precious"] * len(theirs)
    assert files(store.settings.dir, "variants", "blobs", "tags") == [theirs[2]]


def test_prune_removes_old_leftovers_and_spares_a_writer_at_work(store, three, cli):
    old, young = (left_behind(store, b"magicache/1 raw\nhalf") for _ in range(2))
    os.utime(old, (1, 1))
    cli("prune")
    assert (os.path.exists(old), os.path.exists(young)) == (False, True)


@pytest.mark.parametrize("damage", ["flipped blob", "missing blob", "cut record"])
def test_verify_finds_damage_and_repair_removes_only_that(store, three, cli, damage):
    cli("verify")
    kernel = blob_path(store, three[0].blobs["kernel-0"])
    if damage == "flipped blob":
        kernel.write_bytes(kernel.read_bytes()[:-1] + b"!")
    elif damage == "missing blob":
        kernel.unlink()
    else:
        record_path(store, three[0]).write_bytes(b"")
    assert "`magicache verify --repair` removes" in cli("verify", code=4).stdout
    assert "Removed" in cli("verify", "--repair").stdout
    assert "All is sound" in cli("verify").stdout
    assert ids(cli) == {variant.public_id for variant in three[1:]}


def test_what_another_key_signed_is_reported_and_keeps_its_blobs(store, cli):
    ours, theirs = (Store(store.settings.replace(signing_keys=(key,))) for key in (SIGNING_KEY, OTHER_SIGNING_KEY))
    frame(ours, 1)
    foreign = frame(theirs, 2)
    assert "not signed by any key" in cli("verify", "--repair", signing_key=SIGNING_KEY.decode(), code=4).stdout
    cli("rm", "Net", signing_key=SIGNING_KEY.decode())
    assert loadable(theirs, foreign.key) == [foreign]
