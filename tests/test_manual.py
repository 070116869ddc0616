"""The Python examples of the README and of docs/usage.md run, and hit the second time."""

import re

import pytest

from tests.support.project import ROOT


@pytest.mark.parametrize("page", ["README.md", pytest.param("docs/usage.md", marks=pytest.mark.slow)])
def test_the_first_example_runs_and_then_hits(project, page):
    example = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    project.write("example.py", f"{example}\nfrom tests.support.inside import report\nreport()\n")
    project.forks = False  # as a user starts it: the first run imports the compiler only at its miss
    cold, warm = project.run("example.py").report, project.run("example.py", new_machine=True).report
    assert cold["traced"] and cold["stats"]["fallbacks"] == 0
    assert not warm["traced"]
    assert warm["stats"]["hits"] == cold["stats"]["misses"] > 0
