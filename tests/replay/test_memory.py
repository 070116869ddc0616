"""A cache makes no job need more memory."""

import pytest

PEAK = """
    import sys, torch, magicache
    from torch.profiler import ProfilerActivity, profile
    from tests.support.inside import report

    torch.manual_seed(0)
    head, x, labels = torch.nn.Linear(8, 4096), torch.randn(256, 8), torch.randint(4096, (256,))

    def loss(x, labels):
        return torch.nn.functional.cross_entropy(head(x), labels)

    def gradient(result, **keywords):
        return torch.autograd.grad(result, head.weight, **keywords)[0]

    step = (torch.compile if sys.argv[1] == "torch" else magicache.compile)(loss)
    gradient(step(x, labels))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step(x, labels).backward()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    if sys.argv[1] != "torch":
        result, want = step(x, labels), gradient(loss(x, labels))
        for retain in (True, True, False):
            assert torch.allclose(gradient(result, retain_graph=retain), want, atol=1e-6)
    report(peak=sizes.cumsum(0).max().item())
"""

DROPPED = """
    import gc, weakref, torch, magicache
    from tests.support.inside import report

    @magicache.compile(backend="aot_eager")
    def scaled(x, gains):
        return sum(module(x) * gain for module, gain in gains.items())

    def train():
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        step = magicache.compile(optimizer.step, backend="aot_eager")
        for _ in range(2):
            scaled(torch.ones(2), {model: 2}).sum().backward()
            step()
        return [weakref.ref(value) for value in (model, model.weight, optimizer.state[model.weight]["exp_avg"])]

    references = train()
    for _ in range(3):
        gc.collect()
    report(alive=[reference() is not None for reference in references])
"""


@pytest.mark.slow
def test_the_peak_is_torch_compiles_and_the_graph_can_still_be_retained(project):
    project.write("main.py", PEAK)
    plain, logits = project.run("main.py", "torch").report["peak"], 256 * 4096 * 4
    assert logits < plain < 1.5 * logits
    for settings, hits in (({}, 0), ({}, 1), ({"MAGICACHE_DIRECT_LOAD": 0}, 1)):
        report = project.run("main.py", "magicache", **settings).report
        assert report["peak"] <= plain and report["stats"]["hits"] == hits


def test_a_dropped_model_is_freed_after_a_compile_and_after_a_hit(project):
    project.write("main.py", DROPPED)
    cold, warm = (project.run("main.py").report for _ in range(2))
    assert not warm["traced"]
    assert cold["alive"] == warm["alive"] == [False] * 3
