import os
import signal
import sys

import pytest

RUN = ("-m", "magicache", "run", "--", sys.executable)


def test_a_process_without_torch_gets_none_and_keeps_its_own_sitecustomize(project):
    project.write("sitecustomize.py", "MINE = True")
    script = """
        import importlib.util, os, sys, sitecustomize
        assert importlib.util.find_spec("torch")
        print(sitecustomize.MINE, "torch" in sys.modules, "magicache" in sys.modules, os.environ["MAGI_COMPILE_AOT"])
        print(*sys.argv[1:])
        sys.exit(7)
    """
    project.write("main.py", script)
    run = project.run(*RUN, "main.py", "--help", "--", "-x", MAGI_COMPILE_AOT="", check=False)
    assert (run.stdout, run.returncode) == ("True False False 1\n--help -- -x\n", 7)
    assert run.stderr == "magicache: no compiled code ran on this machine; other nodes are not counted\n"
    assert project.run(*RUN, "main.py", MAGI_COMPILE_AOT=0, check=False).stdout.startswith("True False False 0")


def test_a_grandchild_is_hooked_even_if_magicache_is_what_imports_torch(project):
    project.write("launcher.py", "import subprocess, sys; subprocess.run([sys.executable, 'worker.py'], check=True)")
    script = """
        import importlib.util, sys
        importlib.util.find_spec("torch")
        from magicache import compile
        import torch
        print(hasattr(type(torch.compile(torch.nn.ReLU())), "reduce_for_child_process"), "torch._dynamo" in sys.modules)
    """
    project.write("worker.py", script)
    assert project.run(*RUN, "launcher.py").stdout == "True False\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("handled", [True, False])
def test_a_signal_reaches_the_command_and_its_end_is_ours(project, number, handled):
    handler = f"signal.signal({int(number)}, lambda *_: sys.exit(9))" if handled else ""
    project.write(
        "main.py", f"import signal, sys, time\n{handler}\nprint(flush=True)\nfor _ in range(600): time.sleep(0.1)"
    )
    process = project.start(*RUN, "main.py")
    process.stdout.readline()
    os.kill(process.pid, number)
    run = project.finish(process, check=False)
    assert run.returncode == (9 if handled else -number)
    assert run.stderr.startswith("magicache: ")


def test_a_command_that_cannot_start_or_a_wrong_setting_is_one_line(cli, tmp_path):
    (script := tmp_path / "train.py").write_text("")
    assert "command not found" in cli("run", "--", tmp_path / "absent", code=127).stderr
    assert f"try `python {script}`" in cli("run", "--", script, code=126).stderr
    assert "MAGICACHE_MODE" in cli("run", "--", sys.executable, mode="fast", code=2).stderr


def test_the_last_line_counts_killed_processes_and_other_stores_but_no_earlier_run(project):
    script = """
        import os
        from magicache.config import Settings
        from magicache.store import Event, Store
        Store(Settings.from_environment()).note(Event("hit", seconds=2.0))
        Store(Settings(dir=os.path.abspath("other"))).note(Event("miss", cause="new", seconds=1.0))
        os.kill(os.getpid(), 9)
    """
    project.write("main.py", script)
    for _ in range(2):
        told = project.run(*RUN, "main.py", check=False).stderr
        assert told == "magicache: 1 hit, 1 miss; 2.0 s of compiling saved, 1.0 s spent\n"
