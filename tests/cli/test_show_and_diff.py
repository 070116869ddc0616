import pytest

from tests.cli.records import MESH, SUMMARY, data, frame, tensor
from tests.store.samples import blob_path


def test_show_has_inputs_placements_sources_kernels_and_factors(store, cli):
    layouts = {f"blocks.{n}.w: placements": f"Shard(dim=0) on {MESH}" for n in range(6)}
    variant = frame(store, factors=layouts, x=tensor((None, 4)), reason="global GAIN: 1 → 2")
    shown = " ".join(cli("show", variant.public_id[:5].upper()).stdout.split())
    for part in (
        "because global GAIN: 1 → 2",
        "x float32[dynamic, 4]",
        f"Placements on {MESH} Shard(0) blocks.0.w, blocks.1.w, blocks.2.w, blocks.3.w and 2 more",
        "model.py:12 model.Net.forward",
        f"Kernels (1) {variant.blobs['kernel-0'][:12]} 9.0 kB",
        "torch 2.13.0+cpu",
    ):
        assert part in shown


def test_show_prints_premises_and_both_graphs_with_collectives_and_annotations(store, cli):
    frame(store)
    shown = " ".join(cli("show", "Net", "--premises", "--graph").stdout.split())
    assert "global GAIN: 2" in shown and "autocast: off" in shown
    forward, backward = shown.split("Backward")
    assert "# EP=dispatch sent = exchange(x)" in forward
    assert "returned all_to_all_single 0 [0, 1] EP=combine" in backward
    assert data(cli("show", "Net", "--graph", "--json"))["graphs"] == SUMMARY


def test_a_tag_is_its_latest_variant_and_equal_premises_under_two_keys_have_two_ids(store, cli):
    first, second = frame(store, 1), frame(store, 1, factors={"rank": "1 of 2"}, created=5.0)
    assert data(cli("show", "Net", "--json"))["id"] == second.public_id
    assert data(cli("show", first.public_id[:8], "--json"))["id"] == first.public_id


def test_a_prefix_of_several_ids_is_refused(store, cli):
    digits = [frame(store, number).public_id[0] for number in range(17)]
    shared = max(digits, key=digits.count)
    assert "variants, such as" in cli("show", shared, code=3).stderr


@pytest.mark.parametrize("verb", [["show"], ["explain"], ["rm"], ["diff", "Net"], ["export", "unwritten"]])
def test_an_empty_store_or_an_unknown_name_is_one_line(store, cli, verb):
    [line] = cli(*verb, "Nett", code=3).stderr.splitlines()
    assert "Nothing is cached in" in line
    frame(store)
    [line] = cli(*verb, "Nett", code=3).stderr.splitlines()
    assert "did you mean Net?" in line


def test_damaged_premises_are_told_and_not_shown(store, cli):
    blob_path(store, frame(store).blobs["premises"]).write_bytes(b"magicache/1 raw\n{}")
    assert "fails its checksum" in cli("show", "Net", "--premises", code=4).stderr


def test_diff_names_factors_premises_and_what_only_one_relies_on(store, cli):
    a = frame(store, 1, factors={"w: placements": f"Shard(dim=0) on {MESH}"}, values={"GAIN": "2", "OLD": "1"})
    factors = {"w: placements": f"Replicate() on {MESH}", "torch": "2.16.0 def"}
    b = frame(store, 2, factors=factors, values={"GAIN": "3"}, x=tensor((None, 4)), kind="jit")
    assert data(cli("diff", a.public_id, b.public_id, "--json")) == {
        "a": a.public_id,
        "b": b.public_id,
        "factors": ["torch 2.13.0+cpu → 2.16.0", "w: placements Shard(0) → Replicate()"],
        "premises": ["x: size[0] 2 → dynamic", "global GAIN: 2 → 3"],
        "only_a": ["global OLD: 1"],
        "only_b": [],
        "compiled": ["mode: AOT → JIT", "kernels: 1 → 1, 0 in common"],
    }
    assert "the same variant" in cli("diff", a.public_id, a.public_id).stdout


@pytest.mark.parametrize("details", [{"inputs": 3}, {"inputs": [{}]}, {"places": [1]}, {"paths": [[]]}, {"host": "x"}])
def test_a_record_that_is_not_as_we_write_it_gets_one_line(store, cli, details):
    odd = frame(store, details=details)
    assert cli("show", odd.public_id, code=4).stderr.count("\n") == 1
