"""A job with a short timeout survives one cold rank, and keeps that timeout for a rank that really hangs."""

import pytest

pytestmark = pytest.mark.distributed
JOB = """
    import datetime, os, time, torch, torch.distributed as dist
    rank, is_second_job = int(os.environ["RANK"]), "SECOND" in os.environ
    if is_second_job and rank == 2:
        os.environ["MAGICACHE_DIR"] += "-of-a-new-machine"
    import magicache
    from magicache.runtime import peers
    from tests.support.inside import report

    dist.init_process_group("gloo")
    group = dist.new_group(timeout=datetime.timedelta(seconds=2 if is_second_job else 600))
    if is_second_job and rank == 2:
        from magicache.runtime.miss import FrameCompiler

        usual = FrameCompiler.compile
        FrameCompiler.compile = lambda *arguments: time.sleep(5) or usual(*arguments)
    total = magicache.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))
    dist.all_reduce(total, group=group)

    while peers.are_timeouts_raised():
        time.sleep(0.05)
    has_timed_out = False
    if is_second_job and rank == 0:
        try:
            dist.all_reduce(torch.ones(1), group=group)
        except RuntimeError as error:
            has_timed_out = "Timed out" in str(error)
    dist.barrier()
    report(rank=rank, total=total.item(), has_timed_out=has_timed_out)
"""


def test_one_cold_rank_does_not_kill_a_job_with_a_short_timeout(project):
    project.write("job.py", JOB)
    project.torchrun(3, "job.py")
    reports = sorted(project.torchrun(3, "job.py", SECOND=1).reports, key=lambda report: report["rank"])
    assert [(report["total"], report["stats"]["hits"]) for report in reports] == [(6, 1), (6, 1), (6, 0)]
    assert reports[0]["has_timed_out"]
