"""Slices of the generated changes that `make fuzz` runs. The exit status says whether any differed or lost a hit."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.distributed
FUZZ = Path(__file__).with_name("fuzz.py")


def test_changes_to_a_played_job_give_what_torch_compile_gives(project):
    verdicts = project.run("-m", "tests.distributed.fuzz", 48, 1).report
    assert verdicts["changes"]["missed"] > 24
    assert verdicts["other ranks"]["hit rightly"] > 8 < verdicts["other ranks"]["missed"]
    assert verdicts["back"] == {"hit rightly": 6}


def test_changes_on_gloo_give_each_rank_what_torch_compile_gives(project):
    reports = project.torchrun(2, FUZZ, 24, 0).reports
    assert len(reports) == 2 and sum(report["changes"].get("missed", 0) for report in reports) > 12
