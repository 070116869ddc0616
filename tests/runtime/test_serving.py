"""A server: its gate, its misses, its threads and its counters."""

import json
import signal

import pytest

from magicache.config import Settings
from magicache.store import Store
from magicache.store.inventory import take_inventory

MODEL = """
    import os, sys, threading, torch, magicache
    from tests.support.inside import compiler_modules, report

    @magicache.compile(backend="aot_eager", dynamic=False)
    def model(x):
        return x * 0 + torch.compiler.is_dynamo_compiling()

    def is_compiled(rows):
        return bool(model(torch.ones(rows)).all())
"""


@pytest.fixture
def project(project):
    project.write("model.py", MODEL)
    project.write("build.py", "from model import *\nreport(compiled=[is_compiled(int(n)) for n in sys.argv[1:]])")
    return project


def run(project, code, *arguments, **settings):
    project.write("main.py", f"\n        from model import *{code}")
    return project.run("main.py", *arguments, **settings)


def cli(project, *arguments):
    return json.loads(project.run("-m", "magicache", *arguments, "--json").stdout)


def test_strict_lets_only_a_whole_hit_through(project):
    project.run("build.py", 2)
    project.run("build.py", 3, MAGI_COMPILE_AOT=0)
    assert project.run("build.py", 2, MAGICACHE_ON_MISS="strict").report["imported"] == []
    for rows, aot, code in ((4, 1, "argument_size"), (3, 1, "only_graph"), (2, "", "aot_off")):
        refused = project.run("build.py", rows, MAGI_COMPILE_AOT=aot, MAGICACHE_ON_MISS="strict", check=False)
        assert "CacheMissError: model: model.model would have to be traced" in refused.stderr
        told = cli(project, "explain")
        assert (told["outcome"], told["code"]) == ("refused", code)


def test_eager_runs_a_miss_at_once_and_picks_up_what_another_process_stores(project):
    project.run("build.py", 2)
    code = """
        import subprocess
        before = [is_compiled(rows) for rows in (2, 3, 3)]
        told = subprocess.check_output([sys.executable, "-m", "magicache", "explain", "--json"], text=True)
        building = os.environ | {"MAGICACHE_ON_MISS": "", "MAGICACHE_MODE": ""}
        subprocess.run([sys.executable, "build.py", "3"], env=building)
        report(before=before, after=is_compiled(3), told=told)
    """
    report = run(project, code, MAGICACHE_ON_MISS="eager", MAGICACHE_MODE="readonly").report
    assert (report["before"], report["after"], report["imported"]) == ([True, False, False], True, [])
    assert (report["stats"]["hits"], report["stats"]["misses"]) == (2, 1)
    told = json.loads(report["told"])
    assert (told["outcome"], told["code"]) == ("uncompiled", "argument_size")


def test_threads_share_one_load_keep_it_through_a_compile_and_under_a_stance(project):
    project.run("build.py", 2)
    code = """
        from concurrent.futures import ThreadPoolExecutor
        together, stop = threading.Barrier(12), threading.Event()

        def serve():
            together.wait()
            served = [is_compiled(2)]
            together.wait()
            while not stop.wait(0.05):
                served.append(is_compiled(2))
            return all(served)

        with ThreadPoolExecutor(11) as pool:
            servers = [pool.submit(serve) for _ in range(11)]
            together.wait(), together.wait()
            try:
                assert is_compiled(3)
            finally:
                stop.set()
        assert all(server.result() for server in servers)
        for stance in ("eager_on_recompile", "fail_on_recompile"):
            with torch.compiler.set_stance(stance):
                assert is_compiled(2)
        report()
    """
    stats = run(project, code).report["stats"]
    assert (stats["hits"], stats["misses"], stats["errors"]) == (1, 1, 0)


def test_a_running_replica_and_a_killed_one_are_counted_by_model(project):
    project.run("build.py", 2)
    project.write(
        "serve.py",
        "from model import *\nis_compiled(2)\nprint(magicache.metrics(), flush=True)\nthreading.Event().wait()",
    )
    line = 'magicache_hits_total{model="model",of="frame"} 1\n'
    server = project.start("serve.py")
    try:
        assert line in iter(server.stdout.readline, "\n")
        assert cli(project, "stats")["hits"] == 1
    finally:
        server.send_signal(signal.SIGKILL)
        server.communicate()
    exported = project.run("-m", "magicache", "stats", "--format", "prometheus").stdout
    assert line in exported and 'magicache_model_misses_total{model="model",cause="new"} 1\n' in exported


@pytest.mark.slow
def test_a_hundred_shapes_all_hit_and_each_reads_one_record(project):
    code = """
        from magicache.store.local import Local
        reads, record = [], Local.record
        Local.record = lambda *args, **keywords: reads.append(1) or record(*args, **keywords)
        torch._dynamo.config.recompile_limit = 128
        report(compiled=all(is_compiled(rows) for rows in range(2, 102)), reads=len(reads))
    """
    run(project, code)
    warm = run(project, code, MAGICACHE_RECORD_CALLS=0).report
    assert (warm["compiled"], warm["traced"], warm["stats"]["hits"], warm["reads"]) == (True, 0, 100, 100)


def test_a_spawned_worker_hits_what_its_parent_stored(project):
    project.write(
        "main.py",
        """
        import multiprocessing, torch, magicache
        from tests.support.inside import report

        class Net(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x).sin()

        def work():
            magicache.compile(Net(2, 2), backend="aot_eager")(torch.ones(2))
            report()

        if __name__ == "__main__":
            work()
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start(), worker.join()
        """,
    )
    assert [(report["stats"]["misses"], report["stats"]["hits"]) for report in project.run("main.py").reports] == [
        (1, 0),
        (0, 1),
    ]


