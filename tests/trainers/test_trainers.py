"""Real trainers, unchanged, under `magicache run` as docs/distributed.md has it."""

import re
import sys
from pathlib import Path

import pytest

from benchmarks.job import stored_graphs
from tests.support.project import torchrun

pytestmark = pytest.mark.trainers
HERE = Path(__file__).parent
LLAMA = "--module llama3 --config llama3_debugmodel"
TITAN = {
    "FSDP2 with selective checkpointing": LLAMA,
    "tensor parallel": f"{LLAMA} --parallelism.tensor_parallel_degree 2 activation-checkpoint:none",
    "experts": "--module deepseek_v3 --config deepseek_v3_debugmodel --parallelism.expert_parallel_degree 2",
}


def plain_cold_and_warm(project, arguments, **settings):
    cached = ["-m", "magicache", "run", "--", sys.executable, *arguments]
    project.forks = False
    # torch's own cache of AOTAutograd can give a rank another's graph.
    plain = project.run(*arguments, TORCHINDUCTOR_AUTOGRAD_CACHE=0, **settings)
    cold, warm = (project.run(*cached, MAGICACHE_ON_MISS=how, **settings) for how in ("compile", "strict"))
    assert "at each start" not in cold.stdout + cold.stderr
    assert any(report["traced"] for report in cold.reports)
    assert warm.reports and not any(report["traced"] for report in warm.reports)
    return plain, cold, warm


def losses_of(run):
    return sorted(re.findall(r"step: +\d+ .*?loss: +[\d.]+ .*?grad_norm: +[\d.]+", run.stdout + run.stderr))


@pytest.mark.parametrize("name", TITAN)
def test_torchtitan(project, name):
    from tests.trainers import titan

    titan.write_assets(project.folder)
    flags = [*TITAN[name].split()[:4], *titan.COMMON.split(), "--compile.enable", "--compile.backend", "aot_eager"]
    runs = plain_cold_and_warm(
        project, [*torchrun(2), HERE / "titan.py", *flags, *TITAN[name].split()[4:]], **titan.ENVIRONMENT
    )
    losses = [*map(losses_of, runs)]
    assert len(losses[0]) >= 4 and losses[0] == losses[1] == losses[2]


def test_torchtitan_with_tensor_parallelism_on_4_ranks_traces_each_graph_once_and_builds_ahead(new_project):
    from tests.trainers import titan

    cold, ahead = new_project(), new_project()
    extra = TITAN["tensor parallel"].split()
    flags = [*extra[:4], *titan.COMMON.split(), "--compile.enable", "--compile.backend", "aot_eager", *extra[4:]]
    job = ["--", sys.executable, *torchrun(4), HERE / "titan.py", *flags]
    for project in (cold, ahead):
        titan.write_assets(project.folder)
    first = cold.run("-m", "magicache", "run", *job, **titan.ENVIRONMENT)
    graphs = stored_graphs(cold.cache)
    assert sum(report["graphs"] for report in first.reports) == len(graphs) == len(set(graphs))
    ahead.run("-m", "magicache", "run", "--without-weights", "cpu", "--world-size", "4", *job, **titan.ENVIRONMENT)
    built = ahead.run("-m", "magicache", "run", *job, **titan.ENVIRONMENT)
    assert [report["traced"] for report in built.reports] == [0] * 4
    assert losses_of(built) == losses_of(first) != []


@pytest.mark.parametrize("flags", ["plain", "lora checkpointing", "ddp"])
def test_hugging_faces_trainer(project, flags):
    launcher = torchrun(2) if flags == "ddp" else []
    arguments = [*launcher, HERE / "hugging_face.py", *flags.split()]
    plain, cold, warm = (run.report["losses"] for run in plain_cold_and_warm(project, arguments))
    assert len(plain) == 4 and plain == cold == warm
    resumed = project.run("-m", "magicache", "run", "--", sys.executable, *arguments, "resume").report
    assert (resumed["traced"], resumed["losses"]) == (0, plain)


@pytest.mark.parametrize("way", ["trainer", "fabric"])
def test_lightning(project, way):
    plain, cold, warm = (
        run.report["losses"] for run in plain_cold_and_warm(project, [HERE / "with_lightning.py", way])
    )
    assert len(plain) == 4 and plain == cold == warm


@pytest.mark.parametrize("script", ["hugging_face.py", "with_lightning.py trainer"])
def test_compare_reads_their_logs(project, script):
    name, *flags = script.split()
    told = project.run("-m", "magicache", "compare", "--assert-equal", "--", sys.executable, HERE / name, *flags).stdout
    assert "warm equals cold exactly" in told and "traced" not in told
