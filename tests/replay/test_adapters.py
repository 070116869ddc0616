"""Another LoRA adapter, or an image size seen before, hits in a new process. What needs a new graph is explained."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.zoo
PROGRAM = Path(__file__).with_name("adapters.py")


def serve(project, library, *steps, **settings):
    reports = project.run(PROGRAM, library, *steps, **settings).reports
    assert all(report["is_right"] for report in reports) and len(reports) == len(steps)
    return reports


def test_diffusers_hits_for_other_adapters_and_for_each_size_seen_before(project):
    cold = serve(project, "diffusers", "a:4:8", "a:4:16:keep")
    warm = serve(project, "diffusers", "b:4:8", "b:4:16:keep", "c:4:8:swap", MAGICACHE_ON_MISS="strict")
    assert all(report["traced"] for report in cold) and not any(report["traced"] for report in warm)
    assert len({report["sum"] for report in cold + warm}) == 5


def test_with_hotswap_one_graph_serves_every_rank_and_alpha(project):
    serve(project, "diffusers", "a:4:8:hotswap")
    serve(project, "diffusers", "b3:8:8:hotswap", "c1:2:8:hotswap", MAGICACHE_ON_MISS="strict")


def test_peft_hits_for_another_adapter_and_explain_says_how_to_avoid_each_miss(project):
    [cold], [warm] = serve(project, "peft", "a:4:8"), serve(project, "peft", "b:4:8", MAGICACHE_ON_MISS="strict")
    assert cold["sum"] != warm["sum"] and not warm["traced"]
    for step, cause, cure in (
        ("b:8:8", "model.layers.0.self_attn.q_proj.lora_A.default.weight: size[0] 4 → 8", "another rank"),
        ("b2:4:8", "q_proj.scaling['default']: 1.0 → 0.5", "another alpha or scale"),
        ("b:4:8:named", "active_adapter: 'default' → 'b'", "one and the same adapter_name"),
    ):
        refused = project.run(PROGRAM, "peft", step, MAGICACHE_ON_MISS="strict", check=False)
        assert cause in refused.stderr and "_modules" not in refused.stderr.splitlines()[-1]
        assert cure in json.loads(project.run("-m", "magicache", "explain", "--json").stdout)["advice"]