@pytest.mark.slow
def test_a_variant_that_cannot_hit_is_reported(project):
    code = """
        KNOWN = {os.getpid(): 1}
        magicache.compile(lambda x: x * len(list(KNOWN)), backend="eager")(torch.ones(1))
    """
    assert ["unlikely ever to hit" in run(project, code).stderr for _ in range(3)] == [False, False, True]


def test_a_write_to_a_large_dict_is_noticed_on_the_next_call(project):
    code = """
        TABLE = {f"item {n}": n for n in range(40)}
        total = magicache.compile(lambda x: x * sum(TABLE.values()), backend="eager")
        results = [total(torch.tensor(1)).item() for _ in range(2)]
        report(results=results)
        TABLE["item 7"] = 7.0
        results.append(total(torch.tensor(1)).item())
        TABLE = TABLE | {"item 7": 8}
        results.append(total(torch.tensor(1)).item())
        report(results=repr(results))
    """
    cold, warm = run(project, code).reports, run(project, code).reports
    assert not warm[0]["traced"]
    assert cold[1]["results"] == warm[1]["results"] == "[780, 780, 780.0, 781]"


def test_a_miss_is_explained_by_the_variant_that_differs_least(project):
    code = """
        @magicache.compile(backend="eager")
        def step(x, a, b, c, d):
            return x + len(a + b + c + d)

        step(torch.ones(1), "a", "b", "c", "d")
        step(torch.ones(1), "A", "B", "C", "D")
        step(torch.ones(1), "a", "B", "C", "D")
    """
    assert run(project, code, MAGICACHE_LOG="info").stderr.splitlines()[-1].endswith("a: 'A' → 'a'")


def test_a_change_anywhere_in_a_large_model_is_noticed_on_the_next_call(project):
    code = """
        import magicache.capture.trace.recheck
        magicache.capture.trace.recheck._STEPS_IN_A_PART = 7
        layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(4)), torch.nn.LeakyReLU(0.5))
        layers[3].weight = layers[0].weight
        compiled = magicache.compile(lambda x: layers(x), backend="aot_eager")

        def call():
            before = magicache.stats()
            torch.testing.assert_close(compiled(torch.ones(2)), layers(torch.ones(2)))
            return sum(magicache.stats()[count] - before[count] for count in ("hits", "misses"))

        searched = [call(), call()]
        for change in "[4].negative_slope = 2.0", "[0].bias.requires_grad_(False)", "[3].weight = layers[1].weight":
            exec(f"layers{change}")
            searched += [call(), call()]
        report(searched=searched)
    """
    cold, warm = run(project, code).report, run(project, code).report
    assert not warm["traced"]
    assert cold["searched"] == warm["searched"] == [1, 0] * 4


@pytest.mark.slow
def test_the_strict_gate_refuses_for_as_long_as_it_is_asked(project):
    code = """
        refused = 0
        for rows in range(300):
            try:
                is_compiled(rows + 2)
            except magicache.CacheMissError:
                refused += 1
        report(refused=refused)
    """
    assert run(project, code, MAGICACHE_ON_MISS="strict").report["refused"] == 300


def test_eager_searches_rarely_for_an_integer_that_changes_and_still_finds_what_is_stored(project):
    code = """
        from magicache.runtime import uncompiled
        from magicache.store import Store

        step = magicache.compile(lambda x, position: x + position + torch.compiler.is_compiling(), backend="eager")
        searches, variants, uncompiled._LONGEST_PAUSE = [], Store.variants, 1000
        Store.variants = lambda *arguments: searches.append(1) or variants(*arguments)
        were_compiled = [step(torch.zeros(1), at).item() > at for at in range(int(sys.argv[1]), 501)]
        report(compiled=were_compiled, searches=len(searches))
    """
    run(project, code, 500)
    report = run(project, code, 0, MAGICACHE_ON_MISS="eager").report
    assert report["compiled"] == [False] * 500 + [True] and report["searches"] < 100


@pytest.mark.slow
def test_a_start_after_a_thousand_edits_reads_one_variant(project):
    code = """
        from magicache.store import Store

        read, checks = Store.read, []
        Store.read = lambda self, variant, role: checks.append(role == "checks") or read(self, variant, role)
        GAIN = int(sys.argv[1])
        report(result=magicache.compile(lambda x: x * GAIN, backend="eager")(torch.ones(1)).item(), read=sum(checks))
    """
    run(project, code, 2)
    store = Store(Settings(dir=str(project.cache)))
    [stale] = [entry.variant for entry in take_inventory(store.local).entries if entry.is_frame]
    for number in range(1000):
        record = stale.replace(id=f"{stale.id[:10]}{number:022x}")
        store.local.write(record, {}, sync=False)
    run(project, code, 3)
    report = run(project, code, 3).report
    assert (report["result"], report["traced"], report["read"]) == (3, 0, 1)


def test_values_that_one_process_uses_in_turn_are_not_reported_as_never_hitting(project):
    code = """
        step = magicache.compile(lambda x, adapter: x + len(adapter), backend="eager")
        for adapter in sys.argv[1:]:
            step(torch.ones(1), adapter)
        report()
    """
    assert run(project, code, *"abcd").report["stats"]["fallbacks"] == 0
    assert run(project, code, *"eabcd").report["stats"]["fallbacks"] == 0
