"""Whatever fails or is interrupted, the result is right, the store verifies, and the next process hits."""

import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
STRIDE = os.environ.get("STRIDE", "13")  # a store makes hundreds of system calls, and `make fuzz` fails each


@pytest.mark.parametrize(
    "scene", ["load local", "load remote", f"store local {STRIDE}", "store remote", "interrupt both"]
)
def test_each_step_in_turn(project, scene):
    remote = {"MAGICACHE_REMOTE": project.folder / "remote", "MAGICACHE_TRUST": 1, "MAGICACHE_LEASE_TIME": 1}
    remote |= {"MAGICACHE_LEASE_TIME": 30} if "interrupt" in scene else {}
    run = project.run(Path(__file__).with_name("faulty.py"), *scene.split(), **remote)
    assert run.report["count"] >= 8
    assert run.report["failures"] == [], run.stderr[-4000:]
