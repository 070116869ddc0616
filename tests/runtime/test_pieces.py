"""With split_blocks, equal blocks are compiled once, and the result is right."""

import json

import pytest

from tests.cases import blocks, cuts
from tests.support.inside import CASES

NAMES = [name for name, (function, _) in CASES.items() if function.__module__ in (blocks.__name__, cuts.__name__)]
MAIN = """
    import os, torch, magicache
    from magicache.explain import advice
    from tests.cases.blocks import Stack
    from tests.support.inside import report

    advice.SLOW_SECONDS = 0
    model, x = Stack(layers=int(os.environ["LAYERS"])), torch.randn(3, 8)
    model.last = torch.nn.Linear(8, int(os.environ.get("CLASSES", 2)))
    want = model(x)
    report(same=torch.allclose(magicache.compile(model, backend="aot_eager")(x), want, atol=1e-5))
"""


@pytest.fixture(scope="module")
def runs(new_project):
    project = new_project()
    return project.cases("cuts", *NAMES), project.cases("cuts", *NAMES, RUN=2, new_machine=True), project


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_distinct_piece_is_compiled_once_and_the_next_process_hits(runs, name):
    cold, warm = (run[name] for run in runs[:2])
    assert cold["error"] is None and warm["error"] is None, cold["error"] or warm["error"]
    assert cold["stats"]["graph_misses"] == cold["facts"]["pieces"], cold["log"]
    assert any("compiled whole" in line for line in cold["log"]) == (cold["facts"]["pieces"] == 1)
    assert not any("a piece of it failed" in line for line in cold["log"])
    assert warm["traced"] == 0 and warm["stats"]["hits"] == cold["facts"].get("variants", 1), warm["log"]


@pytest.mark.slow
def test_what_a_piece_has_read_is_a_premise_of_the_whole(runs):
    [changed] = runs[2].cases("blocks", "blocks_call_untraced_code", SHIFT=3).values()
    assert changed["error"] is None and (changed["stats"]["graph_misses"], changed["stats"]["graph_hits"]) == (1, 2)


@pytest.mark.slow
def test_another_depth_or_head_reuses_the_blocks(project):
    project.write("main.py", MAIN)
    for settings, rebuilt in (({"LAYERS": 3}, 3), ({"LAYERS": 6}, 0), ({"LAYERS": 6, "CLASSES": 5}, 1)):
        report = project.run("main.py", MAGICACHE_SPLIT_BLOCKS=1, **settings).report
        assert report["same"] and (report["stats"]["graph_misses"], report["stats"]["graph_hits"]) == (
            rebuilt,
            3 - rebuilt,
        )
    warm = project.run("main.py", MAGICACHE_SPLIT_BLOCKS=1, LAYERS=6, new_machine=True).report
    assert warm["same"] and warm["stats"]["hits"] == 1 and warm["imported"] == []
    explained = json.loads(project.run("-m", "magicache", "explain", "--json").stdout)
    assert (explained["reused"], explained["rebuilt"]) == ({"graphs": 2}, {"graphs": 1})
    audit = project.run("main.py", MAGICACHE_SPLIT_BLOCKS=1, MAGICACHE_MODE="audit", LAYERS=6).report["stats"]
    assert (audit["hits"], audit["errors"]) == (1, 0)


def test_a_slow_compile_of_repeated_blocks_names_the_keyword(project):
    project.write("main.py", MAIN)
    run = project.run("main.py", LAYERS=5, MAGICACHE_LOG="info")
    assert run.report["stats"]["graph_misses"] == 1
    assert "5 repeated blocks. With split_blocks=True" in run.stderr
    assert "split_blocks" not in project.run("main.py", LAYERS=2, MAGICACHE_LOG="info").stderr


def test_a_piece_that_cannot_be_compiled_leaves_the_graph_whole(project):
    project.write(
        "main.py",
        """
        import torch, magicache
        from tests.cases.blocks import Stack
        from tests.support.inside import report

        def only_whole(error):
            def backend(graph, inputs):
                if len(inputs) < 20:
                    raise error("too small")
                return graph.forward

            return backend

        model, x, same = Stack(), torch.randn(3, 8), []
        for error in (RuntimeError, AssertionError):
            compiled = magicache.compile(model, backend=only_whole(error), split_blocks=True, fullgraph=True)
            same.append(torch.equal(compiled(x), Stack.forward(model, x)))
        report(same=same)
        """,
    )
    run = project.run("main.py")
    assert run.report["same"] == [True, True]
    assert "compiled whole despite split_blocks: a piece of it failed (RuntimeError: too small)" in run.stderr


def test_transforms_around_a_compiled_model_give_what_they_give_under_torch_compile(project):
    project.write(
        "main.py",
        """
        import functools, torch, magicache
        from tests.cases.blocks import Stack
        from tests.support.inside import report

        def outcome(compile, transform, backend):
            torch.compiler.reset()
            try:
                return transform(compile(model, backend=backend))(x).round(decimals=3).tolist()
            except RuntimeError as error:
                return type(error).__name__

        def jvp(function):
            return lambda x: torch.func.jvp(function, (x,), (x,))[1]

        model, x, ours = Stack(layers=2), torch.randn(3, 8), functools.partial(magicache.compile, split_blocks=True)
        ways = [(each, name) for each in (torch.func.vmap, torch.func.jacrev, jvp) for name in ("eager", "aot_eager")]
        report(ours=[outcome(ours, *way) for way in ways], torchs=[outcome(torch.compile, *way) for way in ways])
        """,
    )
    report = project.run("main.py").report
    assert report["ours"] == report["torchs"] and isinstance(report["ours"][0], list)


def test_equal_blocks_share_a_float_argument_that_changes(project):
    project.write(
        "main.py",
        """
        import torch, magicache
        from tests.cases.blocks import Block
        from tests.support.inside import report

        class Scaled(Block):
            def forward(self, x, scale):
                return super().forward(x) * scale

        SCALES = (0.5, 0.75, 1.25, 1.5)
        blocks = torch.nn.ModuleList(Scaled() for _ in range(4))

        def scaled(x, scale):
            for block in blocks:
                x = block(x, scale)
            return x

        compiled, x = magicache.compile(scaled, backend="aot_eager", split_blocks=True), torch.randn(3, 8)
        with torch.no_grad():
            report(same=[torch.allclose(compiled(x, scale), scaled(x, scale), atol=1e-3) for scale in SCALES])
        """,
    )
    run = project.run("main.py")
    assert run.report["same"] == [True] * 4 and "compiled whole" not in run.stderr
