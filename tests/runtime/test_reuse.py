"""A miss builds only what nobody has built: no graph that is the same in ATen, and no kernel twice."""

import json
import re
import shutil

import pytest

from tests.support.project import Project

MAIN = """
    import os, torch, magicache
    from torch._inductor import metrics
    from tests.support.inside import report

    def step(x, weight):
        return (BODY @ weight).HEAD()

    x, weight = torch.randn(8, 8), torch.randn(8, 8, requires_grad="TRAIN" in os.environ)
    results = [function(x, weight) for function in (magicache.compile(step), step)]
    if weight.requires_grad:
        results = [torch.autograd.grad(result.sum(), weight)[0] for result in results]
    assert torch.allclose(*results, atol=1e-4)
    report(generated=metrics.generated_kernel_count)
"""


def run(project, body="x.relu()", head="sin", **settings):
    project.write("main.py", MAIN.replace("BODY", body).replace("HEAD", head))
    return project.run("main.py", **settings).report


def cli(project, *arguments, **settings):
    return project.run("-m", "magicache", *arguments, **settings).stdout


def built(project, **keywords):
    """How many kernels a run builds on a new machine. The compiled header stays, as it only takes time."""
    for binary in project.torch_cache.glob("*/*.main.so"):
        binary.unlink()
    run(project, **keywords)
    return len(list(project.torch_cache.glob("*/*.main.so")))


@pytest.mark.slow
def test_an_op_that_is_spelt_another_way_runs_no_inductor(project):
    assert run(project, TRAIN=1)["generated"]
    respelt = run(project, "torch.nn.functional.relu(x)", TRAIN=1)
    assert respelt["traced"] and not respelt["generated"] and respelt["stats"]["graph_hits"] == 1
    again = run(project, "torch.nn.functional.relu(x)", TRAIN=1, new_machine=True)
    assert again["stats"]["hits"] == 1 and not again["traced"]
    assert run(project, "x.abs()", TRAIN=1)["generated"]


@pytest.fixture(scope="module")
def first(new_project, tmp_path_factory):
    """A project that has stored two kernels, and its settings for a remote."""
    project = new_project()
    project.torch_cache = project.folder / "torch"
    remote = {"MAGICACHE_REMOTE": tmp_path_factory.mktemp("remote"), "MAGICACHE_SIGNING_KEY": "k" * 16}
    assert built(project, **remote) == 2
    return project, remote


@pytest.mark.slow
def test_a_new_machine_builds_only_the_new_kernel(first, tmp_path):
    project, remote = first
    other = Project(tmp_path, project.torch_cache)
    assert built(other, head="cos", **remote) == 1
    explained = json.loads(cli(other, "explain", "--json", **remote))
    assert (explained["reused"]["kernels"], explained["rebuilt"]["kernels"]) == (1, 1)
    assert re.search(r"reused +1 kernel\nrebuilt +1 kernel, 1 graph", cli(other, "explain", **remote))

    assert built(other, head="tanh", MAGICACHE_CPU="x86-64-v2", **remote) == 2


@pytest.mark.slow
def test_kernels_travel_in_bundles_are_rebuilt_if_damaged_and_go_with_their_model(first, tmp_path):
    project, remote = first
    key = {"MAGICACHE_SIGNING_KEY": remote["MAGICACHE_SIGNING_KEY"]}
    other = Project(tmp_path, project.torch_cache)
    cli(project, "export", tmp_path / "bundle", "step", **key)
    cli(other, "import", tmp_path / "bundle", **key)
    assert built(other, head="exp", **key) == 1

    shutil.rmtree(other.cache / "v1" / "blobs")
    assert built(other, head="erf", **key) == 2

    cli(other, "rm", "step", **key)
    cli(other, "calls", "--forget", "step", **key)
    assert not list(other.cache.glob("v1/variants/*/*"))


def test_an_edit_after_a_second_batch_size_compiles_nothing(project):
    program = """
        import torch, magicache
        from tests.support.inside import report

        def step(x):
            return BODY

        compiled = magicache.compile(step, backend="aot_eager")
        assert all(torch.equal(compiled(x), step(x)) for x in (torch.ones(2, 3), torch.ones(4, 3), torch.ones(7, 3)))
        report()
    """
    project.write("main.py", program.replace("BODY", "x.sin() + 1"))
    assert project.run("main.py").report["stats"]["graph_misses"] == 2
    project.write("main.py", program.replace("BODY", "(y := x.sin()) + 1"))
    stats = project.run("main.py").report["stats"]
    assert (stats["misses"], stats["graph_misses"]) == (2, 0)
