"""MAGICACHE_ON_MISS=background: a miss runs uncompiled, a child compiles it, and later calls switch."""

import signal
import time

import psutil
import pytest

from magicache.config import Settings
from magicache.errors import ConfigError

SERVER = """
    import os, signal, socket, sys, threading, time, psutil, torch, magicache
    from torch import nn
    from tests.support.inside import report
    import knobs

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.lock = nn.Linear(4, 4), threading.Lock()

        @magicache.compile(backend=os.environ.get("BACKEND", "aot_eager"))
        def forward(self, x, *, gain=1):
            y = self.linear(x).tanh() * knobs.SCALE * gain
            os.write(LOG, b".")
            return y + SHIFT, torch.compiler.is_dynamo_compiling()

    LOG = os.dup2(os.open(f"calls-{os.getpid()}", os.O_WRONLY | os.O_CREAT), 99)
    knobs.SCALE, SHIFT, model, calls = 3, 1, Net(), 0
    from magicache.runtime.background import process
    process.NICENESS = 1  # other tests keep every core busy

    def request(rows=2):
        global calls
        calls += 1
        with torch.inference_mode():
            output, is_compiled = model(x := torch.randn(rows, 4), gain=2)
            assert torch.allclose(output, model.linear(x).tanh() * 6 + 1, atol=1e-5)
        return is_compiled

    def wait_for(condition):
        deadline = time.monotonic() + 240
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def children():
        return psutil.Process().children()
"""
BACKGROUND = {"MAGICACHE_ON_MISS": "background"}
SWITCHES = """
    first = request()
    wait_for(request)
    report(first=first, extra_runs=os.fstat(LOG).st_size - calls)
"""


@pytest.fixture
def project(project):
    project.write("knobs.py", "SCALE = 1")
    return project


def write(project, code):
    project.write("main.py", SERVER + code)
    return "main.py"


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"BACKEND": "inductor", "OMP_NUM_THREADS": 2}, marks=pytest.mark.slow)]
)
def test_calls_switch_once_a_child_has_stored_each_frame(project, settings):
    code = "\n    torch.randn(1 << 20).sin()" + SWITCHES
    served = project.finish(project.start(write(project, code), **BACKGROUND, **settings))
    assert (served.report["first"], served.report["extra_runs"], served.report["imported"]) == (False, 0, [])
    assert served.report["stats"]["hits"] == 2 and "magicache: warning" not in served.stderr
    restarted = project.run("main.py", **settings, MAGICACHE_ON_MISS="strict").report
    assert restarted["first"] and restarted["imported"] == []


def test_a_float_that_keeps_changing_becomes_dynamic(project):
    code = """
    import itertools
    scaled = magicache.compile(lambda x, by: x * by + torch.compiler.is_dynamo_compiling(), backend="aot_eager")
    numbers = itertools.count(0.5)
    wait_for(lambda: scaled(torch.zeros(1), next(numbers)))
    """
    served = project.run(write(project, code), **BACKGROUND, MAGICACHE_LOG="info")
    assert served.stderr.count(": compiled __main__") == 2


def test_workers_share_one_compile(project):
    script = write(project, SWITCHES)
    workers = [project.start(script, **BACKGROUND, MAGICACHE_LOG="info") for _ in range(3)]
    log = "".join(project.finish(worker).stderr for worker in workers)
    assert log.count(": compiled __main__") + log.count(": traced __main__") == 2, log


def test_a_child_that_dies_is_reported_and_the_server_goes_on(project):
    code = """
    def kill_each():
        request()
        for child in children():
            child.kill()
        return magicache.stats()["errors"] == 2

    wait_for(kill_each)
    time.sleep(1.1)
    report(is_compiled=request(), children=len(children()))
    """
    served = project.run(write(project, code), **BACKGROUND)
    assert (served.report["is_compiled"], served.report["children"]) == (False, 0)
    assert (
        "could not be compiled in the background, and runs uncompiled: its process was ended by SIGKILL"
        in served.stderr
    )


def test_the_server_is_not_forked_and_a_child_that_hangs_is_ended_at_its_deadline(project):
    code = """
    forks = []
    os.register_at_fork(before=lambda: forks.append(1))  # as OpenMP, CUDA and malloc have such handlers
    signal.signal(signal.SIGTERM, lambda *_: open("handled", "w"))
    stuck = magicache.compile(lambda x: x + 1, backend=lambda graph, inputs: time.sleep(600))
    stuck(torch.ones(1))
    assert not forks
    wait_for(children)
    children()[0].terminate()
    wait_for(lambda: stuck(torch.ones(1)) == 2 and magicache.stats()["errors"] == 2)
    wait_for(lambda: not children())
    report(was_handled=os.path.exists("handled"))
    """
    served = project.run(write(project, code), **BACKGROUND, MAGICACHE_BACKGROUND_TIMEOUT="1s")
    assert not served.report["was_handled"] and "its process was ended by SIGTERM" in served.stderr
    assert "its process was not done after 1 s, which is MAGICACHE_BACKGROUND_TIMEOUT" in served.stderr


def test_an_error_of_the_compile_is_reported(project):
    code = """
    @magicache.compile(backend="eager", fullgraph=True)
    def broken(x):
        print(end="")
        return x + 1

    wait_for(lambda: broken(torch.ones(1)) == 2 and magicache.stats()["errors"])
    """
    assert "runs uncompiled: Unsupported" in project.run(write(project, code), **BACKGROUND).stderr


def test_a_frame_that_cannot_be_stored_whole_says_so_and_gets_no_second_child(project):
    code = """
    import logging, random
    told = []
    logging.getLogger("magicache").addFilter(lambda record: told.append(record.getMessage()) or True)
    jittered = magicache.compile(lambda x: x + random.randint(1, 9), backend="eager")
    wait_for(lambda: jittered(torch.ones(1)) and any("stays uncompiled" in line for line in told))
    report(started=sum("in the background" in line for line in told), children=len(children()))
    """
    served = project.run(write(project, code), **BACKGROUND, MAGICACHE_LOG="info").report
    assert (served["started"], served["children"]) == (1, 0)


@pytest.mark.parametrize("ending", ["sys.exit()", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_the_child_holds_no_connection_and_ends_with_the_server(project, ending):
    code = f"""
    ours, clients = socket.socketpair()
    stuck = magicache.compile(lambda x: x + 1, backend=lambda graph, inputs: open("stuck", "w") and time.sleep(600))
    stuck(torch.ones(1))
    ours.close()
    clients.settimeout(60)
    assert clients.recv(1) == b""
    wait_for(lambda: os.path.exists("stuck"))
    assert [child.nice() for child in children()] == [min(os.nice(0) + 1, 19)]
    report(children=[child.pid for child in children()])
    {ending}
    """
    served = project.run(write(project, code), **BACKGROUND, check=False)
    assert served.returncode in (0, -signal.SIGKILL) and "magicache: warning" not in served.stderr, served.stderr
    [pid], deadline = served.report["children"], time.monotonic() + 30
    while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline and served.returncode
        time.sleep(0.05)


def test_it_is_refused_among_ranks_and_without_a_store_to_write_to(project):
    code = """
    from torch.testing._internal.distributed.fake_pg import FakeStore
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    request()
    """
    refused = project.run(write(project, code), **BACKGROUND, check=False)
    assert "ConfigError: MAGICACHE_ON_MISS=background cannot be used by the ranks of a job" in refused.stderr
    with pytest.raises(ConfigError, match="MAGICACHE_MODE=readonly prevents"):
        Settings.from_environment(BACKGROUND | {"MAGICACHE_MODE": "ro"})
