"""A job with a short timeout survives one cold rank, and keeps that timeout for a rank that really hangs."""

import socket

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


RESTARTED = """
    import os, pathlib, time, torch, torch.distributed as dist, magicache
    from magicache.runtime import peers
    from tests.support.inside import report

    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    def meet(name):
        pathlib.Path(f"{name}-{attempt}-{rank}").touch()
        while not pathlib.Path(f"{name}-{attempt}-{1 - rank}").exists():
            time.sleep(0.02)

    def be_ready_alone():
        add_one(torch.ones(1))
        time.sleep(0.5)
        report(attempt=attempt, is_raised=peers.are_timeouts_raised())

    dist.init_process_group("gloo")
    add_one = magicache.compile(lambda x: x + 1, backend="eager")
    if rank == attempt % 2:
        be_ready_alone()
    meet("one is ready")
    if attempt != 1:  # in which rank 0 dies before it comes to the frame
        add_one(torch.ones(1))
        time.sleep(1.5 * (attempt == 0))
    meet("end")
    os._exit(attempt < 2)
"""


def test_the_counts_of_ranks_that_died_do_not_end_the_wait_after_a_restart(project):
    """The first attempt leaves a full counter, and the second one that lacks only the rank that is first next time."""
    project.write("job.py", RESTARTED)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    meeting = ["--nproc-per-node=2", "--max-restarts=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run = project.run("-m", "torch.distributed.run", *meeting, "job.py", TORCH_GLOO_LAZY_INIT=1)
    assert [(report["attempt"], report["is_raised"]) for report in run.reports] == [(0, True), (1, True), (2, True)]


WITHOUT_ITS_HOST = """
    import datetime, os, signal, socket, sys, time, torch, torch.distributed as dist, magicache
    from tests.support.inside import report

    add_one = magicache.compile(lambda x: x + 1, backend="eager")
    if sys.argv[1] == "alone":
        sys.exit(add_one(torch.ones(1)).item() != 2)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    host = os.fork()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", datetime.timedelta(seconds=60), 2, int(bool(host)))
    dist.barrier()
    if not host:
        time.sleep(120)
        os._exit(0)
    os.kill(host, getattr(signal, sys.argv[1]))
    os.waitpid(host, os.WUNTRACED)
    signal.alarm(30)
    total = add_one(torch.ones(1)).item()
    time.sleep(0.3)
    report(total=total, store_timeout=dist.distributed_c10d._get_default_store().timeout.total_seconds())
    print("the hit is over", file=sys.stderr, flush=True)
    if sys.argv[1] == "SIGSTOP":
        os.kill(host, signal.SIGKILL)
"""


@pytest.mark.parametrize("fate", ["SIGSTOP", "SIGKILL"])
def test_a_hit_does_not_wait_for_a_host_that_is_frozen_or_gone_and_raises_the_stores_timeout(project, fate):
    project.write("job.py", WITHOUT_ITS_HOST)
    project.run("job.py", "alone")
    run = project.run("job.py", fate, MAGICACHE_LOCK_TIMEOUT=100)
    assert (run.report["total"], run.report["stats"]["hits"], run.report["store_timeout"]) == (2, 1, 160)
    assert "frame #" not in run.stderr.partition("the hit is over")[0]
