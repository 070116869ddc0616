"""Where torch has moved what magicache watches, nothing is stored that could be stale."""

import sys
import types

import pytest

from magicache.torch_compat.releases import if_imported

PROGRAM = """
    import os, sys, torch, torch._dynamo, magicache
    from tests.support.inside import report

    {change}
    options = {{"scale": int(os.environ["SCALE"])}}

    @magicache.compile(backend="aot_eager")
    def scale(x):
        return x * options["scale"]

    report(y=scale(torch.ones(1)).item())
"""
GONE = "from magicache.state import settings; settings._SWITCHES += ('torch._dynamo.utils._renamed',)"
# Dynamo keeps the function under its name, and calls it by another.
BYPASSED = """translator = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    original = translator.load_builtin_from_argval
    translator.load_builtin = lambda self, instruction: self.push(original(self, instruction.argval))"""


def test_a_table_is_none_until_its_module_is_imported_and_an_error_once_it_is_gone(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch._inductor.lowering", raising=False)
    assert if_imported("torch._inductor.lowering.lowerings") is None
    monkeypatch.setitem(sys.modules, "torch._inductor.lowering", types.ModuleType("torch._inductor.lowering"))
    with pytest.raises(AttributeError, match="lowerings"):
        if_imported("torch._inductor.lowering.lowerings")
    with pytest.raises(ImportError, match="moved"):
        if_imported("torch._inductor.moved.lowerings")


def test_with_a_switch_gone_nothing_is_stored(project):
    project.write("main.py", PROGRAM.format(change=GONE))
    run = project.run("main.py", SCALE=2)
    assert run.report["y"] == 2 and "_renamed" in run.stderr and "compiled at each start" in run.stderr
    assert run.report["stats"]["hits"] == 0 == project.run("main.py", SCALE=2).report["stats"]["hits"]


def test_with_a_hook_that_does_not_fire_a_frame_is_traced_at_each_start(project):
    project.write("main.py", PROGRAM.format(change=BYPASSED))
    cold, warm = project.run("main.py", SCALE=2), project.run("main.py", SCALE=2)
    assert "cannot see how a trace reads builtins" in cold.stderr
    assert (warm.report["y"], warm.report["stats"]["hits"], warm.report["stats"]["graph_hits"]) == (2, 0, 1)
