import shutil
from pathlib import Path

import pytest

from magicache.explain.reasons import Code
from magicache.store import Event, Store
from tests.cli.records import MESH, data, frame, missed, tensor

NEW = Code.NEW("new")


def gain(before, now):
    return Code.VALUE("value", name="global GAIN", before=before, now=now)


def test_the_latest_miss_is_explained_with_the_variant_it_speaks_of(store, cli):
    meant = missed(store, 1, NEW)
    missed(Store(store.settings), 2, gain("2", "5"), values={"GAIN": "5"})
    latest = missed(store, 3, gain("2", "3"), values={"GAIN": "3"}, x=tensor(dtype="torch.half"))
    store.note(Event("hit", "Net", key=latest.key, variant=latest.id, tier="local"))
    told = data(cli("explain", "--json"))
    assert (told["reason"], told["variant"], told["nearest"]) == (latest.reason, latest.public_id, meant.public_id)
    assert (told["also_changed"], told["hits_since"]) == (["x: dtype float32 → half"], 1)
    assert "pass it as a tensor" in cli("explain").stdout


def test_a_tag_or_an_id_picks_its_own_miss(store, cli):
    first = missed(store, 1, NEW)
    size = Code.ARGUMENT_SIZE("shape", name="x", trait="size[0]", dim=0, before="2", now="3", dims="{'x': 0}")
    missed(store, 2, size, x=tensor((None, 4)))
    missed(store, 3, NEW, tag="Other")
    of_tag = data(cli("explain", "Net", "--json"))
    assert "dynamic_arg_dims={'x': 0}" in of_tag["advice"]
    assert of_tag["also_changed"] == []
    assert data(cli("explain", first.public_id[:8], "--json"))["code"] == "new"


def test_a_process_is_explained_by_its_first_miss_and_its_others_are_listed(store, cli):
    missed(Store(store.settings), 1, NEW, tag="Earlier")
    missed(store, 2, Code.CODE("code", name="helper.scale", place="helper.py:12"))
    missed(store, 3, NEW, factors={"frame": "model.Net.forward after a graph break"})
    told = data(cli("explain", "--json"))
    assert told["code"] == "code"
    assert told["same_process"] == [{"tag": "Net", "reason": NEW.text}]


def test_a_fallback_is_explained_at_every_start(store, cli):
    why = "its bytecode: it calls Python's random module"
    variant = missed(store, 1, NEW, kind="jit", fallback=why)
    assert why in cli("explain").stdout
    Store(store.settings).note(Code.TRACED_EACH_START("unstorable", frame="forward", why=why).event("fallback", "Net"))
    shown = cli("explain").stdout
    assert "Net fell back to JIT" in shown and variant.public_id[:8] in shown
    assert shown.count(why) == 1


def test_aot_that_was_off_is_pointed_out(store, cli):
    missed(store, 1, NEW, kind="jit")
    assert "MAGI_COMPILE_AOT=1" in cli("explain").stdout


def test_a_tag_that_stored_nothing_is_explained_from_its_events(store, cli):
    store.note(Event("miss", "Frozen", "freezing puts the weights into the code", "bypass", seconds=1.0))
    assert "freezing puts the weights" in cli("explain", "Frozen").stdout


def test_a_variant_keeps_its_reason_when_the_log_is_corrupt_or_gone(store, cli):
    missed(store, 1, NEW)
    frame(store, 2, reason="global GAIN: 2 → 3", values={"GAIN": "3"})
    log = Path(store.settings.dir, "v1/events")
    for path in log.iterdir():
        path.write_bytes(b"no event")
    assert data(cli("explain", "--json"))["reason"] == "global GAIN: 2 → 3"
    shutil.rmtree(log)
    assert data(cli("explain", "--json"))["reason"] == "global GAIN: 2 → 3"


def test_a_refused_miss_is_explained_by_its_event(store, cli):
    stored = missed(store, 1, NEW)
    store.note(Event("miss", "Net", "global GAIN: 2 → 3", "value", stored.key, outcome="refused"))
    shown = cli("explain").stdout
    for part in ("Net raised CacheMissError", "global GAIN: 2 → 3", stored.public_id[:8], "MAGICACHE_ON_MISS=compile"):
        assert part in shown


@pytest.mark.slow
def test_the_error_of_a_refused_miss_and_explain_say_the_same_and_no_secret_is_stored(project, cli):
    script = """
        import os, sys, torch, magicache

        @magicache.compile(backend="eager")
        def pick(x):
            return x.sin() if os.environ["API_TOKEN"].endswith("1") else x.cos()

        pick(torch.ones(2))
    """
    project.write("main.py", script)
    project.run("main.py", API_TOKEN="hunter-1")
    refused = project.run("main.py", API_TOKEN="hunter-2", MAGICACHE_ON_MISS="error", check=False)
    told = data(cli("explain", "--json", dir=project.cache))
    assert (told["outcome"], told["reason"]) == ("refused", "environment variable API_TOKEN: value changed")
    assert refused.stderr.strip().endswith(told["reason"])
    assert told["nearest"] == data(cli("show", "pick", "--json", dir=project.cache))["id"]
    assert not any(b"hunter" in path.read_bytes() for path in project.cache.rglob("*") if path.is_file())


def test_a_rank_is_held_against_its_own_variant_and_like_placements_are_counted(store, cli):
    def of_rank(rank, placement):
        return {"rank": f"{rank} of 2"} | {f"blocks.{n}.w: placements": f"{placement} on {MESH}" for n in range(6)}

    reason = Code.NEW_RANK("new", rank="1 of 2")
    missed(store, 1, NEW, factors=of_rank(0, "Shard(dim=0)"))
    own = missed(Store(store.settings), 2, reason, factors=of_rank(1, "Shard(dim=0)"))
    assert data(cli("explain", "--json"))["nearest"] is None
    missed(Store(store.settings), 3, reason, factors=of_rank(1, "Replicate()"))
    told = data(cli("explain", "--json"))
    assert told["nearest"] == own.public_id
    assert told["also_changed"] == [
        "blocks.0.w: placements Shard(0) → Replicate()",
        "5 more tensors: placements Shard(0) → Replicate()",
    ]
