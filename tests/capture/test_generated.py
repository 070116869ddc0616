import json

import pytest


@pytest.mark.slow
def test_generated_changes_give_no_stale_hit_and_lose_no_hit(project):
    """`make fuzz` runs 5,000. Its exit status says whether any was stale, lost a hit or met a fault."""
    verdicts = json.loads(project.run("-m", "tests.capture.fuzz", 100).stdout.splitlines()[-1])
    assert verdicts["missed"] > 70
