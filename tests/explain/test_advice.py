"""Each piece of advice is tested by following it, and each report by what a run really did."""

import inspect
import json
import re

import pytest
import torch

HEAD = """
import os, sys, functools, torch, magicache
from tests.support.inside import report
KEYWORDS = eval(f"dict({os.environ.get('KEYWORDS', '')})")
compiled = functools.partial(magicache.compile, backend="eager", **KEYWORDS)
"""
VARYING = {
    "in a dict": "f = compiled(lambda batch: batch['ids'] * 2)\nfor n in SIZES: f({'ids': torch.ones(2, n)})",
    "two arguments": "f = compiled(lambda ids, mask: ids * mask)\nfor n in SIZES: f(torch.ones(2, n), torch.ones(n))",
    "keywords": "f = compiled(lambda **named: named['ids'] * 2)\nfor n in SIZES: f(ids=torch.ones(n))",
    "one of torch's modules": "f = compiled(torch.nn.Linear(2, 2))\nfor n in SIZES: f(torch.ones(n, 2))",
    "torch.compile": (
        "magicache.install()\nf = torch.compile(lambda x: x * 2, backend='eager', **KEYWORDS)\n"
        "for n in SIZES: f(torch.ones(n))"
    ),
}


def explain(project, *arguments, **settings):
    return json.loads(project.run("-m", "magicache", "explain", "--json", *arguments, **settings).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("program", VARYING)
def test_advice_on_a_size_makes_one_variant_serve_all(project, program):
    project.write("main.py", f"{HEAD}SIZES = map(int, sys.argv[1:])\n{VARYING[program]}\nreport()")
    project.run("main.py", 5, 6)
    keywords = re.search(r"dynamic_arg_dims=\{.*\}|dynamic=True", explain(project)["advice"])[0]
    assert ("dynamic=True" in keywords) == (program == "torch.compile")
    assert project.run("main.py", 5, KEYWORDS=keywords).report["stats"]["misses"] == 1
    assert project.run("main.py", 7, 9, KEYWORDS=keywords).report["traced"] == 0


# The advice, a program that gets it at its second start, and the same program once it has followed it.
FOLLOWED = {
    "pass it as a tensor": ("compiled(lambda x, gain: x * gain)(X, {})", "RUN / 7", "torch.tensor(RUN / 7)"),
    ".contiguous()": ("compiled(lambda x: x * 2)((X, X.T)[RUN % 2]{})", "", ".contiguous()"),
    "convert the tensor": ("compiled(lambda x: x * 2)((X, X.double())[RUN % 2]{})", "", ".float()"),
    "clone one": ("compiled(lambda x, y: x + y)(X, (X, X + 1)[RUN % 2]{})", "", ".clone()"),
    "the same grad mode": ("torch.set_grad_enabled({}); compiled(lambda x: x * 2)(X)", "RUN % 2 == 0", "False"),
    "Allocate it for the longest": (
        "net = torch.nn.Module(); net.register_buffer('cache', torch.ones({})); compiled(lambda n: n.cache * 2)(net)",
        "1 + RUN",
        "64",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("advice", FOLLOWED)
def test_once_advice_is_followed_the_next_start_hits(project, advice):
    program, before, after = FOLLOWED[advice]
    start = f"{HEAD}RUN, X = int(sys.argv[1]), torch.ones(2, 2)\n"
    project.write("main.py", start + program.format(before))
    for run in (1, 2):
        project.run("main.py", run)
    told = explain(project)
    assert advice in told["reason"] + told["advice"]
    project.write("main.py", f"{start}{program.format(after)}\nreport()")
    assert [project.run("main.py", run, MAGICACHE_DIR="new").report["stats"]["hits"] for run in (3, 4)] == [0, 1]


def test_no_advice_is_given_that_was_followed_or_cannot_help(project):
    project.write(
        "main.py",
        HEAD
        + """
small = compiled(lambda x: x * 2, dynamic_arg_dims={"x": 0}, model_tag="small")
fixed = compiled(lambda x: sum(x[index] for index in range(len(x))), dynamic_arg_dims={"x": 0}, model_tag="fixed")
for n in (1, 3): small(torch.ones(n))
for n in (3, 4): fixed(torch.ones(n))
""",
    )
    log = project.run("main.py", MAGICACHE_LOG="info").stderr
    assert "a size of 0 or 1" in log and "made it a constant" in log and "declare it" not in log


def test_the_recompile_limit_is_reported_with_its_guard_and_can_be_raised(project):
    project.write("main.py", HEAD + "f = compiled(lambda x, task: x * len(task))\n"
                  "for task in 'abcdefghi': f(torch.ones(1), task)\nreport()")  # fmt: skip
    assert re.search(r"last reason: .*task", project.run("main.py").stderr)
    told = explain(project)
    assert (told["code"], told["outcome"]) == ("past_limit", "uncompiled") and "task" in told["fallback"]
    assert "recompile_limit" in told["advice"]
    if "recompile_limit" in inspect.signature(torch.compile).parameters:
        raised = [project.run("main.py", KEYWORDS="recompile_limit=9").report["stats"] for _ in range(2)]
        assert (raised[0]["fallbacks"], raised[1]["hits"], raised[1]["misses"]) == (0, 9, 0)


def test_runs_tell_what_each_start_did_and_keep_no_secret(project):
    project.write(
        "main.py", HEAD + "f = compiled(lambda x: x * 2)\nfor _ in range(7): f(torch.ones(int(sys.argv[1]), 3))"
    )
    secrets = ("--token=hunter2", "--password", "hunter3", "-phunter4", "redis://u:hunter5@host")
    project.finish(project.start("main.py", 2, *secrets))
    project.run("main.py", 41, MAGICACHE_ON_MISS="eager")
    assert "tracing" in (traced := project.run("main.py", 2, MAGI_COMPILE_AOT="").stderr) and "AOT=1" in traced
    project.run("main.py", 2)
    assert not any(b"hunter" in path.read_bytes() for path in project.cache.rglob("*") if path.is_file())

    hit, jit, uncompiled, cold = json.loads(project.run("-m", "magicache", "runs", "--json").stdout)
    assert cold["command"].endswith(" main.py … --token … --password … -p …")
    assert cold["misses"] == 1 and cold["tracing_seconds"] > 0 and cold["compiling_seconds"] > 0
    assert (uncompiled["misses"], uncompiled["uncompiled_calls"]) == (1, 7)
    assert jit["graph_hits"] == 1 and jit["tracing_seconds"] > 0 == jit["compiling_seconds"]
    assert hit["hits"] == 1 and hit["loading_seconds"] > 0 == hit["tracing_seconds"]

    latest = explain(project)
    assert (latest["run"], latest["later_run"]["id"]) == (uncompiled["id"], hit["id"])
    assert latest["called_with"] == "x: float32[41, 3]"
    assert explain(project, cold["id"])["cause"] == "new"
    assert "had 1 hit and no miss" in project.run("-m", "magicache", "explain", hit["id"]).stdout
    [variant] = json.loads(project.run("-m", "magicache", "ls", "--variants", "--json").stdout)
    assert (variant["inputs"], variant["hits"]) == ("float32[2, 3]", 1)


LIBRARY = """
    import functools
    __version__ = "{}"

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs) * {}
        return wrapper
"""


def test_an_upgrade_a_decorated_function_and_an_added_key_are_named(project):
    def cli(*arguments):
        return json.loads(project.run("-m", "magicache", *arguments, "--json").stdout)

    body = "@compiled\n@layers.logged\ndef total(**parts): return sum(parts.values())\n"
    project.write(
        "main.py", f"{HEAD}import layers\n{body}one = torch.ones(1)\ntotal(**eval(sys.argv[1]))  # left, right"
    )
    project.write("layers.py", LIBRARY.format("5.26.0", 1))
    project.run("main.py", "dict(left=one)")
    project.write("layers.py", LIBRARY.format("5.27.1", 2))
    project.run("main.py", "dict(left=one)")
    told = explain(project)
    assert told["reason"].startswith("layers 5.26.0 → 5.27.1: ") and told["frame"] == "__main__.total"
    project.run("main.py", "dict(left=one, right=one + 1)")
    assert explain(project)["reason"] == "kwargs['right'] was added"

    shown = cli("show", "total", "--filter", "RIGHT")["premises"]
    assert 0 < len(shown) < len(cli("show", "total", "--premises")["premises"])
    assert len(cli("prune", "--library", "layers==5.26")["variants"]) == 1
    assert [each["libraries"] for each in cli("ls", "-v")] == [{"layers": "5.27.1"}] * 2
