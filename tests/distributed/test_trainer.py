"""The example trainer, in each of its modes, under torchrun."""

import json
import os
import re
import shlex
import sys

import pytest

from magicache.config import Settings
from magicache.store import open_store
from tests.support.project import ROOT, torchrun

pytestmark = pytest.mark.distributed
TRAINER = ROOT / "examples" / "train.py"
BACKEND = os.environ.get("TRAINER_BACKEND", "aot_eager")


def rarer(*values):
    return pytest.param(*values, marks=pytest.mark.modes)


def command(ranks, mode, *flags, backend=BACKEND):
    return [*torchrun(ranks), str(TRAINER), "--parallel", mode, "--backend", backend, *flags]


def compare(project, arguments, *flags, **settings):
    words = ["-m", "magicache", "compare", "--assert-equal", "--logs", "logs", *flags, "--", sys.executable, *arguments]
    assert "Over 10 steps, warm equals cold exactly" in project.run(*words, MAGICACHE_LOG="info", **settings).stdout
    return (project.folder / "logs" / "warm.log").read_text()


def assert_loaded_whole(warm, ranks):
    assert warm.count(": loaded ") >= ranks
    assert not re.search(r": (traced|compiled) |at each start", warm), warm


def steps(run):
    return re.findall(r"step: .* grad_norm: \S+", run.stdout)


def variants(project, monkeypatch, kind):
    monkeypatch.setenv("MAGICACHE_DIR", str(project.cache))
    store = open_store(Settings.from_environment())
    found = (variant for key in (project.cache / "v1/variants").iterdir() for variant in store.variants(key.name))
    return store, [variant for variant in found if variant.kind == kind]


@pytest.mark.parametrize(
    ("ranks", "mode", "flags"),
    [
        *((2, mode, []) for mode in ("simple-fsdp", "full-dtensor", "fsdp2", "tensor", "expert")),
        (2, "ddp", ["--width", "256"]),  # large enough for DDP to cut the graph into buckets
        rarer(2, "ddp", []),
        rarer(2, "ddp", ["--compile", "blocks"]),
        rarer(2, "fsdp2", ["--compile", "root"]),
        rarer(2, "simple-replicate", []),
        *(rarer(4, mode, []) for mode in ("simple-hsdp", "fsdp2-hsdp", "tensor-fsdp2")),
    ],
    ids=str,
)
def test_each_mode_is_stored_whole_and_trains_as_eager_does(project, ranks, mode, flags):
    assert_loaded_whole(compare(project, command(ranks, mode, *flags)), ranks)


@pytest.mark.parametrize("mode", ["full-dtensor", "ddp", *map(rarer, ["expert", "simple-fsdp", "fsdp2", "tensor"])])
def test_with_aot_off_the_graphs_are_reused_and_the_losses_are_the_same(project, mode):
    arguments = command(2, mode, "--steps", "3", *(["--width", "256"] if mode == "ddp" else []))
    cold = project.run(*arguments, MAGI_COMPILE_AOT=0)
    warm = project.run(*arguments, MAGI_COMPILE_AOT=0, MAGICACHE_ON_MISS="error", new_machine=True)
    assert len(steps(cold)) == 3
    assert steps(warm) == steps(cold)


@pytest.mark.modes
def test_hsdp_by_simple_fsdp_agrees_with_fsdp2(project):
    baseline = shlex.join([sys.executable, *command(4, "fsdp2-hsdp")])
    assert_loaded_whole(compare(project, command(4, "simple-hsdp"), "--baseline", baseline), 4)


def test_annotations_and_collectives_are_recorded_for_forward_and_backward(project, monkeypatch):
    arguments = command(2, "expert", "--steps", "2", "--layers", "1", backend="inductor")
    assert steps(project.run(*arguments)) == steps(project.run(*arguments, new_machine=True, MAGICACHE_ON_MISS="error"))
    store, frames = variants(project, monkeypatch, "aot")
    assert len(frames) == 1
    summary = json.loads(store.read(frames[0], "summary"))
    for graph in (summary["forward"], summary["backward"]):
        assert {node.get("annotations", {}).get("EP") for node in graph["nodes"]} >= {"dispatch", "compute", "combine"}
        exchanges = [(c["annotations"]["EP"], c["ranks"]) for c in graph["collectives"] if "all_to_all" in c["op"]]
        assert sorted(exchanges) == [("combine", [0, 1]), ("dispatch", [0, 1])]


@pytest.mark.modes
def test_more_ranks_build_and_store_hardly_more_kernels(new_project, monkeypatch):
    builds, size = {}, {}
    for ranks in (2, 4):
        project = new_project()
        project.run(
            *command(ranks, "simple-fsdp", "--steps", "1", backend="inductor"),
            TORCHINDUCTOR_CACHE_DIR=project.folder / "torch",
        )
        store, frames = variants(project, monkeypatch, "aot")
        assert len(frames) == 2  # the last rank has a shorter shard
        kernels = {
            sha: len(store.read(v, role)) for v in frames for role, sha in v.blobs.items() if role.startswith("kernel")
        }
        builds[ranks], size[ranks] = len(list((project.folder / "torch").rglob("*.main.so"))), sum(kernels.values())
    print(f"kernel builds {builds}, bytes {size}")
    assert builds[2] > 0
    assert builds[4] < 1.25 * builds[2]
    assert size[4] < 1.25 * size[2]


@pytest.mark.modes
@pytest.mark.parametrize("mode", ["simple-fsdp", "fsdp2", "ddp"])
def test_split_blocks_is_stored_whole_and_trains_as_eager_does(project, mode):
    arguments = command(2, mode, "--compile", "root")
    assert_loaded_whole(compare(project, arguments, MAGICACHE_SPLIT_BLOCKS=1), 2)
