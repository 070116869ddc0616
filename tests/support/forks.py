"""Start scripts from a process that has imported torch and nothing else, which saves each over a second.

Children of one parent share its hash seed and its addresses, which would hide a result that depends on them.
So a project's runs take turns among several parents. A run that is sure to compile gets one with the compiler.
"""

import atexit
import functools
import gc
import json
import os
import runpy
import signal
import subprocess
import sys

PARENTS = 3
# Python or torch reads these as it starts, so a run that sets one gets a process of its own.
READ_AT_START = ("PYTHON", "TORCH", "OMP_", "ATEN_", "CUDA", "LD_")


@functools.cache
def _parent(seed, module):
    environment = os.environ | {
        "PYTHONHASHSEED": str(seed),
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    parent = subprocess.Popen([sys.executable, "-B", "-P", __file__, module], env=environment, **pipes)
    atexit.register(parent.communicate)
    return parent


def run(turn, will_compile, arguments, folder, environment, outputs, seconds):
    """As `python ARGUMENTS`, with stdout and stderr in the files `outputs`. Gives the exit code."""
    parent = (
        _parent(PARENTS + 1, "torch._inductor.compile_fx") if will_compile else _parent(1 + turn % PARENTS, "torch")
    )
    print(json.dumps([arguments, str(folder), environment, outputs, seconds]), file=parent.stdin, flush=True)
    return int(parent.stdout.readline())


def _next_child():
    """Returns only in a child, which then ends as any Python process does."""
    for line in sys.stdin:
        if not (pid := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def _become(arguments, folder, environment, outputs, seconds):
    for descriptor, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    signal.alarm(seconds)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    first = folder if is_module else os.path.dirname(os.path.abspath(arguments[0]))
    sys.path[:0] = [first, *environment["PYTHONPATH"].split(os.pathsep)]
    if is_module:
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


if __name__ == "__main__":
    import torch

    __import__(sys.argv[1])
    gc.freeze()  # or each child goes through all that torch has made, for most of a second at its exit
    request = _next_child()
    torch.default_generator.seed()
    _become(*request)
