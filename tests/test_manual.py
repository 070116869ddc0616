"""The first Python example of each of these pages runs, and hits the second time."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.project import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/usage.md", "docs/editing.md", "docs/serving.md", "docs/building.md", "docs/how-it-works.md"],
)
def test_the_first_example_runs_and_then_hits(project, page):
    example = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    project.write("example.py", f"{example}\nfrom tests.support.inside import report\nreport()\n")
    project.forks = False  # as a user starts it: the first run imports the compiler only at its miss
    cold, warm = project.run("example.py").report, project.run("example.py", new_machine=True).report
    assert cold["traced"] and cold["stats"]["fallbacks"] == 0
    assert not warm["traced"]
    assert warm["stats"]["hits"] == cold["stats"]["misses"] > 0


def test_the_commands_for_serving_and_for_slurm_run(project):
    project.write("warm_up.py", "import torch, magicache\nmagicache.compile(torch.sin, backend='eager')(torch.ones(1))")
    project.write("train.py", "import torch\ntorch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))")
    (project.folder / ".config").mkdir()
    project.write(".config/magicache.key", "dummy-signing-key-of-the-test")
    serving = re.search(r"```sh\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)[1]
    slurm = re.search(r"## On Slurm\s+```sh\n(.*?)```", (ROOT / "docs/fleet.md").read_text(), re.DOTALL)[1]
    slurm = slurm.replace("/tmp/", "$HOME/$RANDOM$RANDOM-")  # each run is on a new node
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = project.environment(PATH=path, HOME=project.folder, SCRATCH=project.folder, MAGI_COMPILE_AOT="")
    script = f'srun() {{ "$@"; }}\n({serving})\n{slurm}{slurm}'
    done = subprocess.run(["bash", "-ec", script], cwd=project.folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "magicache_frame_hits_total 2\n" in done.stdout
    assert done.stderr.splitlines()[-1].startswith("magicache: 1 hit, 0 misses")
