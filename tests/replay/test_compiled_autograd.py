"""Compiled autograd that is turned on only after the forward traces a loaded backward, as it traces torch's."""

import pytest

PROGRAM = """
    import os, sys, torch
    from torch import nn
    from tests.support.inside import magicache, report, traced

    tool, backend = sys.argv[1:]
    compile_ = torch.compile if tool == "torch" else magicache.compile
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU())
    unused = torch.ones(1, requires_grad=True)
    if "ONLY_COMPILED" in os.environ:  # as for a backward with a Triton kernel of the program's
        from magicache.capture.graph import artifact
        artifact._Writer._backward_graph = lambda *args: None

    def loss(x):
        return model(x).t().reshape(-1).sin().sum() + unused.detach().sum()

    step, graphs, gradients, in_forward = compile_(loss, backend=backend, dynamic=True), [], [], 0
    for rows in (3, 5):
        x, before = torch.randn(rows, 4, requires_grad=True), traced()
        value = step(x)
        in_forward += traced() - before
        counting = torch.compile(backend=lambda graph, inputs: graphs.append(1) or graph, fullgraph=True)
        with torch._dynamo.compiled_autograd._enable(counting):
            value.backward()
        gradients += [x.grad.flatten().tolist(), model[0].weight.grad.flatten().tolist()]
    report(gradients=sum(gradients, []), unused=unused.grad, graphs=len(graphs), in_forward=in_forward)
"""


def runs(project, backend, **settings):
    project.write("main.py", PROGRAM)
    plain, _, warm = (project.run("main.py", tool, backend, **settings) for tool in ("torch", "ours", "ours"))
    assert plain.report["graphs"] and not warm.report["in_forward"]
    assert warm.report["gradients"] == pytest.approx(plain.report["gradients"], abs=1e-4)
    assert warm.report["unused"] is None
    return plain, warm


@pytest.mark.parametrize(
    ("backend", "direct"),
    [
        ("aot_eager", "on"),
        pytest.param("aot_eager", "off", marks=pytest.mark.slow),
        pytest.param("inductor", "on", marks=pytest.mark.slow),
        pytest.param("inductor", "off", marks=pytest.mark.long),
    ],
)
def test_it_makes_as_many_graphs_and_the_same_gradients(project, backend, direct):
    plain, warm = runs(project, backend, MAGICACHE_DIRECT_LOAD=direct)
    assert warm.report["graphs"] == plain.report["graphs"]


@pytest.mark.slow
def test_a_backward_that_is_stored_only_compiled_runs_without_it(project):
    _, warm = runs(project, "aot_eager", ONLY_COMPILED=1)
    assert warm.stderr.count("run without compiled autograd") == 1
