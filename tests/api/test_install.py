"""What works under torch.compile works after `install`."""

import json
import os

import pytest

from tests.support.project import ROOT


@pytest.mark.parametrize("one_in", [11, pytest.param(os.environ.get("STRIDE", "3"), marks=pytest.mark.long)])
def test_dynamo_makes_the_same_graphs_of_any_order_of_wrapping(project, one_in):
    runs = (project.run(ROOT / "tests/cases/frames.py", tool, one_in) for tool in ("torch", "magicache"))
    plain, ours = (json.loads(run.stdout.splitlines()[-1]) for run in runs)
    assert len({str(graphs) for graphs in plain.values()}) > 8
    assert {name: (graphs, plain[name]) for name, graphs in ours.items() if graphs != plain[name]} == {}


def test_the_wrappers_of_libraries_stay_and_the_result_offers_what_torchs_does(project):
    project.write(
        "main.py",
        """
        import inspect, torch
        from torch import compile as imported_early
        from tests.support.inside import magicache, report

        def noting(model, **keywords):  # with no functools.wraps, and the original in a global
            wrapper = imported_early(model, **keywords)
            wrapper.noted = keywords
            return wrapper

        class Net(torch.nn.Linear):
            def step(self, x):
                return self(x).sum()

        theirs, signature = torch.compile(Net(2, 2)), inspect.signature(torch.compile)
        torch.compile = noting
        magicache.install()
        ours, x = torch.compile(Net(2, 2), backend="eager"), torch.ones(2)
        assert ours.noted == {"backend": "eager"} and inspect.signature(imported_early) == signature
        public = [name for name in {*dir(theirs), *vars(theirs)} if not name.startswith("_")]
        assert [name for name in public if not hasattr(ours, name)] == []
        assert ours(x).sum() == ours.dynamo_ctx(ours._orig_mod.step)(x)
        assert torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).equal(x.sin())
        assert imported_early(torch.nn.LazyLinear(3), backend="eager")(x).shape == (3,)
        report(models=sorted(magicache.stats(per_model=True)))
        """,
    )
    run = project.run("main.py")
    assert run.report["models"] == ["LazyLinear", "Net", "Net.step"]
    assert run.stderr.count("magicache:") == 1 and "warning: torch.cond, or another op" in run.stderr
