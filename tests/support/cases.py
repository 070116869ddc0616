"""Judge the reports of cases. A process costs seconds, so a file's cases share theirs."""

import ast

import torch

from tests.support.project import ROOT


def names_in(module):
    """Without running the file. A case may stand under a condition on torch's release."""
    nodes = ast.parse((ROOT / "tests" / "cases" / f"{module}.py").read_text()).body
    for block in [node for node in nodes if isinstance(node, ast.If)]:
        if (condition := ast.unparse(block.test)).startswith("torch.__version__") and eval(condition, {"torch": torch}):
            nodes += block.body
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    return [f.name for f in functions if any(ast.unparse(d).startswith("case") for d in f.decorator_list)]


def assert_right(report):
    assert report["error"] is None, report["error"]
    assert report["stats"]["errors"] == 0, report["log"]


def assert_stored(report):
    assert_right(report)
    assert report["traced"], "nothing was compiled"
    assert report["stats"]["fallbacks"] == 0, report["log"]


def assert_hit(report):
    assert_right(report)
    assert not report["traced"], report["log"]
    assert report["stats"]["hits"] > 0
    assert report["stats"]["misses"] == report["stats"]["graph_misses"] == 0, report["log"]


def assert_graph_hit(report):
    assert_right(report)
    assert report["traced"]
    assert report["stats"]["graph_hits"] > 0
    assert report["stats"]["graph_misses"] == 0, report["log"]
