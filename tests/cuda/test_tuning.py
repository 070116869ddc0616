"""What a kernel chooses at its first run is stored, whenever that run is and however the process ends."""

import signal

import pytest

from tests.cuda import outside
from tests.cuda.outside import BARE, IS_DOUBLE, WARM, assert_hit, assert_like, cli, cubins, run, start
from tests.support.project import Project

pytestmark = outside.needs_cuda
NAME = "backward_if_asked"


@pytest.fixture(scope="module")
def first(new_project):
    """torch.compile's outcome, and a project whose only process was killed after its first step."""
    project = new_project()
    plain = start(project, "torch", [NAME], RUN=2, BACKWARD=1)
    killed = start(project, "magicache", [NAME], BACKWARD=1, KILL_AFTER_FIRST_STEP=1)
    assert killed(check=False).returncode == -signal.SIGKILL
    return plain()[NAME], project


def assert_tuned_hit(project, plain):
    outcome = run(project, NAME, **WARM, **BARE, BACKWARD=1)
    assert_hit(outcome)
    assert_like(outcome, plain)
    assert outcome.report["imported"] == []


def test_a_process_that_is_killed_after_its_first_step_has_stored_its_tuning(first):
    plain, project = first
    assert not IS_DOUBLE or len(cubins(plain.steps[0])) > len(cubins(plain.steps[-1])), "nothing had to be tuned"
    assert_tuned_hit(project, plain)


def test_tuning_is_exported_and_removed_with_its_model(first, tmp_path, torch_cache):
    plain, project = first
    other = Project(tmp_path, torch_cache)
    cli(project, "export", tmp_path / "bundle", NAME)
    cli(other, "import", tmp_path / "bundle")
    assert_tuned_hit(other, plain)
    cli(other, "rm", NAME)
    cli(other, "calls", "--forget", NAME)
    assert not list(other.cache.glob("v1/variants/*/*"))


def test_a_backward_that_never_ran_is_tuned_by_the_first_process_that_can(first, project):
    plain, _ = first
    outside.assert_stored(run(project, NAME))

    untuned = run(project, NAME, **WARM, **BARE, BACKWARD=1)
    assert_hit(untuned)
    assert "run untuned" in untuned.log
    if IS_DOUBLE:
        assert [launch[1] for launch in cubins(untuned.steps[-1])] == [launch[1] for launch in cubins(plain.steps[-1])]
    else:
        assert_like(untuned, plain)

    tuning = run(project, NAME, RUN=2, BACKWARD=1)
    assert not tuning.report["traced"] and tuning.report["stats"]["graph_misses"] == 1
    assert_like(tuning, plain)
    assert_tuned_hit(project, plain)


def test_another_graph_on_a_new_machine_builds_and_tunes_only_its_new_kernel(project):
    before = run(project, "with_a_head")
    after = run(project, "with_a_head", HEAD="cos", CUDA_DOUBLE_SEED="another")
    outside.assert_stored(after)
    explained = cli(project, "explain")
    assert (explained["reused"]["kernels"], explained["rebuilt"]["kernels"]) == (1, 1)
    if IS_DOUBLE:
        assert len(of_tanh(before.steps[0])) > 1, "nothing had to be tuned"
        assert of_tanh(after.steps[0]) == of_tanh(before.steps[-1])
    assert_hit(run(project, "with_a_head", HEAD="cos", **WARM, **BARE))


def of_tanh(step):
    return [launch for launch in cubins(step) if "tanh" in launch[1]]


def test_repeated_blocks_share_their_kernels_and_their_tuning(project):
    cold, warm = run(project, "repeated_blocks"), run(project, "repeated_blocks", **WARM | {"RUN": 1}, **BARE)
    assert cold.report["stats"]["graph_misses"] == 2  # the first block's input needs no gradient
    assert_hit(warm)
    assert_like(warm, cold)
