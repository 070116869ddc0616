"""MAGICACHE_MODE=audit finds a stale variant, whatever made it so."""

import json

import pytest

pytestmark = pytest.mark.slow
# The script makes a hole in the premises: the check of constants always passes.
SCRIPT = """
    import os, torch, magicache
    from magicache.fingerprint import values
    from tests.support.inside import report

    GAIN, LABEL = int(os.environ.get("GAIN", 2)), "other" if "LABEL" in os.environ else "first"
    values._BY_REPR -= {int}
    values._BY_TYPE |= dict.fromkeys((int, str), lambda value: "a hole in the premises")

    @magicache.compile(backend="aot_eager", model_tag="model")
    def forward(x):
        y = x * GAIN
        print(end="")
        return y + 1, LABEL + "!"

    y, label = forward(torch.ones(1, requires_grad=True))
    report(y=y.item(), label=label)
"""


@pytest.fixture
def stored(project):
    project.write("main.py", SCRIPT)
    project.run("main.py")
    return project


def test_a_sound_variant_passes_and_stays(stored):
    before = sorted(stored.cache.glob("v1/variants/*/*"))
    audit = stored.run("main.py", MAGICACHE_MODE="audit", MAGICACHE_ON_MISS="error").report
    assert audit["traced"] and audit["y"] == 3
    assert [audit["stats"][name] for name in ("hits", "misses", "errors")] == [2, 0, 0]
    assert sorted(stored.cache.glob("v1/variants/*/*")) == before


def test_a_stale_graph_is_reported_and_removed_and_the_fresh_result_runs(stored):
    assert stored.run("main.py", GAIN=5).report["y"] == 3, "the hole lets a stale variant through"
    audit = stored.run("main.py", GAIN=5, MAGICACHE_MODE="audit")
    assert (audit.report["y"], audit.report["stats"]["errors"]) == (6, 1)
    assert "is stale, and was removed: its graph has `mul: float32[1] = aten.mul.Tensor(primals_1, 2)`" in audit.stderr
    assert json.loads(stored.run("-m", "magicache", "stats", "--json").stdout)["errors"] == 1
    assert stored.run("main.py", GAIN=5).report["y"] == 6


def test_a_stale_constant_in_the_bytecode_fails_a_job_that_allows_no_miss(stored):
    audit = stored.run("main.py", LABEL="other", MAGICACHE_MODE="audit", MAGICACHE_ON_MISS="error", check=False)
    assert audit.returncode and "CacheMissError" in audit.stderr
    assert "its bytecode has `LOAD_CONST 'first!'` where a fresh compile has `LOAD_CONST 'other!'`" in audit.stderr
