"""With split_blocks, equal blocks are compiled once, and the result is right."""

import json

import pytest

from tests.cases import blocks
from tests.support.inside import CASES

NAMES = [name for name, (function, _) in CASES.items() if function.__module__ == blocks.__name__]
MAIN = """
    import os, torch, magicache
    from magicache.explain import advice
    from tests.cases.blocks import Stack
    from tests.support.inside import report

    advice.SLOW_SECONDS = 0
    model, x = Stack(layers=int(os.environ["LAYERS"])), torch.randn(3, 8)
    model.last = torch.nn.Linear(8, int(os.environ.get("CLASSES", 2)))
    report(same=torch.allclose(magicache.compile(model, backend="aot_eager")(x), model(x), atol=1e-5))
"""


@pytest.fixture(scope="module")
def runs(new_project):
    project = new_project()
    return project.cases("blocks", *NAMES), project.cases("blocks", *NAMES, RUN=2, new_machine=True), project


@pytest.mark.parametrize("name", NAMES)
def test_each_distinct_piece_is_compiled_once_and_the_next_process_hits(runs, name):
    cold, warm = (run[name] for run in runs[:2])
    assert cold["error"] is None and warm["error"] is None, cold["error"] or warm["error"]
    assert cold["stats"]["graph_misses"] == cold["facts"]["pieces"], cold["log"]
    assert any("compiled whole" in line for line in cold["log"]) == (cold["facts"]["pieces"] == 1)
    assert warm["traced"] == 0 and warm["stats"]["hits"] == cold["facts"].get("variants", 1), warm["log"]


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
